// Makes, loads and steps optimizers from C++. This and c_api.h are the embedding library's public headers.
#pragma once

#include <torch/csrc/jit/api/module.h>

#include <concepts>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <utility>
#include <variant>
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

// By the names that get_option() takes, such as "lr" and "beta1". A flag is 0 or 1.
using Options = std::map<std::string, double>;

struct Group {
  std::vector<at::Tensor> params;
  Options options = {};                 // In place of the optimizer's.
  std::vector<std::string> names = {};  // None, or one for each parameter.
};

// A schedule's: a number, a list or a word.
struct Argument {
  template <std::convertible_to<double> Number>
  Argument(Number number) : value(static_cast<double>(number)) {}
  Argument(std::initializer_list<double> list) : value(std::vector<double>(list)) {}
  Argument(std::vector<double> list) : value(std::move(list)) {}
  Argument(const char* word) : value(std::string(word)) {}
  Argument(std::string word) : value(std::move(word)) {}

  std::variant<double, std::vector<double>, std::string> value;
};

// A class of scriptoptim.schedules, with its arguments by name. An empty one is no schedule.
struct Schedule {
  std::string name = "";
  std::map<std::string, Argument> arguments = {};
  std::vector<Schedule> schedulers = {};  // Those of a SequentialLR or a ChainedScheduler.
};

namespace detail {

struct NamedTensors {
  std::vector<std::string> names;  // Empty if they have none.
  std::vector<at::Tensor> tensors;
};

struct ModelTensors {
  NamedTensors params;
  NamedTensors buffers;
  // The model, if it is of the kind that can put a new tensor in a buffer's place.
  std::optional<torch::jit::Module> script = std::nullopt;
};

// `items` is what named_parameters() or named_buffers() gives, for either kind of module.
template <typename Items>
NamedTensors named(const Items& items) {
  NamedTensors all;
  for (const auto& item : items) {
    if constexpr (requires { item.key(); }) {
      all.names.push_back(item.key());
      all.tensors.push_back(item.value());
    } else {
      all.names.push_back(item.name);
      all.tensors.push_back(item.value);
    }
  }
  return all;
}

template <typename Model>
ModelTensors tensors_of(const Model& model) {
  if constexpr (std::derived_from<Model, torch::jit::Module>) {
    return {named(model.named_parameters()), named(model.named_buffers()), model};
  } else if constexpr (requires { model.named_parameters(), model.named_buffers(); }) {
    return {named(model.named_parameters()), named(model.named_buffers())};
  } else {
    ModelTensors all;
    for (const at::Tensor& param : model.parameters()) all.params.tensors.push_back(param);
    return all;
  }
}

}  // namespace detail

// An optimizer or a job. Copies refer to the same one, as copies of a torch::jit::Module do.
// Threads may step it and save it at once.
class Optimizer {
 public:
  // An artifact is code: load only what comes from a source that you trust.
  explicit Optimizer(const std::string& path, const LoadOptions& options = {});

  // Makes a built-in optimizer by the name of its Python class. It needs the library of an SDK. `options` may
  // also hold max_grad_norm, skip_nonfinite, in_backward and master_weights.
  static Optimizer make(const std::string& rule, const std::vector<Group>& groups,
                        const Options& options = {}, const Schedule& schedule = {},
                        Kernel kernel = Kernel::Auto);

  static Optimizer make(const std::string& rule, const std::vector<at::Tensor>& params,
                        const Options& options = {}, const Schedule& schedule = {},
                        Kernel kernel = Kernel::Auto) {
    return make(rule, std::vector<Group>(1, Group{params}), options, schedule, kernel);
  }

  // Over a model's parameters, with their names. save() then writes the model's buffers too.
  template <typename Model, typename = decltype(std::declval<const Model&>().parameters())>
  static Optimizer make(const std::string& rule, const Model& model, const Options& options = {},
                        const Schedule& schedule = {}, Kernel kernel = Kernel::Auto) {
    const detail::ModelTensors tensors = detail::tensors_of(model);
    const Group group{tensors.params.tensors, {}, tensors.params.names};
    Optimizer made = make(rule, std::vector<Group>(1, group), options, schedule, kernel);
    made.bind_model(tensors);
    return made;
  }

