#include "train/rehearse.h"

#include "common/input_error.h"
#include "data/extremes.h"

namespace scriptoptim {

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

  for (const int64_t row : extreme_rows(data)) {
    if (row < size) continue;
    // In a whole batch, since a traced model or a batch norm may take no other size.
    std::vector<int64_t> rows = row_range(0, size);
    rows.back() = row;
    attempt(rows, c10::str("That is row ", row, "."));
  }

  if (const int64_t rest = data.rows() % size; rest != 0 && last != ShortBatch::Dropped) {
    attempt(row_range(0, rest),
            c10::str("That is the last batch, of size ", rest, "; try another --batch-size",
                     last == ShortBatch::Droppable ? ", or --drop-last." : "."));
  }
}

}  // namespace scriptoptim
