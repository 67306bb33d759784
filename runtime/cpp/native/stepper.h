// The script interface `Native` (scripted/kernels.py): one pass over all the tensors of a step.
#pragma once

#include <ATen/SparseTensorImpl.h>

#include <cstring>
#include <mutex>
#include <numeric>
#include <tuple>
#include <vector>

#include "native/memory.h"
#include "native/parallel.h"
#include "native/prefetch.h"
#include "native/rows.h"
#include "native/store.h"

namespace scriptoptim::native {

class Stepper : public torch::CustomClassHolder {
 public:
  using Gradients = c10::ArrayRef<c10::IValue>;

  explicit Stepper(const Kernel& kernel)
      : kernel_(kernel), stream_count_(kFirstState + count_names(kernel.state)), store_(kernel) {}

  void lock() { mutex_.lock(); }
  void unlock() { mutex_.unlock(); }

  c10::impl::GenericList gather(const c10::ivalue::Object& store) {
    store_.refresh(store);
    c10::impl::GenericList grads(c10::OptionalType::ofTensor());
    grads.reserve(store_.slots.size());
    for (const Slot& slot : store_.slots) {
      const at::Tensor& grad = slot.tensors[kParam].unsafeGetTensorImpl()->grad();
      grads.push_back(grad.defined() ? c10::IValue(grad) : c10::IValue());
    }
    return grads;
  }

  c10::List<std::int64_t> screen(const c10::ivalue::Object& store, Gradients grads) {
    store_.refresh(store);
    items_.resize(grads.size());
    c10::List<std::int64_t> doubtful;
    for (std::size_t i = 0; i < grads.size(); ++i) {
      prefetch_headers(i, grads);
      items_[i].count = 0;
      if (grads[i].isNone()) continue;
      const at::Tensor& grad = grads[i].toTensor();
      if (!(store_.takes_dense && grad.scalar_type() == store_.slots[i].dtype && describe_dense(i, grad))) {
        doubtful.push_back(i);
      }
    }
    return doubtful;
  }

  std::tuple<double, c10::List<std::int64_t>> sum_of_squares(Gradients grads) {
    c10::List<std::int64_t> rest;
    start_runs();
    for (std::size_t i = 0; i < grads.size(); ++i) {
      if (grads[i].isNone()) continue;
      // Also for gradients that `screen` doubted, so that the first step adds up as the later ones do.
      const at::Tensor& grad = grads[i].toTensor();
      const std::int64_t count = items_[i].count > 0 ? items_[i].count : describe_gradient(items_[i], grad);
      count > 0 ? add_run(i, count) : rest.push_back(i);
    }
    // Fixed shares, so that the sum does not depend on the number of threads.
    constexpr std::int64_t kShare = 65536;
    const std::int64_t total = ends_.empty() ? 0 : ends_.back();
    std::vector<double> sums((total + kShare - 1) / kShare);
    parallel_for(sums.size(), 1, [&](std::int64_t first, std::int64_t last) {
      for (std::int64_t share = first; share < last; ++share) {
        for_runs(ends_, share * kShare, std::min(total, (share + 1) * kShare),
                 [&](auto run, auto begin, auto end) {
                   const Streams& streams = items_[runs_[run]].streams;
                   sums[share] +=
                       kernel_.sum_of_squares(streams.data[kGrad], streams.type[kGrad], begin, end);
                 });
      }
    });
    return {std::accumulate(sums.begin(), sums.end(), 0.0), rest};
  }

