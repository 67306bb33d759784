#pragma once

#include <stdexcept>

#include "embed/message.h"

namespace scriptoptim {

// Bad usage or input: main prints the message and exits with status 2. Any other exception gives status 1.
class InputError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// Runs `action`, and blames the input for whatever it throws.
template <typename Action>
auto as_input_error(const Action& action, const std::string& prefix = "") {
  try {
    return action();
  } catch (const std::exception& error) {
    throw InputError(prefix + message_of(error));
  }
}

}  // namespace scriptoptim
