// libFuzzer's entry to the runner's readers. Any input may be refused, but none may crash or be read outside.
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <numeric>

#include "data/shard.h"
#include "formats/recognise.h"
#include "formats/safetensors.h"
#include "formats/torch_save.h"

namespace scriptoptim {
namespace {

void copy_ends(const Rows& rows, int64_t count) {
  if (count == 0 || rows.row_bytes() > 1 << 16) return;
  std::vector<char> row(rows.row_bytes());
  rows.copy(0, row.data());
  rows.copy(count - 1, row.data());
}

// In memory of the heap, whose ends the sanitizer knows. A pickle's tensors get the pickle as their storage.
void read_listing(Listing listing, std::string_view bytes) {
  for (Entry& entry : listing.entries) {
    if (!entry.instead.empty() || entry.sizes.empty()) continue;
    if (listing.ordered) entry.storage = bytes;
    copy_ends(Rows(entry), entry.sizes.front());
  }
}

void read_archive(std::string_view bytes) {
  static const int descriptor = ::memfd_create("input", 0);
  if (::ftruncate(descriptor, 0) != 0 || ::pwrite(descriptor, bytes.data(), bytes.size(), 0) < 0)
    std::abort();
  const Shard shard("/proc/self/fd/" + std::to_string(descriptor), [](const Listing& listing) {
    std::vector<size_t> all(listing.entries.size());
    std::iota(all.begin(), all.end(), 0);
    return Arrangement{all, all};
  });
  for (const Shard::Column& column : shard.columns()) copy_ends(column.rows, shard.rows());
  shard.checksum();
}

void read(std::string_view bytes) {
  // Few changes to a pickle would get past its archive's checksum. Protocols 0 and 1 have no mark of their
  // own.
  if (!bytes.starts_with("PK") && bytes.ends_with('.')) return read_listing(list_torch_save(bytes), bytes);
  if (format_of(bytes, "input") == FileFormat::Safetensors)
    return read_listing(list_safetensors(bytes), bytes);
  read_archive(bytes);
}

}  // namespace
}  // namespace scriptoptim

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  try {
    scriptoptim::read({reinterpret_cast<const char*>(data), size});
  } catch (const std::runtime_error&) {
  }
  return 0;
}

// torch's archive reader leaks its directory when its constructor throws, upon which the runner exits.
extern "C" const char* __lsan_default_suppressions() { return "leak:mz_zip_reader_"; }
