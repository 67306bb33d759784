// numpy and pandas make float64 and int32 where a model wants float32 and int64. A job does not say what it
// wants, so this tries it out.
#pragma once

#include <functional>

#include "data/dataset.h"

namespace scriptoptim {

// Has `data` give each column in a width that the job takes. If none will do, the job's own is left, so that
// the next batch shows what else is wrong. `trial` runs the job on a batch, and returns a result or throws.
void choose_widths(const Optimizer& job, Dataset& data, bool has_target,
                   const std::function<at::Tensor()>& trial);

}  // namespace scriptoptim
