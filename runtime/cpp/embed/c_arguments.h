// Turns what a C caller passes into the arguments of Optimizer. All of it throws Error for what is not valid.
#pragma once

#include <ATen/DLConvertor.h>

#include <algorithm>
#include <span>

#include "embed/c_api.h"
#include "embed/message.h"
#include "embed/optimizer.h"

namespace scriptoptim::from_c {

template <typename T>
T* given(T* pointer, const std::string& what) {
  if (!pointer) throw Error(what + " is NULL");
  return pointer;
}

template <typename T>
std::span<const T> array(const T* first, size_t count, const std::string& what) {
  return {count == 0 ? first : given(first, what), count};
}

// It shares the caller's memory.
inline at::Tensor tensor(const DLTensor& view) {
  if (view.ndim < 0 || (view.ndim > 0 && !view.shape)) throw Error("it has no valid ndim and shape");
  const std::span<const int64_t> shape(view.shape, view.ndim);
  const auto negative = [](int64_t value) { return value < 0; };
  if (std::ranges::any_of(shape, negative)) throw Error("it has a negative size");
  if (view.strides && std::any_of(view.strides, view.strides + view.ndim, negative))
    throw Error("it has a negative stride");
  if (!view.data && std::ranges::count(shape, 0) == 0) throw Error("its data is NULL");
  char* const data = static_cast<char*>(view.data) + view.byte_offset;
  const at::ScalarType dtype = at::toScalarType(view.dtype);
  if (reinterpret_cast<uintptr_t>(data) % c10::elementSize(c10::toRealValueType(dtype)) != 0)
    throw Error("its data is not aligned to its dtype");
  DLManagedTensor borrowed{view, nullptr, nullptr};
  borrowed.dl_tensor.data = data;
  borrowed.dl_tensor.byte_offset = 0;
  return at::fromDLPack(&borrowed, [](void*) {});
}

// NULL gives an undefined tensor.
inline std::vector<at::Tensor> tensors(const DLTensor* const* views, size_t count, const char* what) {
  if (count != 0 && !views) throw Error(c10::str("the array of ", what, "s is NULL"));
  std::vector<at::Tensor> all;
  for (const DLTensor* view : std::span(views, count)) {
    try {
      all.push_back(view ? tensor(*view) : at::Tensor());
    } catch (const std::exception& error) {
      throw Error(c10::str("cannot use ", what, " ", all.size(), ": ", message_of(error)));
    }
  }
  return all;
}

inline std::vector<at::Tensor> params(const DLTensor* const* views, size_t count) {
  std::vector<at::Tensor> all = tensors(views, count, "parameter");
  for (size_t i = 0; i < count; ++i) given(views[i], c10::str("parameter ", i));
  return all;
}

inline Options options(const scriptoptim_option* first, size_t count) {
  Options all;
  for (const scriptoptim_option& option : array(first, count, "options")) {
    if (!all.emplace(given(option.name, "an option's name"), option.value).second)
      throw Error(c10::str("the option '", option.name, "' is given twice"));
  }
  return all;
}

inline Group group(const scriptoptim_group& own) {
  Group made{params(own.params, own.param_count), options(own.options, own.option_count)};
  for (const char* name : array(own.names, own.names ? own.param_count : 0, "names"))
    made.names.emplace_back(given(name, "a parameter's name"));
  return made;
}

inline Schedule schedule(const scriptoptim_schedule& own, int depth = 0) {
  if (depth > 32) throw Error("the schedules are more than 32 deep, or one holds itself");
  Schedule made{given(own.name, "a schedule's name")};
  for (const scriptoptim_argument& each : array(own.arguments, own.argument_count, "arguments")) {
    const Argument argument = each.word ? Argument(each.word)
                              : each.values
                                  ? Argument(std::vector(each.values, each.values + each.value_count))
                                  : Argument(each.value);
    if (!made.arguments.emplace(given(each.name, "an argument's name"), argument).second)
      throw Error(c10::str("the argument '", each.name, "' is given twice"));
  }
  for (const scriptoptim_schedule& inner : array(own.schedulers, own.scheduler_count, "schedulers"))
    made.schedulers.push_back(schedule(inner, depth + 1));
  return made;
}

inline Kernel kernel(int choice) {
  if (choice == SCRIPTOPTIM_KERNEL_AUTO) return Kernel::Auto;
  if (choice == SCRIPTOPTIM_KERNEL_NATIVE) return Kernel::Native;
  if (choice == SCRIPTOPTIM_KERNEL_PORTABLE) return Kernel::Portable;
  throw Error(c10::str("the kernel is ", choice, ", which is no scriptoptim_kernel_choice"));
}

}  // namespace scriptoptim::from_c
