#include "train/rehearse.h"

#include <cmath>
#include <limits>
#include <map>

#include "common/input_error.h"

namespace scriptoptim {
namespace {

constexpr int64_t kChunkElements = 1 << 16;

// The two least and the two greatest values, each with a row that holds it. If any label or index is out of
// range, one of these is; two a side, because the outermost may be the one that the loss ignores.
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

void rehearse(const std::string& job_path, const Dataset& data, int64_t batch_size, ShortBatch last,
              const std::function<void(std::span<const int64_t> rows)>& run) {
  const auto attempt = [&](const std::vector<int64_t>& rows, const std::string& circumstance) {
    try {
      run(rows);
    } catch (const std::exception& error) {
      throw InputError(data.path() + " does not fit " + job_path + ": " + message_of(error) + "\n  " +
                       circumstance);
    }
  };
  const int64_t size = std::min(batch_size, data.rows());
  attempt(row_range(0, size), "The data holds " + data.summary() + ".");

  const Dtypes& dtypes = data.dtypes();
  for (size_t i = 0; i < dtypes.size(); ++i) {
    const bool is_target = i + 1 == dtypes.size();
    const bool may_index = dtypes[i] == at::kLong || dtypes[i] == at::kInt;
    if (c10::isComplexType(dtypes[i]) || !(is_target || may_index)) continue;
    for (const auto& [value, row] : extremes(data, i)) {
      if (row < size) continue;
      // In a whole batch, since a traced model or a batch norm may take no other size.
      std::vector<int64_t> rows = row_range(0, size);
      rows.back() = row;
      attempt(rows, c10::str("That is row ", row, "."));
    }
  }

  if (const int64_t rest = data.rows() % size; rest != 0 && last != ShortBatch::Dropped) {
    attempt(row_range(0, rest),
            c10::str("That is the last batch, of size ", rest, "; try another --batch-size",
                     last == ShortBatch::Droppable ? ", or --drop-last." : "."));
  }
}

}  // namespace scriptoptim
