#pragma once

#include <torch/csrc/jit/api/module.h>

#include <set>
#include <string>

namespace scriptoptim::server {

// Tells an artifact that NaN or infinity has got into from one that was made with them, as a mask may be.
class Health {
 public:
  explicit Health(const torch::jit::Module& at_start);

  // Throws std::runtime_error if a parameter, its state or a buffer began finite and no longer is.
  void check(const torch::jit::Module& artifact) const;

 private:
  std::set<std::string> exempt_;
};

}  // namespace scriptoptim::server