  c10::List<std::int64_t> apply(const c10::ivalue::Object& store, Gradients grads, double factor, bool bump) {
    const bool stale = store_.refresh(store);
    c10::List<std::int64_t> rest;
    batches_.clear();
    start_runs();
    double* table = store_.scalars.mutable_data_ptr<double>();
    const std::int64_t width = store_.scalars.size(1);
    for (std::size_t i = 0; i < grads.size(); ++i) {
      if (grads[i].isNone()) continue;
      const at::Tensor& grad = grads[i].toTensor();
      Item& item = items_[i];
      const bool screened = item.count > 0 && !stale;
      const bool sparse = !screened && grad.is_sparse();
      if (!(screened || (sparse ? describe_sparse(i, grad) : describe_dense(i, grad))) ||
          !join_batch(i, table + i * width, width, factor)) {
        rest.push_back(i);
        continue;
      }
      sparse ? step_rows(i, grad) : add_run(i, item.count);
      std::copy_n(batches_.back().after, width, table + i * width);
      c10::TensorImpl& param = *store_.slots[i].tensors[kParam].unsafeGetTensorImpl();
      if (bump && !param.is_inference()) param.bump_version();
    }
    parallel_for(ends_.empty() ? 0 : ends_.back(), kGrain, [&](std::int64_t from, std::int64_t to) {
      for_runs(ends_, from, to, [&](auto run, auto begin, auto end) {
        const Item& item = items_[runs_[run]];
        kernel_.update(batches_[item.batch].coefficients, item.streams, begin, end);
      });
    });
    return rest;
  }

 private:
  // One parameter's part in this step.
  struct Item {
    Streams streams;
    std::int64_t count;  // Of reals; 0 unless `streams` has been proved safe.
    std::uint32_t present;
    std::uint32_t batch;
  };

  struct Batch {
    Coefficients coefficients;
    std::int64_t group;
    double before[kMaxScalars];
    double after[kMaxScalars];
  };

  // A tensor's header points to its storage's, and with many tensors both miss the cache.
  void prefetch_headers(std::size_t index, Gradients grads) const {
    const auto for_tensors = [&](std::size_t i, auto visit) {
      if (i >= grads.size() || grads[i].isNone()) return;
      visit(*grads[i].toTensor().unsafeGetTensorImpl());
      for (int stream = 0; stream < stream_count_; ++stream) {
        const at::Tensor& tensor = store_.slots[i].tensors[stream];
        if (tensor.defined()) visit(*tensor.unsafeGetTensorImpl());
      }
    };
    for_tensors(index + 4, [](const c10::TensorImpl& tensor) { prefetch(&tensor, sizeof(tensor)); });
    for_tensors(index + 2, [](const c10::TensorImpl& tensor) {
      prefetch(tensor.unsafe_storage().unsafeGetStorageImpl(), 2 * kCacheLine);
    });
  }

  void start_runs() {
    runs_.clear();
    ends_.clear();
  }

  void add_run(std::size_t index, std::int64_t count) {
    runs_.push_back(index);
    ends_.push_back(count + (ends_.empty() ? 0 : ends_.back()));
  }

  static std::int64_t reals(const c10::TensorImpl& tensor, Type type) {
    return tensor.numel() * static_cast<std::int64_t>(tensor.itemsize()) / size_of(type);
  }

  // Returns the number of reals, or 0 if they cannot be read.
  static std::int64_t describe_gradient(Item& item, const at::Tensor& grad) {
    const std::optional<Type> type = real_type(grad.scalar_type());
    char* data = type ? plain_data(*grad.unsafeGetTensorImpl(), false) : nullptr;
    if (!data) return 0;
    item.streams.data[kGrad] = data;
    item.streams.type[kGrad] = *type;
    return reals(*grad.unsafeGetTensorImpl(), *type);
  }

  // Every step looks at the tensors again, since assigning `.data` changes them in place.
  bool describe_slot(std::size_t index) {
    const Slot& slot = store_.slots[index];
    const c10::TensorImpl& param = *slot.tensors[kParam].unsafeGetTensorImpl();
    if (!slot.ready || param.dtype() != slot.dtype || param.numel() != slot.numel) return false;
    const Type type = *real_type(slot.dtype);
    Item& item = items_[index];
    item.present = 1 << kGrad;
    for (int stream = 0; stream < stream_count_; ++stream) {
      if (stream == kGrad) continue;
      item.streams.data[stream] = nullptr;
      if (!slot.tensors[stream].defined()) continue;
      c10::TensorImpl& tensor = *slot.tensors[stream].unsafeGetTensorImpl();
      const bool wide = size_of(type) == 2 && tensor.dtype() == c10::kFloat;
      if (!wide && (tensor.dtype() != slot.dtype || stream == kMaster)) return false;
      item.streams.type[stream] = wide ? Type::kFloat : type;
      item.streams.data[stream] = plain_data(tensor, true);
      if (!item.streams.data[stream] || (stream != kParam && !lines_up(tensor, param))) return false;
      item.present |= 1 << stream;
    }
    return true;
  }

