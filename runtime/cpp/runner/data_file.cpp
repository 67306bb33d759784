#include "runner/data_file.h"

#include <ATen/ops/empty.h>
#include <caffe2/serialize/inline_container.h>

#include <bit>
#include <cstring>
#include <map>

#include "embed/archive.h"
#include "runner/input_error.h"
#include "runner/pickle.h"
#include "runner/random.h"

namespace scriptoptim {
namespace {

using Kind = Pickled::Kind;
using Archive = caffe2::serialize::PyTorchStreamReader;

constexpr char kAdvice[] =
    "; save a tuple, list or dict of dense tensors, as in torch.save((inputs, targets), path)";

const Pickled& item(const Pickled& value, size_t index) {
  if (index >= value.items.size()) throw std::runtime_error("a tensor's record is damaged");
  return *value.items[index];
}

std::vector<int64_t> integers(const Pickled& sequence) {
  std::vector<int64_t> values;
  for (const Pickled* value : sequence.items) values.push_back(value->integer);
  return values;
}

std::string type_of(const Pickled& value) {
  if (value.text.starts_with("torch._utils._rebuild_")) return value.text.substr(22);
  if (value.text.starts_with("numpy.")) return "NumPy value";
  switch (value.kind) {
    case Kind::None:
      return "None";
    case Kind::Integer:
      return "int";
    case Kind::Text:
      return "str";
    case Kind::Sequence:
      return "list or tuple";
    case Kind::Dict:
      return "dict";
    default:
      return value.text;
  }
}

// The call that makes the plain tensor inside a Parameter or a subclass, or null. The name of the
// function is returned apart, because a subclass gives it as an argument.
std::pair<std::string, const Pickled*> tensor_call(const Pickled& value) {
  std::pair<std::string, const Pickled*> call = {value.text, &value};
  if (value.kind != Kind::Call) return {};
  if (value.text.starts_with("torch._utils._rebuild_parameter"))
    call = {item(value, 0).text, &item(value, 0)};
  if (value.text == "torch._tensor._rebuild_from_type_v2") call = {item(value, 0).text, &item(value, 2)};
  if (call.first == "torch._utils._rebuild_tensor_v2" || call.first == "torch._utils._rebuild_tensor_v3")
    return call;
  return {};
}

// `name` is a dtype, as in torch.uint16, or a storage class, as in torch.FloatStorage.
at::ScalarType dtype_named(const std::string& name) {
  for (int index = 0; index < static_cast<int>(at::ScalarType::Undefined); ++index) {
    const auto dtype = static_cast<at::ScalarType>(index);
    std::string lower = c10::toString(dtype);
    if (name == "torch." + lower + "Storage") return dtype;
    std::ranges::transform(lower, lower.begin(), [](unsigned char letter) { return std::tolower(letter); });
    if (name == "torch." + lower) return dtype;
  }
  throw std::runtime_error(name + " is not supported");
}

class Reader {
 public:
  explicit Reader(Archive& archive) : archive_(archive) {}

  DataFile read(const Pickled& root) {
    if (tensor_call(root).second) {
      add("tensor 0", root);
    } else if (root.kind == Kind::Dict) {
      for (size_t i = 0; i < root.items.size(); i += 2) {
        const Pickled& key = item(root, i);
        add("tensor " + (key.kind == Kind::Text ? "'" + key.text + "'" : std::to_string(i / 2)),
            item(root, i + 1));
      }
    } else if (root.kind == Kind::Sequence || is_named_tuple(root)) {
      for (size_t i = 0; i < root.items.size(); ++i) add("tensor " + std::to_string(i), item(root, i));
    } else {
      throw std::runtime_error("it holds a value of type " + type_of(root) + kAdvice);
    }
    return std::move(file_);
  }

 private:
  static bool is_named_tuple(const Pickled& value) {
    return value.kind == Kind::Call && !value.items.empty() && tensor_call(item(value, 0)).second;
  }

  void add(const std::string& name, const Pickled& value) {
    const auto [function, call] = tensor_call(value);
    if (!call)
      throw std::runtime_error("in place of " + name + " it has a value of type " + type_of(value) + kAdvice);
    // The arguments: storage, offset, sizes, strides, requires_grad, hooks, dtype (v3 only), flags (if any).
    const bool names_dtype = function.ends_with("v3");
    const Pickled& id = item(*call, 0);
    const at::ScalarType dtype = dtype_named(names_dtype ? item(*call, 6).text : item(id, 1).text);
    const std::vector<int64_t> sizes = integers(item(*call, 2));
    const std::vector<int64_t> strides = integers(item(*call, 3));
    const int64_t offset = item(*call, 1).integer;
    // as_strided, unlike set_, checks that the view lies inside the storage.
    at::Tensor tensor =
        at::empty({0}, dtype).set_(storage(item(id, 2).text)).as_strided(sizes, strides, offset);
    if (const size_t flags = names_dtype ? 7 : 6; flags < call->items.size()) {
      for (const Pickled* flag : item(*call, flags).items) {
        if (flag->text == "conj") tensor = tensor.conj();
        if (flag->text == "neg") tensor = tensor._neg_view();
      }
    }
    for (const auto& numbers : {sizes, strides, {offset, static_cast<int64_t>(dtype)}}) {
      hash(numbers.data(), numbers.size() * sizeof(int64_t));
    }
    file_.tensors.push_back(tensor);
    file_.names.push_back(name);
  }

  c10::Storage storage(const std::string& key) {
    if (!storages_.contains(key)) {
      auto [data, size] = archive_.getRecord("data/" + key);
      hash(data.get(), size);
      storages_[key] = c10::Storage(c10::Storage::use_byte_size_t(), size, std::move(data));
    }
    return storages_[key];
  }

  void hash(const void* data, size_t size) {
    const char* bytes = static_cast<const char*>(data);
    uint64_t sum = file_.checksum;
    size_t at = 0;
    for (uint64_t word = 0; at + sizeof word <= size; at += sizeof word) {
      std::memcpy(&word, bytes + at, sizeof word);
      sum = mix(sum, word);
    }
    for (; at < size; ++at) sum = mix(sum, static_cast<unsigned char>(bytes[at]));
    file_.checksum = sum;
  }

  Archive& archive_;
  std::map<std::string, c10::Storage> storages_;
  DataFile file_;
};

std::string record(Archive& archive, const std::string& name) {
  const auto [data, size] = archive.getRecord(name);
  return {static_cast<const char*>(data.get()), size};
}

DataFile read_archive(Archive& archive) {
  if (holds_script(archive)) throw std::runtime_error(std::string("it is a TorchScript module") + kAdvice);
  const std::string order = std::endian::native == std::endian::little ? "little" : "big";
  if (archive.hasRecord("byteorder") && record(archive, "byteorder") != order) {
    throw std::runtime_error("it has another byte order; load it in Python here and save it again");
  }
  return Reader(archive).read(Pickle(record(archive, "data.pkl")).root());
}

}  // namespace

DataFile read_data_file(const std::string& path) {
  const auto archive = as_input_error([&] { return open_archive(path); });
  return as_input_error([&] { return read_archive(*archive); }, "cannot use " + path + " as data: ");
}

}  // namespace scriptoptim
