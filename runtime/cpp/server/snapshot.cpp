#include "server/snapshot.h"

#include <ATen/Parallel.h>
#include <ATen/ops/empty.h>

#include <unordered_map>

namespace scriptoptim::server {
namespace {

// A copy of a module's objects and containers, whose tensors still view the module's memory. IValue::deepcopy
// would allocate, and give each view of a storage one of its own. Sparse tensors have no single storage, so
// they are cloned if `clones_sparse`.
class Outline {
 public:
  Outline(const torch::jit::Module& module, bool clones_sparse)
      : clones_sparse_(clones_sparse), root_(copy(module._ivalue())) {}

  torch::jit::Module module() const { return root_.toModule(); }
  // The copy's tensors, by the storage that they view.
  const auto& views() const { return views_; }

 private:
  c10::IValue copy(const c10::IValue& value) {
    if (!(value.isTensor() || value.isObject() || value.isList() || value.isGenericDict() || value.isTuple()))
      return value;
    const void* const identity = value.isTensor() ? value.unsafeToTensorImpl() : value.internalToPointer();
    if (const auto found = copies_.find(identity); found != copies_.end()) return found->second;
    c10::IValue made = value.isTensor()   ? copy_tensor(value.toTensor())
                       : value.isObject() ? copy_object(value.toObject())
                                          : copy_container(value);
    return copies_[identity] = std::move(made);
  }

  c10::IValue copy_tensor(const at::Tensor& tensor) {
    if (!tensor.defined()) return tensor;
    if (!tensor.has_storage())
      return clones_sparse_ ? tensor.detach().clone().set_requires_grad(tensor.requires_grad()) : tensor;
    at::Tensor view(
        tensor.unsafeGetTensorImpl()->shallow_copy_and_detach(c10::VariableVersion(0),
                                                              /*allow_tensor_metadata_change=*/true));
    if (tensor.requires_grad()) view.set_requires_grad(true);
    views_[tensor.storage().unsafeGetStorageImpl()].push_back(view);
    return view;
  }

  c10::IValue copy_object(const c10::intrusive_ptr<c10::ivalue::Object>& object) {
    // Such as the engine's kernels and its lock, of which nothing is saved.
    if (!object->type()->is_module() && object->type()->findMethod("__getstate__")) return object;
    const auto made = object->copy();
    for (size_t slot = 0; slot < made->slots().size(); ++slot) made->setSlot(slot, copy(made->getSlot(slot)));
    return made;
  }

  c10::IValue copy_container(const c10::IValue& value) {
    if (value.isList()) {
      c10::impl::GenericList list = value.toList().copy();
      for (size_t i = 0; i < list.size(); ++i) list.set(i, copy(list.get(i)));
      return list;
    }
    if (value.isGenericDict()) {
      c10::impl::GenericDict dict = value.toGenericDict().copy();
      for (const auto& entry : dict) entry.setValue(copy(entry.value()));
      return dict;
    }
    std::vector<c10::IValue> items;
    for (const c10::IValue& item : value.toTupleRef().elements()) items.push_back(copy(item));
    return c10::ivalue::Tuple::createNamed(std::move(items), value.toTupleRef().type());
  }

  std::unordered_map<const void*, c10::IValue> copies_;
  std::unordered_map<const c10::StorageImpl*, std::vector<at::Tensor>> views_;
  const bool clones_sparse_;
  c10::IValue root_;
};

// Takes a buffer that can hold a copy of `source` out of `buffers`. It is null if there is none.
c10::Storage extract_like(std::multimap<size_t, c10::Storage>& buffers, const c10::StorageImpl& source) {
  const auto [first, last] = buffers.equal_range(source.nbytes());
  const auto found =
      std::find_if(first, last, [&](const auto& entry) { return entry.second.device() == source.device(); });
  return found == last ? c10::Storage() : std::move(buffers.extract(found).mapped());
}

at::Tensor bytes_on(c10::Device device, size_t count) {
  return at::empty({static_cast<int64_t>(count)}, at::dtype(at::kByte).device(device));
}

void copy_bytes(const c10::StorageImpl& from, const c10::Storage& to) {
  const auto copy_range = [&](int64_t begin, int64_t end) {
    to.allocator()->copy_data(static_cast<char*>(to.mutable_data()) + begin,
                              static_cast<const char*>(from.data()) + begin, end - begin);
  };
  at::parallel_for(0, static_cast<int64_t>(from.nbytes()), /*grain_size=*/1 << 20, copy_range);
}

}  // namespace

std::vector<Snapshots::Wanted> Snapshots::missing(const torch::jit::Module& module) const {
  const Outline outline(module, /*clones_sparse=*/false);
  std::multimap<size_t, c10::Storage> spare = buffers_;
  std::vector<Wanted> wanted;
  for (const auto& [source, tensors] : outline.views()) {
    if (!extract_like(spare, *source)) wanted.push_back({source->device(), source->nbytes()});
  }
  return wanted;
}

void Snapshots::reserve(const std::vector<Wanted>& buffers) {
  for (const auto& [device, bytes] : buffers)
    buffers_.emplace(bytes, bytes_on(device, bytes).zero_().storage());
}

torch::jit::Module Snapshots::take(const torch::jit::Module& module) {
  const Outline outline(module, /*clones_sparse=*/true);
  std::multimap<size_t, c10::Storage> spare = std::exchange(buffers_, {});
  for (const auto& [source, tensors] : outline.views()) {
    c10::Storage buffer = extract_like(spare, *source);
    if (!buffer) buffer = bytes_on(source->device(), source->nbytes()).storage();
    copy_bytes(*source, buffer);
    buffers_.emplace(source->nbytes(), buffer);
    for (const at::Tensor& tensor : tensors) tensor.unsafeGetTensorImpl()->set_storage_keep_dtype(buffer);
  }
  return outline.module();
}

}  // namespace scriptoptim::server
