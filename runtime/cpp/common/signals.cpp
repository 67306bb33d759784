#include "common/signals.h"

#include <poll.h>
#include <sys/eventfd.h>

#include <atomic>
#include <cerrno>

namespace scriptoptim {
namespace {

std::atomic<int> received = 0;
// The handler may run on any thread, so it wakes the waiting ones through this.
// It is never read, so it stays ready.
int wake_up = -1;

void on_signal(int number) {
  const int saved = errno;
  received = number;
  ::eventfd_write(wake_up, 1);
  errno = saved;
}

}  // namespace

void catch_stop_signals() {
  if (wake_up < 0) wake_up = ::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
  struct sigaction action{};
  action.sa_handler = on_signal;
  action.sa_flags = SA_RESTART;
  for (const int number : kStopSignals) {
    struct sigaction before{};
    ::sigaction(number, nullptr, &before);
    // Under nohup, a run is meant to outlive its terminal.
    if (number != SIGHUP || before.sa_handler != SIG_IGN) ::sigaction(number, &action, nullptr);
  }
}

int stop_signal() { return received; }

int wait_for_stop_signal(std::chrono::milliseconds timeout) {
  pollfd ready{wake_up, POLLIN, 0};
  ::poll(&ready, 1, static_cast<int>(timeout.count()));
  return received;
}

}  // namespace scriptoptim
