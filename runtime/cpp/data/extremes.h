#pragma once

#include "data/dataset.h"

namespace scriptoptim {

// Rows with the least and the greatest labels and indices. If any is out of range, ignored or padding, one of
// these is. It reads all of those columns.
std::vector<int64_t> extreme_rows(const Dataset& data);

}  // namespace scriptoptim
