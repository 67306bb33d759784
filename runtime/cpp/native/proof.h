// Proves which parameters a kernel may step through bare pointers. It runs nothing, and serves every target.
#pragma once

#include <algorithm>
#include <vector>

#include "native/extents.h"
#include "native/memory.h"
#include "native/overlap.h"
#include "native/prefetch.h"
#include "native/store.h"

namespace scriptoptim::native {

using Gradients = c10::ArrayRef<c10::IValue>;

// One parameter's part in a step.
struct Item {
  Streams streams{};
  const Rank* rank = nullptr;
  Index count = 0;       // The parameter's reals.
  unsigned present = 0;  // One bit for each stream.
  unsigned batch = 0;
  bool proved = false;    // For this step's gradient.
  bool sparse = false;    // The gradient's stream holds a sparse tensor's values.
  bool overlaps = false;  // It writes memory that another stream does.
};

class Proof {
 public:
  explicit Proof(const Kernel& kernel)
      : kernel(kernel), stream_count(kFirstState + count_names(kernel.state)), store(kernel) {}

  void refresh(const c10::ivalue::Object& from) {
    if (store.refresh(from)) start_over();
  }

  // After the slots have changed.
  void start_over() {
    items.assign(store.slots.size(), Item{});
    compacts_.clear();
    moved_ = true;
  }

  // Returns the gradients that may be invalid. The script checks those, and words the errors.
  // Flattened, since it is most of a step of small tensors, and the library is compiled with little inlining.
  [[gnu::flatten]] c10::List<std::int64_t> screen(Gradients grads) {
    c10::List<std::int64_t> doubtful;
    any_cuda = false;
    for (std::size_t i = 0; i < grads.size(); ++i) {
      prefetch_headers(i, grads);
      items[i].proved = false;
      if (grads[i].isNone()) continue;
      const at::Tensor& grad = grads[i].toTensor();
      any_cuda |= grad.is_cuda();
      if (!(store.takes_dense && grad.scalar_type() == store.slots[i].dtype && prove_dense(i, grad))) {
        doubtful.push_back(i);
      }
    }
    return doubtful;
  }

  // Once the script has checked the doubtful and made their state: sorts the parameters that have gradients
  // into those that are safe and the rest.
  void finish(Gradients grads, std::vector<std::size_t>& safe, std::vector<std::int64_t>& rest) {
    safe.clear();
    rest.clear();
    for (std::size_t i = 0; i < grads.size(); ++i) {
      if (grads[i].isNone()) continue;
      const at::Tensor& grad = grads[i].toTensor();
      const bool proved =
          items[i].proved || (grad.is_sparse() ? prove_sparse(i, grad) : prove_dense(i, grad));
      proved ? safe.push_back(i) : rest.push_back(i);
    }
    if (moved_) find_overlaps();
    if (any_overlap_) decline(safe, rest, [&](std::size_t i) { return items[i].overlaps; });
  }

  template <class Test>
  static void decline(std::vector<std::size_t>& safe, std::vector<std::int64_t>& rest, Test declined) {
    std::erase_if(safe, [&](std::size_t i) { return declined(i) && (rest.push_back(i), true); });
  }

  // Returns the number of reals, or 0 if they cannot be read.
  static Index describe_gradient(Item& item, const at::Tensor& grad) {
    const Format format = format_of(grad.scalar_type());
    char* data = format == Format::kAbsent ? nullptr : plain_data(*grad.unsafeGetTensorImpl(), false);
    if (!data) return 0;
    item.streams.data[kGrad] = data;
    item.streams.format[kGrad] = format;
    return count_reals(*grad.unsafeGetTensorImpl(), format);
  }

  // After `finish`. False also if it cannot describe the tensors.
  bool has_own_memory(std::size_t index) { return !items[index].overlaps && describe_slot(index); }

  const at::Tensor& param(std::size_t index) const { return store.slots[index].tensors[kParam]; }

