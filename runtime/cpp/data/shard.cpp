#include "data/shard.h"

#include <caffe2/serialize/inline_container.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <set>

#include "common/input_error.h"
#include "common/output.h"
#include "data/random.h"
#include "embed/archive.h"
#include "formats/recognise.h"
#include "formats/safetensors.h"
#include "formats/torch_save.h"

namespace scriptoptim {
namespace {

using Archive = caffe2::serialize::PyTorchStreamReader;

std::string header_record(Archive& archive, const std::string& name) {
  kHeaderBytes.check(archive.getRecordSize(name));
  const auto [data, size] = archive.getRecord(name);
  return {static_cast<const char*>(data.get()), size};
}

// libtorch's torch::save writes tensors as a module with no methods.
bool has_methods(Archive& archive) {
  return std::ranges::any_of(archive.getAllRecords(), [&](const std::string& name) {
    return name.ends_with(".py") && header_record(archive, name).find("def ") != std::string::npos;
  });
}

// Nothing if the record is compressed: section 4.3.7 of the zip format's specification.
std::optional<std::string_view> mapped_record(Archive& archive, const std::string& name,
                                              std::string_view file) {
  const auto part = [&](size_t start, size_t size) {
    if (start > file.size() || size > file.size() - start)
      throw std::runtime_error("it is cut short or damaged");
    return file.substr(start, size);
  };
  const std::string_view method = part(archive.getRecordHeaderOffset(name), 30).substr(8, 2);
  if (method != std::string_view("\0\0", 2)) return std::nullopt;
  return part(archive.getRecordOffset(name), archive.getRecordSize(name));
}

uint64_t hashed(uint64_t sum, const void* data, size_t size) {
  const char* bytes = static_cast<const char*>(data);
  size_t at = 0;
  for (uint64_t word = 0; at + sizeof word <= size; at += sizeof word) {
    std::memcpy(&word, bytes + at, sizeof word);
    sum = mix(sum, word);
  }
  for (; at < size; ++at) sum = mix(sum, static_cast<unsigned char>(bytes[at]));
  return sum;
}

}  // namespace

Shard::Shard(const std::string& path, const Arrange& arrange)
    : path_(path), file_(std::make_unique<Mapping>(path)) {
  try {
    if (format_of(file_->bytes(), path) == FileFormat::TorchSave) {
      read_torch_save(arrange);
    } else {
      choose(list_safetensors(file_->bytes()), arrange, &Entry::storage);
    }
  } catch (const InputError&) {
    throw;
  } catch (const std::exception& error) {
    throw InputError("cannot use " + path + " as data: " + message_of(error));
  }
  check_rows();
}

void Shard::read_torch_save(const Arrange& arrange) {
  const auto archive = as_input_error([&] { return open_archive(path_); });
  if (has_methods(*archive)) throw std::runtime_error(std::string("it is a TorchScript module") + kHowToSave);
  if (archive->hasRecord("byteorder") && header_record(*archive, "byteorder") != "little")
    throw std::runtime_error("it has another byte order; load it in Python here and save it again");
  std::map<std::string, std::string_view> storages;
  choose(list_torch_save(header_record(*archive, "data.pkl")), arrange, [&](const Entry& entry) {
    const std::string name = "data/" + entry.storage_key;
    if (storages.contains(name)) return storages[name];
    if (const auto mapped = mapped_record(*archive, name, file_->bytes())) return storages[name] = *mapped;
    auto [data, size] = archive->getRecord(name);
    return storages[name] = {static_cast<const char*>(inflated_.emplace_back(std::move(data)).get()), size};
  });
}

void Shard::choose(Listing listing, const Arrange& arrange,
                   const std::function<std::string_view(const Entry&)>& storage_of) {
  if (listing.entries.empty()) throw InputError(path_ + " is empty: it holds no tensors");
  const Arrangement arrangement = arrange(listing);
  for (const size_t i : arrangement.columns) {
    const std::string label =
        "tensor " + (listing.names.empty() ? std::to_string(i) : in_quotes(listing.names[i]));
    Entry& entry = listing.entries[i];
    if (!entry.instead.empty()) {
      throw std::runtime_error("in place of " + label + " it has " + entry.instead +
                               (listing.names.empty() ? "" : ", or leave it out with --columns"));
    }
    if (entry.sizes.empty())
      throw InputError(path_ + ": " + label + " is a scalar, but each tensor needs a row for each example");
    entry.storage = storage_of(entry);
    columns_.push_back({label, entry, Rows(entry)});
  }
  slots_ = arrangement.slots;
}

void Shard::check_rows() const {
  for (const Column& column : columns_) {
    if (column.entry.sizes.front() == rows()) continue;
    throw InputError(c10::str(path_, ": ", column.label, " has ", column.entry.sizes.front(), " rows, but ",
                              columns_.front().label, " has ", rows(),
                              "; the first dimensions must be equal"));
  }
}

// Checkpoints hold this number, so it must stay as it is.
uint64_t Shard::checksum() const {
  uint64_t sum = 0;
  std::set<std::string> summed;
  for (const Column& column : columns_) {
    const Entry& entry = column.entry;
    if (summed.insert(entry.storage_key).second)
      sum = hashed(sum, entry.storage.data(), entry.storage.size());
    for (const auto& numbers :
         {entry.sizes, entry.strides, {entry.offset, static_cast<int64_t>(entry.dtype)}})
      sum = hashed(sum, numbers.data(), numbers.size() * sizeof(int64_t));
  }
  return sum;
}

}  // namespace scriptoptim
