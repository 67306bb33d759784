#pragma once

#include <span>

#include "data/columns.h"
#include "data/read_ahead.h"
#include "data/shard.h"
#include "job/calls.h"

namespace scriptoptim {

using Dtypes = std::vector<at::ScalarType>;

// The rows of all of some shards, with the columns in the order that a job takes them.
class Dataset {
 public:
  // `paths` are files and folders. Throws InputError. Each batch goes to `device`.
  Dataset(const std::vector<std::string>& paths, Columns& columns, bool held_out, c10::Device device);

  // For messages.
  const std::string& path() const { return path_; }
  c10::Device device() const { return device_; }
  int64_t rows() const { return starts_.back(); }
  // It reads all of the data.
  int64_t checksum() const;

  // Each column's dtype in a batch. At first it is that of the files, or one that holds all of theirs.
  const Dtypes& dtypes() const { return dtypes_; }
  void give_as(Dtypes dtypes) { dtypes_ = std::move(dtypes); }

  // A copy of these rows, which a model is free to write to. Throws DataLost.
  Batch batch(std::span<const int64_t> rows) const;
  // One column of that, on the CPU.
  at::Tensor column(size_t index, std::span<const int64_t> rows) const;

  // For messages: "float32 [100, 64], int64 [100]".
  std::string summary() const;

 private:
  struct Place {
    const Shard* shard;
    int64_t row;
  };

  void add(Shard shard);
  std::vector<Place> places_of(std::span<const int64_t> rows) const;
  void check_files(const std::vector<Place>& places) const;
  at::Tensor gather(size_t index, const std::vector<Place>& places) const;
  at::Tensor gather_alike(size_t index, const std::vector<Place>& places) const;

  std::string path_;
  c10::Device device_;
  std::vector<Shard> shards_;
  // Each shard's first row, and then the end.
  std::vector<int64_t> starts_ = {0};
  Dtypes dtypes_;
  mutable ReadAhead read_ahead_;
};

// Calls `run` on all the rows, in order, and blames the data for what it throws. `job_path` is for that
// message.
void for_each_batch(const std::string& job_path, const Dataset& data, int64_t batch_size,
                    const std::function<void(std::span<const int64_t> rows)>& run);

// `count` consecutive row numbers.
std::vector<int64_t> row_range(int64_t first, int64_t count);

}  // namespace scriptoptim
