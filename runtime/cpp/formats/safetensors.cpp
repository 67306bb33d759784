#include "formats/safetensors.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <map>
#include <numeric>
#include <set>

#include "common/output.h"
#include "formats/json.h"
#include "formats/rows.h"

namespace scriptoptim {
namespace {

static_assert(std::endian::native == std::endian::little, "safetensors files are little-endian");

constexpr size_t kLengthBytes = 8;
constexpr char kMetadata[] = "__metadata__";

struct Code {
  std::string_view name;
  int64_t bits;
  c10::ScalarType dtype;
};

using Type = c10::ScalarType;
constexpr Code kCodes[] = {
    {"BOOL", 8, Type::Bool},
    {"U8", 8, Type::Byte},
    {"I8", 8, Type::Char},
    {"U16", 16, Type::UInt16},
    {"I16", 16, Type::Short},
    {"U32", 32, Type::UInt32},
    {"I32", 32, Type::Int},
    {"U64", 64, Type::UInt64},
    {"I64", 64, Type::Long},
    {"F4", 4, Type::Float4_e2m1fn_x2},  // torch counts pairs, along the last dimension.
    {"F6_E2M3", 6, Type::Undefined},
    {"F6_E3M2", 6, Type::Undefined},
    {"F8_E4M3", 8, Type::Float8_e4m3fn},
    {"F8_E4M3FNUZ", 8, Type::Float8_e4m3fnuz},
    {"F8_E5M2", 8, Type::Float8_e5m2},
    {"F8_E5M2FNUZ", 8, Type::Float8_e5m2fnuz},
    {"F8_E8M0", 8, Type::Float8_e8m0fnu},
    {"F16", 16, Type::Half},
    {"BF16", 16, Type::BFloat16},
    {"F32", 32, Type::Float},
    {"F64", 64, Type::Double},
    {"C64", 64, Type::ComplexFloat},
};

// One tensor, as the header has it.
struct Declared {
  std::string dtype;
  std::vector<int64_t> shape;
  std::vector<int64_t> offsets;
};

[[noreturn]] void fail_for(const std::string& name, const std::string& cause) {
  throw std::runtime_error("its tensor " + in_quotes(name) + " " + cause);
}

std::vector<int64_t> read_counts(JsonReader& json) {
  std::vector<int64_t> counts;
  json.array([&] {
    counts.push_back(json.count());
    kDimensions.check(counts.size());
  });
  return counts;
}

Declared read_declared(JsonReader& json, const std::string& name) {
  Declared tensor;
  std::set<std::string> seen;
  json.object([&](const std::string& field) {
    if (field == "dtype") {
      tensor.dtype = json.string();
    } else if (field == "shape") {
      tensor.shape = read_counts(json);
    } else if (field == "data_offsets") {
      tensor.offsets = read_counts(json);
    } else {
      return json.skip();
    }
    if (!seen.insert(field).second) fail_for(name, "has " + field + " twice");
  });
  if (seen.size() != 3 || tensor.offsets.size() != 2)
    fail_for(name, "must have a dtype, a shape and two data_offsets");
  return tensor;
}

std::map<std::string, Declared> read_header(std::string_view header) {
  std::map<std::string, Declared> tensors;
  JsonReader json(header);
  json.object([&](const std::string& name) {
    if (name == kMetadata) {
      if (!json.accept("null")) json.object([&](const std::string&) { json.string(); });
      return;
    }
    if (!tensors.emplace(name, read_declared(json, name)).second) fail_for(name, "is listed twice");
    kEntries.check(tensors.size());
  });
  json.end();
  return tensors;
}

// The format has every byte belong to one tensor, so that a file can be nothing else besides.
void check_coverage(const std::map<std::string, Declared>& tensors, int64_t bytes) {
  std::multimap<std::vector<int64_t>, const std::string*> in_order;
  for (const auto& [name, tensor] : tensors) in_order.emplace(tensor.offsets, &name);
  int64_t end = 0;
  for (const auto& [offsets, name] : in_order) {
    if (offsets[0] != end || offsets[1] < end) fail_for(*name, "overlaps another, or leaves a gap");
    end = offsets[1];
  }
  if (end == bytes) return;
  throw std::runtime_error(std::string(end > bytes ? "it is cut short" : "it is too long") + ": it has " +
                           std::to_string(bytes) + " bytes of data, and its header lists " +
                           std::to_string(end));
}

Entry entry_of(const std::string& name, const Declared& tensor, std::string_view data) {
  const Code* code = std::ranges::find(kCodes, tensor.dtype, &Code::name);
  if (code == std::end(kCodes)) fail_for(name, "has the unknown dtype " + in_quotes(tensor.dtype));
  Entry entry{.dtype = code->dtype, .sizes = tensor.shape, .storage_key = name};
  entry.storage = data.substr(tensor.offsets[0], tensor.offsets[1] - tensor.offsets[0]);
  if (product_of(tensor.shape, code->bits) != 8 * std::ssize(entry.storage))
    fail_for(name, "has data_offsets that do not fit its shape and dtype");
  const bool in_pairs = code->bits == 4;
  if (code->dtype == Type::Undefined || (in_pairs && entry.sizes.back() % 2 != 0))
    return {.instead = "a tensor of " + tensor.dtype + " that torch cannot hold", .is_array = true};
  if (in_pairs) entry.sizes.back() /= 2;
  entry.strides.assign(entry.sizes.size(), 1);
  for (size_t dim = entry.sizes.size(); dim-- > 1;)
    entry.strides[dim - 1] = entry.strides[dim] * entry.sizes[dim];
  return entry;
}

std::string json_list(const std::vector<int64_t>& numbers) {
  std::vector<std::string> texts;
  for (const int64_t number : numbers) texts.push_back(std::to_string(number));
  return "[" + joined(texts) + "]";
}

}  // namespace

Listing list_safetensors(std::string_view file) {
  uint64_t length = 0;
  if (file.size() >= kLengthBytes) std::memcpy(&length, file.data(), kLengthBytes);
  kHeaderBytes.check(length);
  if (kLengthBytes + length > file.size()) throw std::runtime_error("it is cut short, within its header");
  const auto tensors = read_header(file.substr(kLengthBytes, length));
  const std::string_view data = file.substr(kLengthBytes + length);
  check_coverage(tensors, std::ssize(data));
  Listing listing{{}, {}, /*ordered=*/false};
  for (const auto& [name, tensor] : tensors) {
    listing.names.push_back(name);
    listing.entries.push_back(entry_of(name, tensor, data));
  }
  return listing;
}

SafetensorsLayout lay_out_safetensors(const std::vector<Outline>& tensors) {
  // With the widest first, every tensor is aligned.
  std::vector<size_t> order(tensors.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(),
                           [&](size_t i) { return c10::elementSize(tensors[i].dtype); });

  JsonLine header;
  // Hugging Face's loaders ask for this.
  header.add_json(kMetadata, JsonLine().add("format", "pt").str());
  std::set<std::string> taken = {kMetadata};
  std::vector<int64_t> offsets(tensors.size());
  int64_t end = 0;
  for (const size_t i : order) {
    auto [name, dtype, shape] = tensors[i];
    const Code* code = std::ranges::find(kCodes, dtype, &Code::dtype);
    if (code == std::end(kCodes) || (code->bits == 4 && shape.empty()))
      fail_for(name, std::string("is ") + c10::toString(dtype) + ", which safetensors cannot hold");
    if (!taken.insert(name).second) fail_for(name, "has a name that is taken");
    if (code->bits == 4) shape.back() *= 2;
    offsets[i] = end;
    end += product_of(shape, code->bits) / 8;
    JsonLine fields;
    fields.add("dtype", code->name).add_json("shape", json_list(shape));
    header.add_json(name, fields.add_json("data_offsets", json_list({offsets[i], end})).str());
  }
  std::string text = header.str();
  text.resize((text.size() + 7) / 8 * 8, ' ');
  const uint64_t length = text.size();
  for (int64_t& offset : offsets) offset += kLengthBytes + length;
  return {std::string(reinterpret_cast<const char*>(&length), kLengthBytes) + text, offsets};
}

}  // namespace scriptoptim
