// Steps a scriptoptim artifact from C++. This is the embedding library's one public header.
#pragma once

#include <torch/csrc/jit/api/module.h>

#include <cstdint>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

namespace scriptoptim {

// All that Optimizer throws. The message is one line, and names the cause.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

enum class Kernel {
  Auto,      // What SCRIPTOPTIM_KERNEL says; without it, native if `scriptoptim build` has made one.
  Native,    // An Error if it cannot be had.
  Portable,  // Stock operators.
};

struct LoadOptions {
  Kernel kernel = Kernel::Auto;
  std::optional<c10::Device> device = std::nullopt;  // By default, where the tensors were when saved.
};

// A saved optimizer or job. Copies refer to the same one, as copies of a torch::jit::Module do.
// Threads may step it at once, but none while another saves it.
class Optimizer {
 public:
  // An artifact is code: load only what comes from a source that you trust.
  explicit Optimizer(const std::string& path, const LoadOptions& options = {});

  // Steps these tensors from now on. They match the saved ones in order, shape and dtype.
  void bind(const std::vector<at::Tensor>& params);

  // The same, for the parameters of a torch::nn::Module or a torch::jit::Module.
  template <typename Model, typename = decltype(std::declval<const Model&>().parameters())>
  void bind(const Model& model) {
    std::vector<at::Tensor> params;
    for (const at::Tensor& param : model.parameters()) params.push_back(param);
    bind(params);
  }

  std::vector<at::Tensor> params() const;

  // One step on the parameters' .grad(). False if skip_nonfinite skipped it.
  bool step();
  // One step on `grads`, one for each parameter. An undefined tensor leaves its parameter out.
  bool step(const std::vector<at::Tensor>& grads);
  // Drops the parameters' .grad().
  void zero_grad();

  double get_option(int64_t group, const std::string& name) const;
  void set_option(int64_t group, const std::string& name, double value);

  // JSON with the rule, the groups, the schedule and more.
  std::string describe() const;
  // The steps applied so far, those before the artifact was saved included.
  int64_t steps() const;
  // "native" or "portable".
  const std::string& kernel() const { return kernel_; }
  // Why Kernel::Auto gave the portable kernel. Empty if it did not.
  const std::string& fallback_reason() const { return fallback_reason_; }
  // Whether the artifact holds a model too, and so has forward, loss, gradients and train_step.
  bool is_job() const;

  // Calls any method of the artifact, such as "train_step".
  c10::IValue call(const std::string& method, std::vector<c10::IValue> arguments = {}) const;

  // Writes a portable artifact and flushes it to disk. If that fails, what was at `path` stays whole.
  void save(const std::string& path) const;

  torch::jit::Module& module() { return module_; }
  const torch::jit::Module& module() const { return module_; }

 private:
  torch::jit::Module module_;
  std::string kernel_ = "portable";
  std::string fallback_reason_;
};

}  // namespace scriptoptim
