#include "embed/c_api.h"

#include <ATen/ops/_sparse_coo_tensor_unsafe.h>

#include <filesystem>

#include "embed/c_arguments.h"
#include "embed/c_calls.h"
#include "embed/libtorch_version.h"

namespace scriptoptim::from_c {
namespace {

template <typename Make>
scriptoptim_status create(scriptoptim_optimizer** out, const Make& make) noexcept {
  return guarded([&] {
    *given(out, "out") = nullptr;
    *out = new scriptoptim_optimizer{make()};
  });
}

// C has no way to say which of them a job is to train.
std::vector<at::Tensor> in_place_of(const Optimizer& self, const DLTensor* const* views, size_t count) {
  const std::vector<at::Tensor> fresh = params(views, count), old = self.params();
  for (size_t i = 0; self.is_job() && i < std::min(count, old.size()); ++i)
    fresh[i].set_requires_grad(old[i].requires_grad());
  return fresh;
}

// The step checks the rows' numbers.
at::Tensor sparse(const at::Tensor& values, const at::Tensor& rows, const at::Tensor& param, size_t index) {
  if (rows.dim() != 1 || rows.scalar_type() != at::kLong)
    throw Error(c10::str("the rows of gradient ", index, " are not a vector of int64"));
  std::vector<int64_t> shape = param.sizes().vec();
  if (!shape.empty()) shape[0] = rows.numel();
  if (shape.empty() || values.sizes() != shape) {
    throw Error(c10::str("gradient ", index, " has shape ", values.sizes(), ", but must hold ", rows.numel(),
                         " rows of a parameter of shape ", param.sizes()));
  }
  return at::_sparse_coo_tensor_unsafe(rows.unsqueeze(0), values, param.sizes(),
                                       values.options().layout(at::kSparse));
}

}  // namespace

extern "C" {

const char* scriptoptim_last_error() { return last_error; }

scriptoptim_status scriptoptim_make(const char* rule, const scriptoptim_group* groups, size_t group_count,
                                    const scriptoptim_option* options, size_t option_count,
                                    const scriptoptim_schedule* schedule, scriptoptim_kernel_choice kernel,
                                    scriptoptim_optimizer** out) {
  return create(out, [&] {
    check_libtorch();
    std::vector<Group> all;
    for (const scriptoptim_group& own : array(groups, group_count, "groups")) all.push_back(group(own));
    return Optimizer::make(given(rule, "the rule"), all, from_c::options(options, option_count),
                           schedule ? from_c::schedule(*schedule) : Schedule(), from_c::kernel(kernel));
  });
}

scriptoptim_status scriptoptim_load(const char* path, scriptoptim_kernel_choice kernel,
                                    scriptoptim_optimizer** out) {
  if (create(out, [&] { return Optimizer(given(path, "the path"), {.kernel = from_c::kernel(kernel)}); }))
    return SCRIPTOPTIM_ERROR;
  return guarded([&] { (*out)->loaded_from = std::filesystem::absolute(path); });
}

void scriptoptim_destroy(scriptoptim_optimizer* optimizer) { delete optimizer; }

scriptoptim_status scriptoptim_bind(scriptoptim_optimizer* optimizer, const DLTensor* const* params,
                                    size_t count) {
  return with(optimizer, [&](Optimizer& self) { self.bind(in_place_of(self, params, count)); });
}

scriptoptim_status scriptoptim_resume(scriptoptim_optimizer* optimizer, const DLTensor* const* params,
                                      size_t count) {
  return with(optimizer, [&](Optimizer& self) { self.resume(in_place_of(self, params, count)); });
}

scriptoptim_status scriptoptim_step(scriptoptim_optimizer* optimizer, const DLTensor* const* grads,
                                    size_t count, int* applied) {
  return scriptoptim_step_sparse(optimizer, grads, nullptr, count, applied);
}

scriptoptim_status scriptoptim_step_sparse(scriptoptim_optimizer* optimizer, const DLTensor* const* grads,
                                           const DLTensor* const* rows, size_t count, int* applied) {
  return with(optimizer, [&](Optimizer& self) {
    optimizer->check_bound();
    std::vector<at::Tensor> all = tensors(grads, count, "gradient");
    if (rows) {
      const std::vector<at::Tensor> numbers = tensors(rows, count, "row list"), own = self.params();
      for (size_t i = 0; i < std::min(count, own.size()); ++i) {
        if (all[i].defined() && numbers[i].defined()) all[i] = sparse(all[i], numbers[i], own[i], i);
      }
    }
    const bool stepped = self.step(all);
    if (applied) *applied = stepped;
  });
}

scriptoptim_status scriptoptim_step_closure(scriptoptim_optimizer* optimizer, const DLTensor* const* grads,
                                            size_t count, scriptoptim_closure closure, void* context,
                                            double* loss) {
  return with(optimizer, [&](Optimizer&) {
    optimizer->check_bound();
    given(closure, "the closure");
    const std::vector<at::Tensor> all = tensors(grads, count, "gradient");
    const double first = optimizer->step_evaluating([&] {
      double value = 0;
      if (const int status = closure(context, &value)) throw Error(c10::str("the closure returned ", status));
      return std::pair(value, all);
    });
    if (loss) *loss = first;
  });
}

scriptoptim_status scriptoptim_get_option(scriptoptim_optimizer* optimizer, int64_t group, const char* name,
                                          double* value) {
  return with(optimizer,
              [&](Optimizer& self) { *given(value, "value") = self.get_option(group, given(name, "name")); });
}

scriptoptim_status scriptoptim_set_option(scriptoptim_optimizer* optimizer, int64_t group, const char* name,
                                          double value) {
  return with(optimizer, [&](Optimizer& self) { self.set_option(group, given(name, "name"), value); });
}

scriptoptim_status scriptoptim_report(scriptoptim_optimizer* optimizer, double metric) {
  return with(optimizer, [&](Optimizer& self) { self.report(metric); });
}

scriptoptim_status scriptoptim_use_average(scriptoptim_optimizer* optimizer, int on) {
  return with(optimizer, [&](Optimizer& self) { self.use_average(on != 0); });
}

scriptoptim_status scriptoptim_grad_norm(scriptoptim_optimizer* optimizer, double* norm) {
  return with(optimizer, [&](Optimizer& self) { *given(norm, "norm") = self.grad_norm().value_or(-1); });
}

scriptoptim_status scriptoptim_describe(scriptoptim_optimizer* optimizer, const char** json) {
  thread_local std::string text;
  return with(optimizer, [&](Optimizer& self) { *given(json, "json") = (text = self.describe()).c_str(); });
}

scriptoptim_status scriptoptim_save(scriptoptim_optimizer* optimizer, const char* path) {
  return with(optimizer, [&](Optimizer& self) {
    optimizer->check_health(given(path, "the path"));
    self.save(path);
  });
}

}  // extern "C"
}  // namespace scriptoptim::from_c
