// Makes tensors on the stand-in's devices, and shows the same memory as another device's.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/SparseTensorImpl.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <cstring>

#include "device.h"

namespace standin {

inline c10::Device gpu(int index) { return c10::Device(c10::kCUDA, index < 0 ? current_device : index); }

struct DeviceGuard : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return c10::kCUDA; }
  c10::DeviceIndex deviceCount() const noexcept override { return kDevices; }
  c10::Device getDevice() const override { return gpu(-1); }
  c10::Device exchangeDevice(c10::Device device) const override {
    return gpu(std::exchange(current_device, device.index()));
  }
  void setDevice(c10::Device device) const override { current_device = device.index(); }
  void uncheckedSetDevice(c10::Device device) const noexcept override { current_device = device.index(); }
  // Autograd asks for these. It sees the default stream alone.
  c10::Stream getStream(c10::Device device) const noexcept override {
    return c10::Stream(c10::Stream::DEFAULT, device);
  }
  c10::Stream getDefaultStream(c10::Device device) const override { return getStream(device); }
  c10::Stream exchangeStream(c10::Stream stream) const noexcept override { return stream; }
  void record(void**, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void destroyEvent(void*, c10::DeviceIndex) const noexcept override {}
  void synchronizeStream(const c10::Stream&) const override {}
};

struct Allocator : c10::Allocator {
  c10::DataPtr allocate(std::size_t bytes) override {
    if (bytes == 0) return {nullptr, gpu(-1)};
    void* start = std::aligned_alloc(512, (bytes + 511) / 512 * 512);
    if (bytes < 64 << 20)
      std::memset(start, 0xFF, bytes);  // NaN, so that reading what nothing has written shows.
    add_allocation(start, bytes, current_device);
    const c10::DeleterFnPtr release = [](void* p) { remove_allocation(p), std::free(p); },
                            keep = [](void*) {};
    return {on_device(start), start, switches.capturing ? keep : release,
            gpu(-1)};  // As a graph's pool does.
  }

  void copy_data(void* to, const void* from, std::size_t bytes) const override {
    std::memcpy(on_host(to), on_host(from), bytes);
  }
};
inline Allocator& allocator = *new Allocator;

inline at::Tensor empty(c10::IntArrayRef sizes, std::optional<c10::ScalarType> dtype,
                        std::optional<c10::Layout>, std::optional<c10::Device> device, std::optional<bool>,
                        std::optional<c10::MemoryFormat> format) {
  const c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(sizes, &allocator, c10::DispatchKeySet(c10::DispatchKey::CUDA),
                                   c10::dtype_or_default(dtype), format);
}

inline at::Tensor empty_strided(c10::IntArrayRef sizes, c10::IntArrayRef strides,
                                std::optional<c10::ScalarType> dtype, std::optional<c10::Layout>,
                                std::optional<c10::Device> device, std::optional<bool>) {
  const c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(
      sizes, strides, &allocator, c10::DispatchKeySet(c10::DispatchKey::CUDA), c10::dtype_or_default(dtype));
}

inline at::Tensor& set_storage(at::Tensor& tensor, c10::Storage storage, std::int64_t offset,
                               c10::IntArrayRef sizes, c10::IntArrayRef strides) {
  c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  impl.set_storage_keep_dtype(storage);
  impl.set_storage_offset(offset);
  strides.size() == sizes.size() ? impl.set_sizes_and_strides(sizes, strides)
                                 : impl.set_sizes_contiguous(sizes);
  return tensor;
}

// The same memory, as that of `device`. What the CPU has allocated becomes an allocation of a GPU.
inline c10::Storage relabelled(const c10::Storage& storage, c10::Device device) {
  struct Owner {
    ~Owner() { remove_allocation(added); }
    c10::Storage storage;
    void* added;
  };
  void* start = on_host(storage.data());
  const bool is_new = device.is_cuda() && start && !find_allocation(start);
  if (is_new) add_allocation(start, storage.nbytes(), device.index());
  c10::DataPtr data(
      device.is_cuda() ? on_device(start) : start, new Owner{storage, is_new ? start : nullptr},
      [](void* owner) { delete static_cast<Owner*>(owner); }, device);
  return {c10::Storage::use_byte_size_t(), storage.nbytes(), std::move(data),
          device.is_cuda() ? &allocator : c10::GetAllocator(c10::kCPU), true};
}

inline at::SparseTensorImpl& parts_of(const at::Tensor& sparse) {
  return *static_cast<at::SparseTensorImpl*>(sparse.unsafeGetTensorImpl());
}

inline at::Tensor relabelled(const at::Tensor& tensor, c10::Device device);

// Gives `target` the memory and the shape of `source`, which an operator may have changed.
inline void take_over(const at::Tensor& target, const at::Tensor& source, c10::Device device) {
  if (source.is_sparse()) {
    // Its own setter would compare the devices first, and a new one begins on the current device.
    struct Open : at::SparseTensorImpl {
      using SparseTensorImpl::device_opt_;
    };
    parts_of(target).*(&Open::device_opt_) = device;
    parts_of(target).raw_resize_(parts_of(source).sparse_dim(), parts_of(source).dense_dim(), source.sizes());
    parts_of(target).set_indices_and_values_unsafe(relabelled(parts_of(source).indices(), device),
                                                   relabelled(parts_of(source).values(), device));
    parts_of(target).set_coalesced(parts_of(source).coalesced());
    return;
  }
  c10::TensorImpl& impl = *target.unsafeGetTensorImpl();
  if (on_host(target.storage().data()) != on_host(source.storage().data()))
    impl.set_storage_keep_dtype(relabelled(source.storage(), device));
  if (target.sizes() != source.sizes() || target.strides() != source.strides() ||
      target.storage_offset() != source.storage_offset())
    impl.set_sizes_and_strides(source.sizes(), source.strides(), source.storage_offset());
}

inline at::Tensor relabelled(const at::Tensor& tensor, c10::Device device) {
  using Key = c10::DispatchKey;
  const c10::DispatchKeySet keys(tensor.is_sparse() ? (device.is_cuda() ? Key::SparseCUDA : Key::SparseCPU)
                                                    : (device.is_cuda() ? Key::CUDA : Key::CPU));
  const at::Tensor result = tensor.is_sparse()
                                ? at::detail::make_tensor<at::SparseTensorImpl>(keys, tensor.dtype())
                                : at::detail::make_tensor<c10::TensorImpl>(
                                      relabelled(tensor.storage(), device), keys, tensor.dtype());
  take_over(result, tensor, device);
  result._set_conj(tensor.is_conj());
  result._set_neg(tensor.is_neg());
  return result;
}

}  // namespace standin
