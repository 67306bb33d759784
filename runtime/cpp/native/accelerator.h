// What a step asks of the GPUs. cuda/runner.h implements it, in a library of its own: that takes as long to
// compile as all the rest, so it is built only for a machine that has a GPU.
#pragma once

#include <dlfcn.h>

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "native/batches.h"
#include "native/native.h"
#include "native/refusal.h"
#include "native/sealed_file.h"

namespace scriptoptim::native {

// A step that one GPU takes alone.
struct Request {
  std::optional<double> max_grad_norm;
  bool skip_nonfinite = false;
  double grad_scale = 1;
  at::Tensor scale;  // If defined, it replaces that.
  // Only then may it be skipped or captured, and the tensors below be defined.
  bool counts_on_device = false;
  bool tallied = false;
  std::vector<at::Tensor> rates;  // For each group.
  at::Tensor found_inf;
};

// As it stands, it leaves every tensor on a GPU to the portable kernel.
class Accelerator {
 public:
  explicit Accelerator(const Proof& proof) : proof_(proof) {}
  virtual ~Accelerator() = default;

  // Whether any parameter's device is being captured.
  virtual bool capturing() { return false; }

  // Gets ready all that could fail, and moves to `rest` those on a GPU that it cannot step. With `measure`,
  // the plan is to take the sums over all groups.
  virtual void plan(Gradients, std::vector<std::size_t>& safe, std::vector<std::int64_t>& rest,
                    bool /*counts_on_device*/, const Rank* /*measure*/) {
    if (proof_.any_cuda) Proof::decline(safe, rest, [&](std::size_t i) { return proof_.param(i).is_cuda(); });
  }

  // Takes a parameter out of the plan.
  virtual void leave(std::size_t /*index*/) {}

  // Each of these carries out the plan. Only the first waits for the devices.
  virtual void add_totals(const Batches&, std::vector<double>& /*totals*/) {}
  virtual void update(const Batches&) {}
  virtual void step_alone(const Request&, const Batches&) {}

  // Whether the plan has all of `count` parameters on one device, which can also read the request.
  virtual bool can_step_alone(std::size_t /*count*/, const Request&) { return false; }

  // The steps that the device has judged since the last call, replays of a graph included. Waits for it.
  virtual Tally settle() { return {}; }

  // Of the last `step_alone`, or of its replay.
  virtual at::Tensor norm() const { return {}; }

 protected:
  const Proof& proof_;
};

inline void report_no_gpu(Gpu policy, const std::string& cause) {
  if (policy == Gpu::kRequired) refuse("the CUDA kernel cannot be had: " + cause);
  TORCH_WARN("scriptoptim: running the portable kernel on the GPU: ", cause);
}

// In cuda/library.cpp. `folder` is where compiled CUDA kernels are kept.
extern "C" Accelerator* scriptoptim_accelerator(const Proof&, const std::string& folder, Gpu policy);

// From the library beside this one, which is never unloaded.
inline std::unique_ptr<Accelerator> open_accelerator(const Proof& proof, const std::string& folder,
                                                     Gpu policy) {
  Dl_info self{};
  dladdr(reinterpret_cast<void*>(&open_accelerator), &self);
  const std::string own = self.dli_fname, path = own.substr(0, own.rfind('/')) + "/libscriptoptim_cuda.so";
  const bool is_whole = read_sealed(path).has_value();
  void* library = is_whole ? dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL) : nullptr;
  if (!library) {
    report_no_gpu(
        policy,
        is_whole
            ? dlerror()
            : path +
                  " is missing or damaged; `scriptoptim build` makes it, on a torch that is built for CUDA");
    return std::make_unique<Accelerator>(proof);
  }
  const auto make =
      reinterpret_cast<decltype(&scriptoptim_accelerator)>(dlsym(library, "scriptoptim_accelerator"));
  return std::unique_ptr<Accelerator>(make(proof, folder, policy));
}

}  // namespace scriptoptim::native