  // With `rows`, of so many of its rows.
  Extents extents(std::size_t index, Index rows = 0) const {
    Extents found{{1, 1, 1}};
    const c10::IntArrayRef sizes = param(index).sizes();
    for (std::size_t dim = 0; dim < sizes.size(); ++dim) {
      const int stretch = kernel.rank_count == 0 ? 2 : items[index].rank->stretch_of[dim];
      found.of[stretch] *= dim == 0 && rows > 0 ? rows : sizes[dim];
    }
    return found;
  }

  const Kernel& kernel;
  const int stream_count;
  StoreView store;
  std::vector<Item> items;
  bool any_cuda = false;  // Among the gradients that were last screened.

 private:
  // A tensor's header points to its storage's, and with many tensors both miss the cache.
  void prefetch_headers(std::size_t index, Gradients grads) const {
    const auto for_tensors = [&](std::size_t i, auto visit) {
      if (i >= grads.size() || grads[i].isNone()) return;
      visit(*grads[i].toTensor().unsafeGetTensorImpl());
      for (int stream = 0; stream < stream_count; ++stream) {
        const at::Tensor& tensor = store.slots[i].tensors[stream];
        if (tensor.defined()) visit(*tensor.unsafeGetTensorImpl());
      }
    };
    for_tensors(index + 4, [](const c10::TensorImpl& tensor) { prefetch(&tensor, sizeof(tensor)); });
    for_tensors(index + 2, [](const c10::TensorImpl& tensor) {
      prefetch(tensor.unsafe_storage().unsafeGetStorageImpl(), 2 * kCacheLine);
    });
  }

  // Every step looks at the tensors again, since assigning `.data` changes them in place.
  bool describe_slot(std::size_t index) {
    const Slot& slot = store.slots[index];
    const c10::TensorImpl& param = *slot.tensors[kParam].unsafeGetTensorImpl();
    if (!slot.ready || param.dtype() != slot.dtype || param.numel() != slot.numel) return false;
    const Format format = format_of(slot.dtype);
    Item& item = items[index];
    item.count = count_reals(param, format);
    item.rank = rank_of(param, format);
    if (!item.rank) return false;
    item.present = 1 << kGrad;
    for (int stream = 0; stream < stream_count; ++stream) {
      if (!slot.tensors[stream].defined()) continue;
      c10::TensorImpl& tensor = *slot.tensors[stream].unsafeGetTensorImpl();
      const c10::ScalarType dtype = slot.dtypes[stream];
      const Format stored = dtype == slot.dtype ? format : stored_format_of(dtype);
      if (tensor.dtype() != dtype) return false;
      if (stream == kMaster && !(size_of(format) == 2 && dtype == c10::kFloat)) return false;
      if (dtype != slot.dtype && !(is_float(slot.dtype) && (is_float(dtype) || is_coded(stored))))
        return false;
      char* data = plain_data(tensor, true);
      const char* shape = item.rank->shapes[stream];
      if (!data || (stream != kParam &&
                    (tensor.device() != param.device() ||
                     !(shape ? has_shape(tensor, shape, param.sizes()) : lines_up(tensor, param)))))
        return false;
      moved_ |= item.streams.data[stream] != data || item.streams.format[stream] != stored;
      item.streams.data[stream] = data;
      item.streams.format[stream] = stored;
      item.present |= 1 << stream;
    }
    item.streams.compact = nullptr;
    return (slot.scales.empty() && !store.groups[slot.group].stochastic) || describe_compact(index);
  }

  // Whether a rule sees it as floats.
  static bool is_float(c10::ScalarType type) {
    return type == c10::kFloat || type == c10::kBFloat16 || type == c10::kHalf;
  }

  const Rank* rank_of(const c10::TensorImpl& param, Format format) const {
    if (format == Format::kAbsent || (kernel.rank_count > 0 && param.dim() >= kernel.rank_count))
      return nullptr;
    const Rank* rank = kernel.ranks + (kernel.rank_count > 0 ? param.dim() : 0);
    if (kernel.update) return format != Format::kDouble || rank->form->takes_doubles ? rank : nullptr;
    const bool fits = rank->form && !c10::isComplexType(param.dtype().toScalarType()) &&
                      (format != Format::kDouble || rank->form->takes_doubles) &&
                      (!rank->needs_contiguous || param.is_contiguous());
    return fits ? rank : nullptr;
  }

