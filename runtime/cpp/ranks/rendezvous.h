// How the ranks of a data-parallel run find each other: through the variables that torchrun sets.
#pragma once

#include <ATen/core/ivalue.h>

#include <optional>
#include <string>

namespace scriptoptim {

struct Membership {
  int rank;
  int size;
  std::string host;
  int port;
};

// Nothing if this process trains alone. Throws InputError if the variables are incomplete or invalid.
std::optional<Membership> membership_from_environment();

// Waits for all ranks. Returns a Gloo process group for CPU tensors, as TorchScript takes it.
c10::IValue join_group(const Membership& member);

}  // namespace scriptoptim
