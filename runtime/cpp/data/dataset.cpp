#include "data/dataset.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>

#include <algorithm>
#include <map>
#include <numeric>

#include "common/input_error.h"
#include "common/output.h"
#include "data/paths.h"
#include "data/random.h"

namespace scriptoptim {
namespace {

std::string outline(at::ScalarType dtype, const std::vector<int64_t>& sizes) {
  return c10::str(c10::getDtypeNames(dtype).first, " ", c10::IntArrayRef(sizes));
}

std::string labels_of(const Shard& shard) {
  std::vector<std::string> labels;
  for (const Shard::Column& column : shard.columns()) labels.push_back(column.label);
  return joined(labels);
}

// The dtype that holds both, if they differ only in width.
std::optional<at::ScalarType> holding_both(at::ScalarType a, at::ScalarType b) {
  if (a == b) return a;
  if (c10::isIntegralType(a, false) && c10::isIntegralType(b, false)) return at::kLong;
  if (c10::isFloatingType(a) && c10::isFloatingType(b))
    return a == at::kDouble || b == at::kDouble ? at::kDouble : at::kFloat;
  if (c10::isComplexType(a) && c10::isComplexType(b)) return c10::promoteTypes(a, b);
  return std::nullopt;
}

// Rows that agree in this can be copied side by side.
std::tuple<at::ScalarType, bool, bool> encoding_of(const Entry& entry) {
  return {entry.dtype, entry.conjugated, entry.negated};
}

}  // namespace

Dataset::Dataset(const std::vector<std::string>& paths, Columns& columns, bool held_out, c10::Device device)
    : path_(paths.size() == 1 ? paths.front() : c10::str(paths.front(), " and ", paths.size() - 1, " more")),
      device_(device) {
  for (const std::string& path : shard_paths(paths))
    add(Shard(path, [&](const Listing& listing) { return columns.arrange(listing, held_out); }));
  if (shards_.empty()) throw InputError(path_ + " is empty: its tensors have 0 rows");
}

void Dataset::add(Shard shard) {
  // Writers give a table with no rows any dtypes and shapes.
  if (shard.rows() == 0) return;
  if (shard.rows() > std::numeric_limits<int64_t>::max() / 2 - rows())
    throw InputError(shard.path() + " has too many rows");
  const Shard& first = shards_.empty() ? shard : shards_.front();
  if (shard.slots() != first.slots()) {
    throw InputError(c10::str(shard.path(), " has other columns than ", first.path(), ": ", labels_of(shard),
                              ", against ", labels_of(first)));
  }
  for (size_t i = 0; i < shard.columns().size(); ++i) {
    const Entry &own = shard.columns()[i].entry, &model = first.columns()[i].entry;
    if (shards_.empty()) dtypes_.push_back(own.dtype);
    const std::optional<at::ScalarType> both = holding_both(dtypes_[i], own.dtype);
    if (!both || c10::IntArrayRef(own.sizes).slice(1) != c10::IntArrayRef(model.sizes).slice(1)) {
      throw InputError(c10::str(shard.path(), ": ", shard.columns()[i].label, " is ",
                                outline(own.dtype, own.sizes), ", but in ", first.path(), " it is ",
                                outline(model.dtype, model.sizes),
                                "; files may differ only in their number of rows and their numbers' width"));
    }
    dtypes_[i] = *both;
  }
  starts_.push_back(rows() + shard.rows());
  shards_.push_back(std::move(shard));
}

int64_t Dataset::checksum() const {
  if (shards_.size() == 1) return static_cast<int64_t>(shards_.front().checksum());
  uint64_t sum = 0;
  for (const Shard& shard : shards_) sum = mix(sum, shard.checksum());
  return static_cast<int64_t>(sum);
}

Batch Dataset::batch(std::span<const int64_t> rows) const {
  const std::vector<Place> places = places_of(rows);
  // The kernel reads ahead of rows in order by itself.
  if (rows.back() - rows.front() + 1 != std::ssize(rows) && read_ahead_.is_due()) {
    for (const auto& [shard, row] : places) {
      for (const Shard::Column& column : shard->columns()) ReadAhead::ask_for(column.rows.run_of(row));
    }
  }
  const std::vector<size_t>& slots = shards_.front().slots();
  Batch batch(slots.back() + 1);
  for (size_t i = 0; i < slots.size(); ++i) {
    at::Tensor& entry = batch[slots[i]] = gather(i, places);
    if (!device_.is_cpu()) entry = entry.to(device_);
  }
  check_files(places);
  return batch;
}

// A system call for each of a thousand shards would outweigh a small step, so only the first few get one.
void Dataset::check_files(const std::vector<Place>& places) const {
  constexpr size_t kMostAsked = 2;
  c10::SmallVector<const Shard*, kMostAsked> asked;
  for (const auto& [shard, row] : places) {
    if (std::ranges::count(asked, shard) > 0) continue;
    shard->file().check_whole();
    if (asked.size() < kMostAsked) asked.emplace_back(shard)->file().check_unwritten();
  }
}

at::Tensor Dataset::column(size_t index, std::span<const int64_t> rows) const {
  return gather(index, places_of(rows));
}

std::vector<Dataset::Place> Dataset::places_of(std::span<const int64_t> rows) const {
  std::vector<Place> places;
  places.reserve(rows.size());
  for (const int64_t row : rows) {
    // A binary search with no branch to mispredict, since the rows come at random.
    size_t shard = 0;
    for (size_t left = shards_.size(); left > 1; left -= left / 2)
      shard += (starts_[shard + left / 2] <= row) * (left / 2);
    places.push_back({&shards_[shard], row - starts_[shard]});
  }
  return places;
}

at::Tensor Dataset::gather(size_t index, const std::vector<Place>& places) const {
  const auto encoding = [&](const Place& place) { return encoding_of(place.shard->columns()[index].entry); };
  const auto first = encoding(places.front());
  if (std::ranges::all_of(places, [&](const Place& place) { return encoding(place) == first; }))
    return gather_alike(index, places);

  std::map<decltype(encoding(places.front())), std::pair<std::vector<Place>, std::vector<int64_t>>> groups;
  for (int64_t position = 0; position < std::ssize(places); ++position) {
    auto& [members, positions] = groups[encoding(places[position])];
    members.push_back(places[position]);
    positions.push_back(position);
  }
  std::vector<int64_t> sizes = shards_.front().columns()[index].entry.sizes;
  sizes.front() = std::ssize(places);
  const at::Tensor all = at::empty(sizes, dtypes_[index]);
  for (auto& [unused, group] : groups) {
    auto& [members, positions] = group;
    all.index_copy_(0, at::from_blob(positions.data(), {std::ssize(positions)}, at::kLong),
                    gather_alike(index, members));
  }
  return all;
}

at::Tensor Dataset::gather_alike(size_t index, const std::vector<Place>& places) const {
  const Shard::Column& model = places.front().shard->columns()[index];
  std::vector<int64_t> sizes = model.entry.sizes;
  sizes.front() = std::ssize(places);
  at::Tensor tensor = at::empty(sizes, model.entry.dtype);
  char* out = static_cast<char*>(tensor.data_ptr());
  for (const auto& [shard, row] : places) {
    shard->columns()[index].rows.copy(row, out);
    out += model.rows.row_bytes();
  }
  if (model.entry.conjugated) tensor = tensor.conj_physical();
  if (model.entry.negated) tensor = tensor.neg();
  return tensor.scalar_type() == dtypes_[index] ? tensor : tensor.to(dtypes_[index]);
}

std::string Dataset::summary() const {
  std::vector<std::string> outlines;
  for (const Shard::Column& column : shards_.front().columns()) {
    std::vector<int64_t> sizes = column.entry.sizes;
    sizes.front() = rows();
    outlines.push_back(outline(column.entry.dtype, sizes));
  }
  return joined(outlines);
}

void for_each_batch(const std::string& job_path, const Dataset& data, int64_t batch_size,
                    const std::function<void(std::span<const int64_t> rows)>& run) {
  for (int64_t first = 0; first < data.rows(); first += batch_size) {
    const std::vector<int64_t> rows = row_range(first, std::min(batch_size, data.rows() - first));
    try {
      run(rows);
    } catch (const InputError&) {
      throw;
    } catch (const DataLost&) {
      throw;
    } catch (const std::exception& error) {
      throw InputError(c10::str(data.path(), " does not fit ", job_path, ": ", message_of(error),
                                "\n  That is in rows ", first, " to ", rows.back(), " of ", data.summary(),
                                "."));
    }
  }
}

std::vector<int64_t> row_range(int64_t first, int64_t count) {
  std::vector<int64_t> rows(count);
  std::iota(rows.begin(), rows.end(), first);
  return rows;
}

}  // namespace scriptoptim
