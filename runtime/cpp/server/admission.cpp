#include "server/admission.h"

#include <poll.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <cstring>
#include <fstream>
#include <list>
#include <random>
#include <sstream>
#include <vector>

#include "common/input_error.h"
#include "common/signals.h"

namespace scriptoptim::server {
namespace {

using Clock = std::chrono::steady_clock;

constexpr char kProtocol[] = "1";
constexpr int kMaxTrainers = 256;
// Connections that have not given the token. The oldest makes room, so that idle ones lock nobody out.
constexpr int kMaxStrangers = 512;
constexpr size_t kMaxTokenBytes = 1024;
constexpr size_t kMaxGreetingBytes = 4096;
constexpr std::chrono::seconds kTimeToJoin{60};
constexpr std::chrono::milliseconds kTick{200};

std::string hex(const std::string& bytes) {
  std::string text;
  for (const unsigned char byte : bytes) {
    for (const int digit : {byte >> 4, byte & 15}) text += "0123456789abcdef"[digit];
  }
  return text;
}

// Takes the same time wherever the first difference is.
bool matches(const std::string& given, const std::string& secret) {
  size_t difference = given.size() ^ secret.size();
  for (size_t i = 0; i < given.size(); ++i) difference |= given[i] ^ secret[i % secret.size()];
  return difference == 0;
}

struct Visit {
  explicit Visit(std::shared_ptr<Socket> accepted) : socket(std::move(accepted)) {}
  Visit(const Visit&) = delete;
  ~Visit() {
    if (guest) guest->close();
    socket->hang_up();
  }

  std::shared_ptr<Socket> socket;
  std::shared_ptr<Guest> guest;
  std::string greeting;
  Clock::time_point deadline = Clock::now() + kTimeToJoin;
};

class Admission {
 public:
  Admission(const Socket& listener, const std::string& token, const MakeGuest& make_guest)
      : listener_(listener), token_(token), make_guest_(make_guest) {}

  void tick() {
    std::vector<pollfd> watched{{listener_.descriptor(), POLLIN, 0}};
    for (const Visit& visit : visits_) watched.push_back({visit.socket->descriptor(), POLLIN, 0});
    ::poll(watched.data(), watched.size(), kTick.count());
    auto event = watched.begin() + 1;
    for (auto visit = visits_.begin(); visit != visits_.end(); ++event) {
      visit = attend(*visit, event->revents != 0) ? std::next(visit) : visits_.erase(visit);
    }
    if (watched.front().revents != 0) accept();
  }

 private:
  int trainers() const {
    return std::ranges::count_if(visits_, [](const Visit& visit) { return visit.guest != nullptr; });
  }

  void accept() {
    auto socket = listener_.accept();
    if (!socket) {
      // Out of descriptors, the listener stays ready, and polling it would spin.
      wait_for_stop_signal(kTick);
      return;
    }
    if (std::ssize(visits_) - trainers() >= kMaxStrangers) {
      visits_.erase(std::ranges::find_if(visits_, [](const Visit& visit) { return !visit.guest; }));
    }
    visits_.emplace_back(std::move(socket));
  }

  // False once the visit is over.
  bool attend(Visit& visit, bool readable) {
    try {
      if (readable) {
        if (!visit.socket->read(visit.greeting) || visit.guest) return false;
        if (visit.greeting.size() > kMaxGreetingBytes || visit.greeting.find('\n') != std::string::npos) {
          admit(visit);
        }
      }
      if (Clock::now() > visit.deadline && !(visit.guest && visit.guest->has_joined())) {
        throw std::runtime_error("the join was not finished in time");
      }
      return true;
    } catch (const std::exception& error) {
      dismiss(*visit.socket, message_of(error));
      return false;
    }
  }

  void admit(Visit& visit) {
    std::string name, version, token;
    std::istringstream(visit.greeting) >> name >> version >> token;
    if (name != "scriptoptim") throw std::runtime_error("this port serves scriptoptim.distributed.connect");
    if (version != kProtocol) {
      throw std::runtime_error("the trainer speaks protocol " + version + ", but the server speaks " +
                               kProtocol + "; give both the same scriptoptim");
    }
    if (!token_.empty() && !matches(token, token_)) {
      throw std::runtime_error(token.empty() ? "it needs a token" : "the token is wrong");
    }
    if (trainers() >= kMaxTrainers) {
      throw std::runtime_error("it has " + std::to_string(kMaxTrainers) + " trainers, which is the limit");
    }
    const std::string ticket = random_name();
    visit.guest = make_guest_(visit.socket, ticket);
    visit.socket->write_line("ok " + std::to_string(visit.guest->open()) + " " + ticket);
  }

  const Socket& listener_;
  const std::string& token_;
  const MakeGuest& make_guest_;
  std::list<Visit> visits_;
};

}  // namespace

std::string read_token(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  std::string text(kMaxTokenBytes + 1, '\0');
  file.read(text.data(), std::ssize(text));
  if (file.fail() && !file.eof())
    throw InputError("cannot read --token-file " + path + ": " + strerror(errno));
  text.resize(file.gcount());
  if (text.size() > kMaxTokenBytes) {
    throw InputError("--token-file " + path + " is over " + std::to_string(kMaxTokenBytes) + " bytes long");
  }
  constexpr char kSpace[] = " \t\n\v\f\r";
  const size_t start = text.find_first_not_of(kSpace);
  if (start == text.npos) throw InputError("--token-file " + path + " is empty");
  return hex(text.substr(start, text.find_last_not_of(kSpace) + 1 - start));
}

std::string random_name() {
  std::random_device random;
  std::string bytes(16, '\0');
  for (char& byte : bytes) byte = static_cast<char>(random());
  return hex(bytes);
}

void admit_trainers(const Socket& listener, const std::string& token, const MakeGuest& make_guest) {
  Admission admission(listener, token, make_guest);
  while (stop_signal() == 0) admission.tick();
}

void dismiss(const Socket& control, const std::string& reason) {
  control.write_line("error " + reason);
  control.hang_up();
}

}  // namespace scriptoptim::server