  // Steps these tensors from now on. They match the saved ones in order, shape and dtype.
  void bind(const std::vector<at::Tensor>& params);

  // The same, for a torch::nn::Module or a torch::jit::Module: by name if it has all the saved names, and
  // else by order, unless a name speaks against that. The optimizer may cover a part of the model. save()
  // then writes the model's buffers too.
  template <typename Model, typename = decltype(std::declval<const Model&>().parameters())>
  void bind(const Model& model) {
    bind_model(detail::tensors_of(model));
  }

  // Copies the saved parameters and buffers into `model`, and binds it.
  template <typename Model, typename = decltype(std::declval<const Model&>().parameters())>
  void resume(const Model& model) {
    const detail::ModelTensors tensors = detail::tensors_of(model);
    restore_model(tensors);
    bind_model(tensors);
  }

  // Copies the saved parameters into these tensors, in order, and binds them.
  void resume(const std::vector<at::Tensor>& params);

  std::vector<at::Tensor> params() const;
  // The weights to evaluate and to deploy: params(), unless the rule keeps an average, as ScheduleFreeAdamW.
  std::vector<at::Tensor> eval_params() const;
  // Puts eval_params() into the parameters, or puts back the weights that training goes on from.
  void use_average(bool on);

  // One step on the parameters' .grad(). False if skip_nonfinite skipped it.
  bool step();
  // One step on `grads`, one for each parameter. An undefined tensor leaves its parameter out.
  bool step(const std::vector<at::Tensor>& grads);
  // One step, for any rule and the only one for LBFGS. `closure` fills .grad() anew and returns the loss.
  // This returns the first loss, and lets through what `closure` throws.
  double step_closure(const std::function<at::Tensor()>& closure);
  // With in_backward, backward() steps the parameters and step() only ends the iteration. But a backward()
  // within `work` only adds up gradients.
  void accumulating(const std::function<void()>& work);
  // Drops the parameters' .grad().
  void zero_grad();
  // The norm of the last step's gradients, before clipping. Nothing if that step took no norm.
  std::optional<double> grad_norm() const;
  // Gives a metric to a schedule that needs one.
  void report(double metric);

  double get_option(int64_t group, const std::string& name) const;
  void set_option(int64_t group, const std::string& name, double value);

  // JSON with the rule, the groups, the schedule and more.
  std::string describe() const;
  // The steps applied so far, those before the artifact was saved included.
  int64_t steps() const;
  // "native" or "portable". A combination is native if any of its parts is.
  const std::string& kernel() const { return kernel_; }
  // Why Kernel::Auto gave the portable kernel, to all or to a part. Empty if it did not.
  const std::string& fallback_reason() const { return fallback_reason_; }
  // Whether the artifact holds a model too, and so has forward, loss, gradients and train_step.
  bool is_job() const;

  // Calls any method of the artifact, such as "train_step".
  c10::IValue call(const std::string& method, std::vector<c10::IValue> arguments = {}) const;

  // Writes a portable artifact and flushes it to disk. If that fails, what was at `path` stays whole.
  void save(const std::string& path) const;

  torch::jit::Module& module() { return module_; }
  const torch::jit::Module& module() const { return module_; }

 protected:
  // A loss, and its gradient for each parameter.
  using Evaluation = std::pair<double, std::vector<at::Tensor>>;

  // One step, for which `evaluate` is called as often as the rule asks. Returns the first loss.
  double step_evaluating(const std::function<Evaluation()>& evaluate);
  // Whether the application has been seen to hold the parameters. Those of a loaded file are a private copy.
  bool is_bound() const;

 private:
  struct Shared;

  // `title` names the module in messages.
  Optimizer(torch::jit::Module module, Kernel kernel, const std::string& title);

  void bind_model(const detail::ModelTensors& model);
  void restore_model(const detail::ModelTensors& model) const;
  void follow_buffers() const;
  void hook_params();
  std::vector<at::Tensor> own_grads() const;

  torch::jit::Module module_;
  std::shared_ptr<Shared> shared_;
  std::string kernel_ = "portable";
  std::string fallback_reason_;
};

}  // namespace scriptoptim
