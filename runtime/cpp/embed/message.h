#pragma once

#include <exception>
#include <string>

namespace scriptoptim {

// The cause of `error` in one line, without the tracebacks that TorchScript and c10 put around it.
std::string message_of(const std::exception& error);

}  // namespace scriptoptim
