// The native library's CUDA half.
#include "native/cuda/runner.h"
#include "native/cuda/trial.h"

namespace scriptoptim::native {

extern "C" __attribute__((visibility("default"))) Accelerator* scriptoptim_accelerator(
    const Proof& proof, const std::string& folder, Gpu policy) {
  return new cuda::Runner(folder, policy, proof);
}

}  // namespace scriptoptim::native
