// Holds a newly compiled CUDA module to the CPU kernel, on the user's own GPU, driver and NVRTC. Both take a
// whole step of a few odd tensors, which have the formats, the dimensions and the options of a real
// parameter.
#pragma once

#include <cmath>
#include <limits>

#include "native/stepper.h"

namespace scriptoptim::native::cuda {

// The trial's tensors on one device. Their values follow from their places, so no random generator moves.
class Sample {
 public:
  // A tensor lies inside one, so that a write past its end shows too.
  struct Buffer {
    std::string name;
    at::Tensor values;
  };

  Sample(const Proof& real, std::size_t index, c10::Device device)
      : store(real.store), real_(real), index_(index), device_(device) {
    const Slot& model = real.store.slots[index];
    store.groups = {real.store.groups[model.group]};
    for (int i = 0; real.kernel.options[i]; ++i) {
      // A usual rate would move a half by less than its last place.
      if (std::string_view(real.kernel.options[i]) == "lr") store.groups[0].options[i] = 0.5;
    }
    store.slots.clear();
    // Less than a unit; rows that end inside one, unaligned; and several blocks of whole ones.
    add(5, 3, 0);
    add(67, 130, 1);
    add(72, 256, 0);
    store.scalars = real.store.scalars.select(0, index).cpu().repeat({std::ssize(store.slots), 1});
  }

  StoreView store;
  std::vector<c10::IValue> grads;
  std::vector<Buffer> buffers;

 private:
  void add(std::int64_t rows, std::int64_t columns, std::int64_t offset) {
    const Item& item = real_.items[index_];
    std::vector<std::int64_t> shape(real_.param(index_).dim(), 2);
    if (shape.size() == 1) shape = {rows * columns};
    if (shape.size() > 1) shape.front() = rows, shape.back() = columns;
    Slot& slot = store.slots.emplace_back();
    slot.ready = true;
    slot.numel = c10::multiply_integers(shape);
    slot.scales.resize(real_.store.slots[index_].scales.size());
    for (int s = 0; s < real_.stream_count; ++s) {
      if (!(item.present >> s & 1)) continue;
      const at::Tensor tensor =
          made(s, item.streams.format[s], shape_of(item.rank->shapes[s], shape), offset);
      if (s == kGrad) {
        grads.emplace_back(item.sparse ? with_a_gap(tensor) : tensor);
        continue;
      }
      slot.tensors[s] = tensor;
      slot.dtypes[s] = tensor.scalar_type();
      if (!is_coded(item.streams.format[s])) continue;
      const std::int64_t runs = shape.size() > 1 ? rows : 1;
      slot.scales[s] = tensor.new_full({runs, divided_up(slot.numel / runs, kBlock)}, 112, c10::kByte);
      buffers.push_back({"the scales of " + name_of(s), slot.scales[s]});
    }
    slot.dtype = slot.dtypes[kParam];
  }

  static std::vector<std::int64_t> shape_of(const char* letters, const std::vector<std::int64_t>& of_param) {
    if (!letters) return of_param;
    std::vector<std::int64_t> shape;
    for (; *letters; ++letters) shape.push_back(length_for(*letters, of_param));
    return shape;
  }

  at::Tensor made(int stream, Format format, c10::IntArrayRef shape, std::int64_t offset) {
    // In the order of `Format`.
    constexpr c10::ScalarType kDtypes[] = {{},         c10::kFloat, c10::kDouble, c10::kBFloat16,
                                           c10::kHalf, c10::kChar,  c10::kByte};
    constexpr std::int64_t kMargin = 16;
    const std::int64_t count = c10::multiply_integers(shape);
    const at::Tensor values = store.scalars.new_empty({count + 2 * kMargin}, c10::TensorOptions(c10::kCPU));
    double* data = values.mutable_data_ptr<double>();
    for (std::int64_t i = 0; i < values.numel(); ++i) {
      const double share = std::fmod((i + 1) * 0.6180339887 * (stream == kMaster ? 1 : stream + 1), 1.0);
      // State is positive, since a rule may take its root.
      data[i] = is_coded(format)       ? std::floor(100 + 16 * share)
                : stream < kFirstState ? 2 * share - 1
                                       : 0.5 + share;
    }
    buffers.push_back({name_of(stream), values.to(kDtypes[int(format)]).to(device_)});
    return buffers.back().values.narrow(0, kMargin + offset, count).view(shape);
  }

