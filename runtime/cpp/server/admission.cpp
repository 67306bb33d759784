#include "server/admission.h"

#include <poll.h>

#include <chrono>
#include <list>
#include <sstream>
#include <vector>

#include "common/signals.h"
#include "embed/message.h"
#include "server/token.h"

namespace scriptoptim::server {
namespace {

// Connections that have not given the token. The oldest makes room, so that idle ones lock nobody out.
constexpr size_t kMaxStrangers = 512;
constexpr size_t kMaxGreetingBytes = 4096;
constexpr std::chrono::seconds kTimeToGreet{60};
constexpr std::chrono::milliseconds kTick{200};

struct Stranger {
  std::shared_ptr<Socket> socket;
  std::string greeting = "";
  std::chrono::steady_clock::time_point deadline = std::chrono::steady_clock::now() + kTimeToGreet;
};

void check_greeting(const std::string& greeting, const std::string& token, bool is_owners) {
  std::string name, version, given;
  std::istringstream(greeting) >> name >> version >> given;
  if (name != "scriptoptim") throw std::runtime_error("this port serves scriptoptim.distributed.connect");
  if (version != kProtocol) {
    throw std::runtime_error("the trainer speaks protocol " + version + ", but the server speaks " +
                             kProtocol + "; give both the same scriptoptim");
  }
  if (is_token(given, token)) return;
  throw std::runtime_error(
      std::string(given.empty() ? "it needs a token" : "the token is wrong") +
      (is_owners
           ? ": it has no --token-file, so it admits only its own user on its own machine, who gives none"
           : ""));
}

}  // namespace

void admit_trainers(const Socket& listener, const std::string& token, const Socket* token_desk,
                    const std::function<void(std::shared_ptr<Socket>)>& admit) {
  // False once it has been admitted or turned away.
  const auto attend = [&](Stranger& stranger, bool readable) {
    try {
      if (readable && !stranger.socket->read(stranger.greeting)) return false;
      if (stranger.greeting.size() > kMaxGreetingBytes || stranger.greeting.find('\n') != std::string::npos) {
        check_greeting(stranger.greeting, token, token_desk != nullptr);
        admit(stranger.socket);
        return false;
      }
      return std::chrono::steady_clock::now() < stranger.deadline;
    } catch (const std::exception& error) {
      stranger.socket->write_line("error " + message_of(error));
      return false;
    }
  };

  for (std::list<Stranger> strangers; stop_signal() == 0;) {
    // poll() passes over a negative descriptor.
    std::vector<pollfd> watched{{listener.descriptor(), POLLIN, 0},
                                {token_desk ? token_desk->descriptor() : -1, POLLIN, 0}};
    for (const Stranger& stranger : strangers) watched.push_back({stranger.socket->descriptor(), POLLIN, 0});
    ::poll(watched.data(), watched.size(), kTick.count());
    auto event = watched.begin() + 2;
    for (auto stranger = strangers.begin(); stranger != strangers.end(); ++event)
      stranger = attend(*stranger, event->revents != 0) ? std::next(stranger) : strangers.erase(stranger);

    bool accepted = watched[1].revents == 0 || tell_token(*token_desk, token);
    if (watched[0].revents != 0) {
      if (auto socket = listener.accept()) {
        if (strangers.size() == kMaxStrangers) strangers.pop_front();
        strangers.push_back({std::move(socket)});
      } else {
        accepted = false;
      }
    }
    // Out of descriptors, a listener stays ready, and polling it would spin.
    if (!accepted) wait_for_stop_signal(kTick);
  }
}

}  // namespace scriptoptim::server
