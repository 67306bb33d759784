#include "data/mapping.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <cstring>
#include <set>

#include "common/input_error.h"

namespace scriptoptim {
namespace {

// The one thread that changes this is the one that reads the files.
std::set<Mapping*> mappings;
const auto kPageBytes = static_cast<size_t>(::sysconf(_SC_PAGESIZE));

}  // namespace

// Puts zeros in place of the rest of the file, so that the read goes on and the run can still be saved.
void Mapping::on_bus_error(int number, siginfo_t* fault, void*) {
  for (Mapping* mapping : mappings) {
    const std::string_view bytes = mapping->bytes_;
    const size_t at = reinterpret_cast<uintptr_t>(fault->si_addr) - reinterpret_cast<uintptr_t>(bytes.data());
    if (at >= bytes.size()) continue;
    mapping->faulted_ = true;
    const std::string_view rest = bytes.substr(at - at % kPageBytes);
    if (::mmap(const_cast<char*>(rest.data()), rest.size(), PROT_READ,
               MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) != MAP_FAILED)
      return;
  }
  std::signal(number, SIG_DFL);
  std::raise(number);
}

Mapping::Mapping(const std::string& path) : path_(path) {
  const auto refusal = [&](const char* cause) { return InputError("cannot read " + path + ": " + cause); };
  if (::stat(path.c_str(), &opened_) != 0) throw refusal(std::strerror(errno));
  if (!S_ISREG(opened_.st_mode)) throw refusal("it is not a regular file");
  if (opened_.st_size == 0) return;
  const int descriptor = ::open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (descriptor < 0) throw refusal(std::strerror(errno));
  // Were it writable, it would count against the limit on a process's data.
  const void* start = ::mmap(nullptr, opened_.st_size, PROT_READ, MAP_PRIVATE, descriptor, 0);
  const int error = errno;
  ::close(descriptor);
  if (start == MAP_FAILED) {
    throw refusal(error == ENOMEM ? "it cannot be mapped, within ulimit -v and vm.max_map_count"
                                  : std::strerror(error));
  }
  bytes_ = {static_cast<const char*>(start), static_cast<size_t>(opened_.st_size)};

  mappings.insert(this);
  struct sigaction action{};
  action.sa_sigaction = on_bus_error;
  action.sa_flags = SA_SIGINFO;
  ::sigaction(SIGBUS, &action, nullptr);

  // A cut within the last page raises no signal, and turns what follows it into zeros.
  constexpr size_t kTailBytes = 32;
  const std::string_view page = bytes_.substr((bytes_.size() - 1) / kPageBytes * kPageBytes);
  const size_t end = std::max<size_t>(page.find_last_not_of('\0') + 1, 1);
  first_tail_ = tail_ = page.substr(0, end).substr(end - std::min(end, kTailBytes));
}

Mapping::~Mapping() {
  if (mappings.erase(this) > 0) ::munmap(const_cast<char*>(bytes_.data()), bytes_.size());
}

void Mapping::check_whole() const {
  if (tail_ != first_tail_ || faulted_)
    throw DataLost(path_ + " was cut short while in use, or written to, or its disk has failed");
}

void Mapping::check_unwritten() const {
  struct stat now{};
  if (::stat(path_.c_str(), &now) != 0 || now.st_dev != opened_.st_dev || now.st_ino != opened_.st_ino)
    return;
  if (now.st_size < opened_.st_size) throw DataLost(path_ + " was cut short while in use");
  if (now.st_mtim.tv_sec != opened_.st_mtim.tv_sec || now.st_mtim.tv_nsec != opened_.st_mtim.tv_nsec)
    throw DataLost(path_ + " was written to while in use");
}

}  // namespace scriptoptim
