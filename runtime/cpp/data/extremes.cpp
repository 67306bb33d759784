#include "data/extremes.h"

#include <algorithm>
#include <limits>
#include <map>

namespace scriptoptim {
namespace {

constexpr int64_t kChunkElements = 1 << 16;

// The two least and the two greatest values, each with a row that holds it. Two a side, because the outermost
// may be the one that the loss ignores.
std::map<double, int64_t> extremes(const Dataset& data, size_t column) {
  std::map<double, int64_t> found;
  const int64_t width = data.column(column, row_range(0, 1)).numel();
  if (width == 0) return found;
  const int64_t chunk_rows = std::max<int64_t>(1, kChunkElements / width);
  double low = std::numeric_limits<double>::infinity();
  double high = -low;
  for (int64_t first = 0; first < data.rows(); first += chunk_rows) {
    const std::vector<int64_t> rows = row_range(first, std::min(chunk_rows, data.rows() - first));
    const at::Tensor chunk = data.column(column, rows).to(at::kDouble);
    const double* values = chunk.const_data_ptr<double>();
    for (int64_t i = 0, count = chunk.numel(); i < count; ++i) {
      if (!(values[i] < low || values[i] > high)) continue;
      found.try_emplace(values[i], first + i / width);
      if (found.size() > 4) found.erase(std::next(found.begin(), 2));
      if (found.size() < 2) continue;
      low = std::next(found.begin())->first;
      high = std::next(found.rbegin())->first;
    }
  }
  return found;
}

}  // namespace

std::vector<int64_t> extreme_rows(const Dataset& data) {
  std::vector<int64_t> rows;
  const Dtypes& dtypes = data.dtypes();
  for (size_t i = 0; i < dtypes.size(); ++i) {
    const bool is_target = i + 1 == dtypes.size();
    const bool may_index = dtypes[i] == at::kLong || dtypes[i] == at::kInt;
    if (c10::isComplexType(dtypes[i]) || !(is_target || may_index)) continue;
    for (const auto& [value, row] : extremes(data, i)) {
      if (std::ranges::count(rows, row) == 0) rows.push_back(row);
    }
  }
  return rows;
}

}  // namespace scriptoptim
