#pragma once

#include <c10/core/Allocator.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "data/mapping.h"
#include "formats/listing.h"
#include "formats/rows.h"

namespace scriptoptim {

// The file's columns to take, and for each its index in a batch. The slots rise, and may skip some.
struct Arrangement {
  std::vector<size_t> columns;
  std::vector<size_t> slots;
};

using Arrange = std::function<Arrangement(const Listing&)>;

// The chosen columns of one safetensors or torch.save file. They have the same number of rows.
class Shard {
 public:
  struct Column {
    // For messages: "tensor 0", or "tensor 'x'".
    std::string label;
    Entry entry;
    Rows rows;
  };

  // Throws InputError.
  Shard(const std::string& path, const Arrange& arrange);

  const std::string& path() const { return path_; }
  const Mapping& file() const { return *file_; }
  const std::vector<Column>& columns() const { return columns_; }
  const std::vector<size_t>& slots() const { return slots_; }
  int64_t rows() const { return columns_.front().entry.sizes.front(); }
  // It reads all of the columns.
  uint64_t checksum() const;

 private:
  void read_torch_save(const Arrange& arrange);
  void choose(Listing listing, const Arrange& arrange,
              const std::function<std::string_view(const Entry&)>& storage_of);
  void check_rows() const;

  std::string path_;
  std::unique_ptr<Mapping> file_;
  // The storages that a zip tool has compressed, which cannot be mapped.
  std::vector<c10::DataPtr> inflated_;
  std::vector<Column> columns_;
  std::vector<size_t> slots_;
};

}  // namespace scriptoptim
