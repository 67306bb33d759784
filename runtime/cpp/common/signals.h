#pragma once

#include <array>
#include <chrono>
#include <csignal>

namespace scriptoptim {

// What a terminal, torchrun or a cluster's scheduler sends to end a process.
inline constexpr std::array kStopSignals = {SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2, SIGXCPU};

// From now on these only ask the process to stop, so that it can write a checkpoint first.
void catch_stop_signals();

// The signal that has asked, or 0.
int stop_signal();

// stop_signal(), after waiting at most `timeout` for one. Any thread may call it.
int wait_for_stop_signal(std::chrono::milliseconds timeout);

}  // namespace scriptoptim