  bool describe_dense(std::size_t index, const at::Tensor& grad) {
    Item& item = items_[index];
    const std::int64_t count = describe_gradient(item, grad);
    const bool safe =
        count > 0 && describe_slot(index) &&
        lines_up(*grad.unsafeGetTensorImpl(), *store_.slots[index].tensors[kParam].unsafeGetTensorImpl());
    item.count = safe ? count : 0;
    return safe;
  }

  static const at::SparseTensorImpl& parts(const at::Tensor& sparse) {
    return *static_cast<const at::SparseTensorImpl*>(sparse.unsafeGetTensorImpl());
  }

  // The script has checked the shape and the indices' range.
  bool describe_sparse(std::size_t index, const at::Tensor& grad) {
    if (!grad.is_cpu() || grad.is_conj() || grad.is_neg() || grad.key_set().has(c10::DispatchKey::Python))
      return false;
    return parts(grad).values().is_contiguous() &&
           describe_gradient(items_[index], parts(grad).values()) > 0 && describe_slot(index) &&
           store_.slots[index].tensors[kParam].is_contiguous();
  }

  // Neighbours nearly always share their scalars, so only the latest batch is tried.
  bool join_batch(std::size_t index, const double* row, std::int64_t width, double factor) {
    const std::int64_t group_index = store_.slots[index].group;
    if (batches_.empty() || batches_.back().group != group_index ||
        !std::equal(row, row + width, batches_.back().before)) {
      const Group& group = store_.groups[group_index];
      if (!group.complete || width > kMaxScalars) return false;
      Batch& batch = batches_.emplace_back();
      batch.group = group_index;
      std::copy_n(row, width, batch.before);
      std::copy_n(row, width, batch.after);
      double scalars[kMaxScalars];
      for (std::size_t k = 0; k < store_.columns.size(); ++k) scalars[k] = row[store_.columns[k]];
      kernel_.prepare(group.options.data(), ++batch.after[0], scalars, batch.coefficients);
      for (std::size_t k = 0; k < store_.columns.size(); ++k) batch.after[store_.columns[k]] = scalars[k];
      batch.coefficients.grad_factor = group.maximize ? -factor : factor;
    }
    items_[index].batch = batches_.size() - 1;
    return (batches_.back().coefficients.read & ~items_[index].present) == 0;
  }

  void step_rows(std::size_t index, const at::Tensor& grad) {
    const at::SparseTensorImpl& sparse = parts(grad);
    const at::Tensor indices = sparse.indices();
    const auto places = indices.accessor<const std::int64_t, 2>();
    std::vector<Entry> entries(sparse.nnz());
    std::int64_t rows = 1;
    for (std::int64_t dim = 0; dim < sparse.sparse_dim(); ++dim) {
      const std::int64_t size = grad.size(dim);
      for (std::size_t k = 0; k < entries.size(); ++k)
        entries[k].row = entries[k].row * size + places[dim][k];
      rows *= size;
    }
    for (std::size_t k = 0; k < entries.size(); ++k) entries[k].source = k;
    const Slot& slot = store_.slots[index];
    if (!sparse.coalesced() && store_.groups[slot.group].coalesce) sort_by_row(entries, rows);
    const Item& item = items_[index];
    const std::int64_t width =
        reals(*slot.tensors[kParam].unsafeGetTensorImpl(), item.streams.type[kParam]) / rows;
    update_rows(kernel_, batches_[item.batch].coefficients, item.streams, stream_count_, entries, width);
  }

  const Kernel& kernel_;
  const int stream_count_;
  std::mutex mutex_;
  StoreView store_;
  std::vector<Item> items_;
  std::vector<Batch> batches_;
  // The items whose elements are shared among the threads, and where each ends in that range.
  std::vector<std::size_t> runs_;
  std::vector<std::int64_t> ends_;
};

}  // namespace scriptoptim::native
