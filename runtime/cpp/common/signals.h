#pragma once

#include <chrono>

namespace scriptoptim {

// From now on SIGINT and SIGTERM only ask the process to stop, so that it can write a checkpoint first.
void catch_stop_signals();

// The signal that has asked, or 0.
int stop_signal();

// stop_signal(), after waiting at most `timeout` for one. Any thread may call it.
int wait_for_stop_signal(std::chrono::milliseconds timeout);

}  // namespace scriptoptim
