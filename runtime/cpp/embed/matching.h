// Which of an application's tensors stands for which of an artifact's.
#pragma once

#include <string>
#include <vector>

#include "embed/optimizer.h"

namespace scriptoptim {

using detail::NamedTensors;

// Each tensor once, under the first of its names, and none of `left_out`.
NamedTensors distinct(const NamedTensors& all, const std::vector<at::Tensor>& left_out = {});

// For each of `saved`, the one of `given` that stands for it. That goes by name if `given` has all the names,
// as they are or with one prefix more or less, such as "module.". Otherwise it goes by order, among all or
// else among those that require grad, unless a name that both sides have speaks against that.
//
// Throws Error unless there is a match, with equal shapes and dtypes. `what` is "parameter" or "buffer".
std::vector<at::Tensor> counterparts(const NamedTensors& saved, const NamedTensors& given,
                                     const std::string& what);

}  // namespace scriptoptim