  bool describe_compact(std::size_t index) {
    const Slot& slot = store.slots[index];
    Item& item = items[index];
    compacts_.resize(items.size());
    Compact& compact = compacts_[index];
    compact.position = store.first_position + index;
    compact.width = compact.random = 0;
    for (int stream = 0; stream < stream_count; ++stream) {
      if (stream == kGrad || !(item.present >> stream & 1)) continue;
      const Format format = item.streams.format[stream];
      const bool mastered = stream == kParam && item.present >> kMaster & 1;
      if (size_of(format) == 2 && store.groups[slot.group].stochastic && !mastered)
        compact.random |= 1 << stream;
      if (!is_coded(format)) continue;
      c10::TensorImpl& scales = *slot.scales[stream].unsafeGetTensorImpl();
      auto* data = reinterpret_cast<unsigned char*>(plain_data(scales, true));
      if (!data || scales.dim() != 2 || scales.dtype() != c10::kByte || !scales.is_contiguous() ||
          scales.device() != param(index).device() || !param(index).is_contiguous() ||
          item.rank->shapes[stream])
        return false;
      const Index rows = scales.sizes()[0], width = item.count / rows;
      if (rows * width != item.count || scales.sizes()[1] != divided_up(width, kBlock) ||
          (compact.width != 0 && compact.width != width))
        return false;
      moved_ |= compact.scales[stream] != data;
      compact.scales[stream] = data;
      compact.width = width;
      compact.random |= 1 << stream;
    }
    if (compact.random) item.streams.compact = &compact;
    return true;
  }

  // The gradient may have another format than the parameter, if the rule sees the same type for both.
  bool takes(std::size_t index, const at::Tensor& values) {
    Item& item = items[index];
    return describe_gradient(item, values) > 0 && describe_slot(index) &&
           values.device() == param(index).device() && values.is_complex() == param(index).is_complex() &&
           (item.streams.format[kGrad] == Format::kDouble) ==
               (item.streams.format[kParam] == Format::kDouble);
  }

  bool prove_dense(std::size_t index, const at::Tensor& grad) {
    items[index].sparse = false;
    return items[index].proved = takes(index, grad) &&
                                 lines_up(*grad.unsafeGetTensorImpl(), *param(index).unsafeGetTensorImpl());
  }

  // The script has checked the shape and the indices' range.
  bool prove_sparse(std::size_t index, const at::Tensor& grad) {
    if (grad.is_conj() || grad.is_neg() || grad.key_set().has(c10::DispatchKey::Python)) return false;
    items[index].sparse = true;
    const at::Tensor values = grad._values();
    if (!kernel.update && (kernel.reach != Reach::kRow || grad.sparse_dim() != 1)) return false;
    if (!values.is_contiguous() || !takes(index, values) || !param(index).is_contiguous()) return false;
    const Compact* compact = items[index].streams.compact;
    return !compact || compact->width == 0 || compact->width == values.numel() / values.size(0);
  }

  // Threads would race on memory that two streams write. Over all parameters, so that it need not be done
  // again when others have gradients.
  void find_overlaps() {
    std::vector<Span> spans;
    for (std::size_t i = 0; i < items.size(); ++i) {
      Item& item = items[i];
      item.overlaps = false;
      if (!describe_slot(i)) {
        item.streams.data[kParam] = nullptr;  // So that it counts as moved when it is next described.
        continue;
      }
      for (int stream = 0; stream < stream_count; ++stream) {
        if (stream == kGrad || !item.streams.data[stream]) continue;
        spans.emplace_back(item.streams.data[stream], store.slots[i].tensors[stream].nbytes(), i);
        if (is_coded(item.streams.format[stream]))
          spans.emplace_back(item.streams.compact->scales[stream], store.slots[i].scales[stream].nbytes(), i);
      }
    }
    const std::vector<std::int64_t> owners = overlapping(std::move(spans));
    for (const std::int64_t i : owners) items[i].overlaps = true;
    moved_ = false;
    any_overlap_ = !owners.empty();
  }

  std::vector<Compact> compacts_;  // Empty until a parameter needs one.
  bool moved_ = true;
  bool any_overlap_ = false;
};

}  // namespace scriptoptim::native
