// Steps the rows that a sparse gradient touches.
#pragma once

#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <vector>

#include "native/batches.h"
#include "native/cpu/job.h"
#include "native/cpu/parallel.h"
#include "native/prefetch.h"

namespace scriptoptim::native::cpu {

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

// The script has checked the indices' range. With `sorted`, the entries of one row stand together.
inline std::vector<Entry> entries_of(const at::Tensor& grad, bool sorted) {
  const at::Tensor indices = grad._indices();
  const auto places = indices.accessor<const std::int64_t, 2>();
  std::vector<Entry> entries(indices.size(1));
  std::int64_t rows = 1;
  for (std::int64_t dim = 0; dim < indices.size(0); ++dim) {
    const std::int64_t size = grad.size(dim);
    for (std::size_t k = 0; k < entries.size(); ++k) entries[k].row = entries[k].row * size + places[dim][k];
    rows *= size;
  }
  for (std::size_t k = 0; k < entries.size(); ++k) entries[k].source = k;
  if (sorted && !grad.is_coalesced()) sort_by_row(entries, rows);
  return entries;
}

template <class Stored, class Sum>
void sum_entries_as(const char* values, const Entry* first, const Entry* last, std::int64_t width,
                    char* out) {
  Sum* sum = reinterpret_cast<Sum*>(out);
  std::copy_n(reinterpret_cast<const Stored*>(values) + first->source * width, width, sum);
  while (++first != last) {
    const Stored* row = reinterpret_cast<const Stored*>(values) + first->source * width;
    for (std::int64_t i = 0; i < width; ++i) sum[i] += static_cast<Sum>(row[i]);
  }
}

// Returns the format of the sum.
inline Format sum_entries(const char* values, Format format, const Entry* first, const Entry* last,
                          std::int64_t width, char* out) {
  const auto sum = format == Format::kDouble  ? sum_entries_as<double, double>
                   : format == Format::kFloat ? sum_entries_as<float, float>
                   : format == Format::kHalf  ? sum_entries_as<c10::Half, float>
                                              : sum_entries_as<c10::BFloat16, float>;
  sum(values, first, last, width, out);
  return format == Format::kDouble ? format : Format::kFloat;
}

// A parameter's streams as tables of rows. The gradient's rows are its values.
class Table {
 public:
  Table(const Proof& proof, std::size_t index, const at::Tensor& grad)
      : item(proof.items[index]),
        stream_count(proof.stream_count),
        width(count_reals(*grad._values().unsafeGetTensorImpl(), item.streams.format[kGrad]) / grad._nnz()),
        entries(entries_of(grad, proof.store.groups[proof.store.slots[index].group].coalesce)) {
    for (int s = 0; s < stream_count; ++s) {
      if (!item.streams.data[s]) continue;
      row_bytes[s] = s == kGrad ? width * size_of(item.streams.format[s])
                                : proof.store.slots[index].tensors[s].nbytes() / (item.count / width);
    }
  }

  char* row_of(int s, const Entry& entry) const {
    return item.streams.data[s] + (s == kGrad ? entry.source : entry.row) * row_bytes[s];
  }

  // Calls body(first, last) with the entries of each row whose first entry is in the range.
  template <class Body>
  void for_rows(std::int64_t begin, std::int64_t end, Body body) const {
    // Rows lie anywhere in a large table, so nearly every one misses the cache.
    constexpr std::int64_t kAhead = 6;
    while (begin > 0 && begin < end && entries[begin].row == entries[begin - 1].row) ++begin;
    for (std::int64_t next = begin; begin < end; begin = next) {
      while (next < std::ssize(entries) && entries[next].row == entries[begin].row) ++next;
      for (int s = 0; s < stream_count && begin + kAhead < end; ++s)
        prefetch(row_of(s, entries[begin + kAhead]), std::min<Index>(row_bytes[s], 512));
      body(entries.data() + begin, entries.data() + next);
    }
  }

