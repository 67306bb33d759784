#pragma once

#include <exception>
#include <string>

#include "embed/optimizer.h"

namespace scriptoptim {

// The cause of `error` in one line, without the tracebacks that TorchScript and c10 put around it.
std::string message_of(const std::exception& error);

// Whatever `action` throws becomes an Error.
template <typename Action>
auto with_plain_errors(const Action& action, const std::string& prefix = "") {
  try {
    return action();
  } catch (const std::exception& error) {
    throw Error(prefix + message_of(error));
  }
}

}  // namespace scriptoptim
