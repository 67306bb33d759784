// Links the real NVRTC, as torch's own small library does, and has the driver's entry points as stubs. So the
// library's `Driver::compile` runs where there is no GPU.
#include <iostream>

#include "native/cuda/driver.h"

extern "C" int compile(const char* self, const char* source, const char* architecture) try {
  const std::string cubin = scriptoptim::native::cuda::Driver(self).compile(source, architecture);
  return cubin.starts_with("\177ELF") ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << std::endl;
  return 1;
}

extern "C" {
int cuCtxPushCurrent_v2() { return 1; }
int cuCtxPopCurrent_v2() { return 1; }
int cuLaunchKernel() { return 1; }
int cuStreamIsCapturing() { return 1; }
int aoti_torch_get_current_cuda_stream() { return 1; }
}
