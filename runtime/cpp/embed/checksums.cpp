#include "embed/checksums.h"

#include <caffe2/serialize/inline_container.h>

#include <algorithm>
#include <cctype>
#include <cstdint>
#include <stdexcept>
#include <string_view>
#include <vector>

// Before the pragma, which would hide the C library's functions too if it saw them first.
#include <csignal>

// torch ships its CRC as a header of definitions, and does not export them. Neither do we.
#pragma GCC visibility push(hidden)
#include <caffe2/serialize/crc_alt.h>
#pragma GCC visibility pop

namespace scriptoptim {
namespace {

constexpr size_t kChunkBytes = 256 << 10;

struct Listed {
  std::string record;
  uint32_t crc;
  uint64_t size;  // Once it is inflated.
};

// torch's reader does not tell a record's CRC, so this reads the zip's central directory. The offsets
// are those of sections 4.3.12 to 4.3.16 of the format's specification.
class Directory {
 public:
  explicit Directory(std::istream& file) : file_(file), size_(file.seekg(0, std::ios::end).tellg()) {}

  std::vector<Listed> entries() {
    const std::string bytes = contents();
    std::vector<Listed> entries;
    for (size_t at = 0; at < bytes.size();) {
      const size_t length = field(bytes, at + 28, 2);
      const std::string name = bytes.substr(at + 46, length);
      // torch names a record without the folder that holds them all.
      entries.push_back({name.substr(name.find('/') + 1), static_cast<uint32_t>(field(bytes, at + 16, 4)),
                         record_size(std::string_view(bytes).substr(at))});
      at += 46 + length + field(bytes, at + 30, 2) + field(bytes, at + 32, 2);
    }
    return entries;
  }

  size_t file_size() const { return size_; }

 private:
  // One that needs 64 bits is the first number of the extra field with id 1: section 4.5.3.
  static uint64_t record_size(std::string_view entry) {
    const uint64_t size = field(entry, 24, 4);
    if (size != 0xffffffff) return size;
    const std::string_view extra = entry.substr(46 + field(entry, 28, 2), field(entry, 30, 2));
    for (size_t at = 0; at < extra.size(); at += 4 + field(extra, at + 2, 2)) {
      if (field(extra, at, 2) == 1) return field(extra, at + 4, 8);
    }
    return size;
  }

  std::string contents() {
    constexpr size_t kEnd = 22, kLocator = 20, kLongestComment = 0xffff;
    const size_t length = std::min(size_, kLocator + kEnd + kLongestComment);
    const std::string tail = read(size_ - length, length);
    const size_t end = tail.rfind("PK\5\6", length - kEnd);
    if (end == tail.npos) fail();
    if (end < kLocator || tail.compare(end - kLocator, 4, "PK\6\7") != 0)
      return read(field(tail, end + 16, 4), field(tail, end + 12, 4));
    const std::string end64 = read(field(tail, end - kLocator + 8, 8), 56);
    return read(field(end64, 48, 8), field(end64, 40, 8));
  }

  std::string read(size_t offset, size_t length) {
    if (offset > size_ || length > size_ - offset) fail();
    std::string bytes(length, '\0');
    if (!file_.seekg(offset).read(bytes.data(), length)) fail();
    return bytes;
  }

  static uint64_t field(std::string_view bytes, size_t offset, size_t width) {
    if (offset + width > bytes.size()) fail();
    uint64_t value = 0;
    for (size_t i = width; i-- > 0;) value = value << 8 | static_cast<unsigned char>(bytes[offset + i]);
    return value;
  }

  [[noreturn]] static void fail() { throw std::runtime_error("its list of records cannot be read"); }

  std::istream& file_;
  const size_t size_;
};

// torch's reader loads these as it opens a file, and finds them in any case of letters.
bool is_read_at_once(std::string record) {
  std::ranges::transform(record, record.begin(), [](unsigned char letter) { return std::tolower(letter); });
  return record == "version" || record == ".data/version" || record == ".data/serialization_id";
}

bool is_intact(caffe2::serialize::PyTorchStreamReader& archive, const Listed& entry,
               std::vector<char>& chunk) try {
  auto reader =
      archive.createChunkReaderIter(entry.record, archive.getRecordSize(entry.record), chunk.size());
  uint32_t crc = 0;
  while (const size_t length = reader.next(chunk.data())) crc = crc32_fast(chunk.data(), length, crc);
  return crc == entry.crc;
} catch (const c10::Error&) {
  return false;
}

}  // namespace

void check_record_sizes(std::istream& file) {
  constexpr uint64_t kMostInflation = 1032, kLongestLabel = 1024;
  Directory directory(file);
  for (const Listed& entry : directory.entries()) {
    if (entry.size > (is_read_at_once(entry.record) ? kLongestLabel : kMostInflation * directory.file_size()))
      throw std::runtime_error("its record " + entry.record + " has an impossible size");
  }
}

void verify_checksums(std::istream& file, caffe2::serialize::PyTorchStreamReader& archive) {
  std::vector<char> chunk(kChunkBytes);
  for (const Listed& entry : Directory(file).entries()) {
    if (entry.crc != 0 && !is_intact(archive, entry, chunk))
      throw std::runtime_error("its record " + entry.record + " fails its checksum");
  }
}

}  // namespace scriptoptim
