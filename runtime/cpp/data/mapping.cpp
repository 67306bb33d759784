#include "data/mapping.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <cstring>
#include <map>
#include <tuple>

#include "common/input_error.h"

namespace scriptoptim {
namespace {

// What to say of each mapping. The one thread that changes this is the one that reads the files.
std::map<const Mapping*, std::string> last_words;

void on_bus_error(int number, siginfo_t* fault, void*) {
  for (const auto& [mapping, words] : last_words) {
    const auto start = reinterpret_cast<uintptr_t>(mapping->bytes().data());
    if (reinterpret_cast<uintptr_t>(fault->si_addr) - start >= mapping->bytes().size()) continue;
    std::ignore = ::write(STDERR_FILENO, words.data(), words.size());
    ::_exit(1);
  }
  std::signal(number, SIG_DFL);
  std::raise(number);
}

}  // namespace

Mapping::Mapping(const std::string& path) {
  const auto refusal = [&](const char* cause) { return InputError("cannot read " + path + ": " + cause); };
  struct stat status{};
  if (::stat(path.c_str(), &status) != 0) throw refusal(std::strerror(errno));
  if (!S_ISREG(status.st_mode)) throw refusal("it is not a regular file");
  if (status.st_size == 0) return;
  const int descriptor = ::open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (descriptor < 0) throw refusal(std::strerror(errno));
  // Were it writable, it would count against the limit on a process's data.
  const void* start = ::mmap(nullptr, status.st_size, PROT_READ, MAP_PRIVATE, descriptor, 0);
  const int error = errno;
  ::close(descriptor);
  if (start == MAP_FAILED) {
    throw refusal(error == ENOMEM ? "it cannot be mapped, within ulimit -v and vm.max_map_count"
                                  : std::strerror(error));
  }
  bytes_ = {static_cast<const char*>(start), static_cast<size_t>(status.st_size)};

  last_words[this] = "scriptoptim-run: " + path + " was cut short while in use, or its disk has failed\n";
  struct sigaction action{};
  action.sa_sigaction = on_bus_error;
  action.sa_flags = SA_SIGINFO;
  ::sigaction(SIGBUS, &action, nullptr);
}

Mapping::~Mapping() {
  if (last_words.erase(this) > 0) ::munmap(const_cast<char*>(bytes_.data()), bytes_.size());
}

}  // namespace scriptoptim