  // Calls body(streams) with each row, in its own place.
  template <class Body>
  void in_place(std::int64_t begin, std::int64_t end, Body body) const {
    std::vector<char> sum;
    Streams row = item.streams;
    Compact compact{};
    if (row.compact) row.compact = &(compact = *row.compact);
    for_rows(begin, end, [&](const Entry* first, const Entry* last) {
      for (int s = 0; s < stream_count; ++s) {
        row.data[s] = row_of(s, *first);
        if (is_coded(row.format[s]))
          compact.scales[s] = item.streams.compact->scales[s] + first->row * divided_up(width, kBlock);
      }
      compact.origin = first->row * width;
      row.format[kGrad] = item.streams.format[kGrad];
      if (last - first > 1) {
        sum.resize(width * sizeof(double));
        row.data[kGrad] = sum.data();
        row.format[kGrad] =
            sum_entries(item.streams.data[kGrad], row.format[kGrad], first, last, width, sum.data());
      }
      body(row);
    });
  }

  // Calls body(streams, count) with copies of several rows side by side, and puts them back.
  template <class Body>
  void gathered(std::int64_t begin, std::int64_t end, Body body) const {
    const std::size_t most = std::max<Index>(1, 4096 / width);
    const Index grad_bytes = width * std::max<Index>(4, size_of(item.streams.format[kGrad]));
    Streams copies = item.streams;
    std::vector<char> memory[kMaxStreams];
    for (int s = 0; s < stream_count; ++s) {
      memory[s].resize(most * (s == kGrad ? grad_bytes : row_bytes[s]));
      copies.data[s] = memory[s].data();
    }
    std::vector<const Entry*> rows;
    const auto flush = [&] {
      if (!rows.empty()) body(copies, Index(rows.size()));
      for (int s = 0; s < stream_count; ++s) {
        for (std::size_t k = 0; s != kGrad && row_bytes[s] > 0 && k < rows.size(); ++k)
          std::memcpy(row_of(s, *rows[k]), copies.data[s] + k * row_bytes[s], row_bytes[s]);
      }
      rows.clear();
    };
    for_rows(begin, end, [&](const Entry* first, const Entry* last) {
      for (int s = 0; s < stream_count; ++s) {
        if (s != kGrad && row_bytes[s] > 0)
          std::memcpy(copies.data[s] + rows.size() * row_bytes[s], row_of(s, *first), row_bytes[s]);
      }
      copies.format[kGrad] = sum_entries(item.streams.data[kGrad], item.streams.format[kGrad], first, last,
                                         width, copies.data[kGrad] + rows.size() * grad_bytes);
      rows.push_back(first);
      if (rows.size() == most) flush();
    });
    flush();
  }

  const Item& item;
  const int stream_count;
  const Index width;  // In reals.
  const std::vector<Entry> entries;
  Index row_bytes[kMaxStreams] = {};
};

inline void update_rows(const Proof& proof, std::size_t index, const Batches& batches,
                        const at::Tensor& grad) {
  const Table table(proof, index, grad);
  const Item& item = table.item;
  const Batch& batch = batches.of(item);
  const auto step_whole = [&](const Streams& streams) {
    proof.kernel.update(batch.coefficients, streams, 0, table.width);
  };
  const auto step_staged = [&](const Streams& streams, Index rows = 1) {
    Job(proof.kernel, *item.rank->form, batch.given, streams, proof.extents(index, rows)).run(false);
  };
  const Index grain = std::max<Index>(1, kGrain / table.width);
  parallel_for(table.entries.size(), grain, [&](std::int64_t begin, std::int64_t end) {
    if (proof.kernel.update) return table.in_place(begin, end, step_whole);
    // An element's random bits follow from its place.
    item.streams.compact ? table.in_place(begin, end, step_staged) : table.gathered(begin, end, step_staged);
  });
}

}  // namespace scriptoptim::native::cpu
