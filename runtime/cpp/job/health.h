#pragma once

#include <torch/csrc/jit/api/module.h>

#include <map>
#include <string>

namespace scriptoptim {

// Tells an artifact that NaN or infinity has got into from one that was made with them, as a mask may be.
class Health {
 public:
  // Each is worse than the one before.
  enum class Values { Finite, Infinite, NaN };

  explicit Health(const torch::jit::Module& at_start);

  // Throws std::runtime_error if a parameter, its state or another tensor of the model is worse than it
  // began.
  void check(const torch::jit::Module& artifact) const;
  // The name of a tensor that held NaN at the start, or nothing.
  std::string first_nan() const;

 private:
  std::map<std::string, Values> at_start_;
};

}  // namespace scriptoptim
