// Steps the rows that a sparse gradient touches.
#pragma once

#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <vector>

#include "native/abi.h"
#include "native/parallel.h"
#include "native/prefetch.h"

namespace scriptoptim::native {

// The gradient's entry number `source` belongs to row `row` of the parameter.
struct Entry {
  std::int64_t row;
  std::int64_t source;
};

// A stable radix sort: repeats are summed in the gradient's order, and std::sort would cost as much as the
// step.
inline void sort_by_row(std::vector<Entry>& entries, std::int64_t rows) {
  constexpr int kBits = 11;
  std::vector<Entry> sorted(entries.size());
  for (int shift = 0; shift < 63 && (rows - 1) >> shift > 0; shift += kBits) {
    const auto digit = [shift](const Entry& entry) { return entry.row >> shift & ((1 << kBits) - 1); };
    std::array<std::size_t, (1 << kBits) + 1> starts{};
    for (const Entry& entry : entries) ++starts[digit(entry) + 1];
    for (std::size_t i = 1; i < starts.size(); ++i) starts[i] += starts[i - 1];
    for (const Entry& entry : entries) sorted[starts[digit(entry)]++] = entry;
    entries.swap(sorted);
  }
}

template <class Stored, class Sum>
void sum_entries_as(const char* values, const Entry* first, const Entry* last, std::int64_t width,
                    char* out) {
  Sum* sum = reinterpret_cast<Sum*>(out);
  std::fill_n(sum, width, Sum(0));
  for (; first != last; ++first) {
    const Stored* row = reinterpret_cast<const Stored*>(values) + first->source * width;
    for (std::int64_t i = 0; i < width; ++i) sum[i] += static_cast<Sum>(row[i]);
  }
}

// Returns the type of the sum.
inline Type sum_entries(const char* values, Type type, const Entry* first, const Entry* last,
                        std::int64_t width, char* out) {
  const auto sum = type == Type::kDouble  ? sum_entries_as<double, double>
                   : type == Type::kFloat ? sum_entries_as<float, float>
                   : type == Type::kHalf  ? sum_entries_as<c10::Half, float>
                                          : sum_entries_as<c10::BFloat16, float>;
  sum(values, first, last, width, out);
  return type == Type::kDouble ? type : Type::kFloat;
}

// `table` holds whole tensors, and as its gradient the sparse values. A row is `width` reals.
inline void update_rows(const Kernel& kernel, const Coefficients& coefficients, const Streams& table,
                        int stream_count, const std::vector<Entry>& entries, std::int64_t width) {
  const std::int64_t count = entries.size();
  const auto row_of = [&](int stream, const Entry& entry) {
    const std::int64_t row = stream == kGrad ? entry.source : entry.row;
    return table.data[stream] + row * width * size_of(table.type[stream]);
  };
  // Rows lie anywhere in a large table, so nearly every one misses the cache.
  constexpr std::int64_t kAhead = 4;
  const auto prefetch_row = [&](const Entry& entry) {
    for (int stream = 0; stream < stream_count; ++stream) {
      if (!table.data[stream]) continue;
      prefetch(row_of(stream, entry), std::min<std::int64_t>(width * size_of(table.type[stream]), 512));
    }
  };
  parallel_for(count, std::max<std::int64_t>(1, kGrain / width), [&](std::int64_t begin, std::int64_t end) {
    std::vector<char> sum;
    // A row belongs to the thread that has its first entry.
    while (begin > 0 && begin < end && entries[begin].row == entries[begin - 1].row) ++begin;
    for (std::int64_t next = begin; begin < end; begin = next) {
      while (next < count && entries[next].row == entries[begin].row) ++next;
      if (begin + kAhead < end) prefetch_row(entries[begin + kAhead]);
      Streams row = table;
      for (int stream = 0; stream < stream_count; ++stream) {
        if (table.data[stream]) row.data[stream] = row_of(stream, entries[begin]);
      }
      if (next - begin > 1) {
        sum.resize(width * sizeof(double));
        row.data[kGrad] = sum.data();
        row.type[kGrad] = sum_entries(table.data[kGrad], table.type[kGrad], entries.data() + begin,
                                      entries.data() + next, width, sum.data());
      }
      kernel.update(coefficients, row, 0, width);
    }
  });
}

}  // namespace scriptoptim::native