  at::Tensor with_a_gap(const at::Tensor& dense) const {
    const at::Tensor copy = dense.cpu().clone();
    copy.select(0, 1).zero_();
    return copy.to_sparse(1).to(device_);
  }

  std::string name_of(int stream) const {
    if (stream >= kFirstState) return std::string("'") + real_.kernel.state[stream - kFirstState] + "'";
    return stream == kParam ? "the parameter" : stream == kGrad ? "the gradient" : "the master weights";
  }

  const Proof& real_;
  const std::size_t index_;
  const c10::Device device_;
};

// Sums run in another order on a GPU, and its functions round otherwise. That may move a code or a half by
// one.
inline void compare(const std::string& name, const at::Tensor& on_gpu, const at::Tensor& on_cpu) {
  const at::Tensor found = on_gpu.cpu().to(c10::kDouble), wanted = on_cpu.to(c10::kDouble);
  const std::span a(found.const_data_ptr<double>(), found.numel()),
      b(wanted.const_data_ptr<double>(), a.size());
  double largest = 0;
  for (const double x : b) largest = std::isfinite(x) ? std::max(largest, std::abs(x)) : largest;
  const bool signed_codes = on_cpu.scalar_type() == c10::kChar;
  const double tolerance = !on_cpu.is_floating_point() ? 1 : largest / (on_cpu.itemsize() == 2 ? 100 : 10000);
  const auto rank = [&](double x) { return signed_codes && x < 0 ? -128 - x : x; };  // Sign and magnitude.
  for (std::size_t i = 0; i < a.size(); ++i) {
    if (a[i] == b[i] || std::abs(rank(a[i]) - rank(b[i])) <= tolerance ||
        (std::isnan(a[i]) && std::isnan(b[i])))
      continue;
    throw std::runtime_error("it failed its trial on this GPU: in " + name + " it gave " +
                             std::to_string(a[i]) + " where the CPU kernel gave " + std::to_string(b[i]));
  }
}

inline void run_trial(const Proof& proof, std::size_t index, const Variant& variant,
                      const std::string& folder) {
  const Kernel& kernel = proof.kernel;
  const c10::Device device = proof.param(index).device();
  Sample theirs(proof, index, c10::kCPU), ours(proof, index, device);
  const Form& form = *proof.items[index].rank->form;
  const bool sums = kernel.measure && variant.form == kernel.measure->form_index;
  // The kernels of measure.cuh, and a rule that sets its scalars from a tensor, run only in such a step.
  const bool alone = variant.formats == 0 || (form.late_scalars && !sums);
  Request request{.max_grad_norm = std::numeric_limits<double>::infinity(),
                  .grad_scale = 2,
                  .scale = {},
                  .rates = {at::Tensor()},
                  .found_inf = {}};
  request.counts_on_device =
      alone && kernel.reach != Reach::kBatch && count_names(kernel.options) <= kMaxOptions;
  if (request.counts_on_device) ours.store.scalars = ours.store.scalars.to(device);

  Stepper cpu(kernel, folder, Gpu::kRequired), gpu(kernel, folder, Gpu::kRequired);
  cpu.read(theirs.store), gpu.read(ours.store);
  cpu.screen(theirs.grads, false), gpu.screen(ours.grads, false);
  const at::Tensor number = theirs.store.scalars.new_empty({});
  if (sums) {
    const auto found = std::get<0>(gpu.totals(ours.grads, 0.5)),
               wanted = std::get<0>(cpu.totals(theirs.grads, 0.5));
    for (std::size_t k = 0; k < wanted.size(); ++k)
      compare("a sum over all groups", number.new_full({}, found.at(k)), number.new_full({}, wanted[k]));
    return;
  }
  const double norm = std::sqrt(std::get<0>(cpu.sum_of_squares(theirs.grads)));
  // What the CPU kernel declines, for lack of an option or of state, the real step will decline too.
  if (!cpu.apply(theirs.grads, 0.5, false).empty()) return;
  if (alone ? gpu.step_on_gpu(ours.grads, request, false) < 0 : !gpu.apply(ours.grads, 0.5, false).empty())
    throw std::runtime_error("it did not take the tensors of its trial");
  if (alone) compare("the norm", gpu.norm_on_gpu(), number.new_full({}, norm / 2));
  compare("the counts", ours.store.scalars, theirs.store.scalars);
  for (std::size_t k = 0; k < ours.buffers.size(); ++k)
    compare(ours.buffers[k].name, ours.buffers[k].values, theirs.buffers[k].values);
}

}  // namespace scriptoptim::native::cuda
