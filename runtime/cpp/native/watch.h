// Notices that a tensor has been given other memory, as by assigning `.data`.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include <vector>

namespace scriptoptim::native {

class Watch {
 public:
  void start(c10::ArrayRef<c10::IValue> tensors) {
    places_.clear();
    for (const c10::IValue& value : tensors) {
      const at::Tensor& tensor = value.toTensor();
      if (tensor.has_storage()) places_.push_back({tensor, tensor.storage(), tensor.storage_offset()});
    }
  }

  bool has_moved() const {
    for (const Place& place : places_) {
      const c10::TensorImpl& now = *place.tensor.unsafeGetTensorImpl();
      if (now.unsafe_storage().unsafeGetStorageImpl() != place.storage.unsafeGetStorageImpl() ||
          now.storage_offset() != place.offset)
        return true;
    }
    return false;
  }

 private:
  struct Place {
    at::Tensor tensor;
    c10::Storage storage;  // Held, so that no other can get its address.
    std::int64_t offset;
  };

  std::vector<Place> places_;
};

}  // namespace scriptoptim::native
