#pragma once

#include <dlfcn.h>

namespace scriptoptim {

// libtorch.so pulls in the GPU back end, if this torch has one. Linking it would make every CPU run load
// that.
inline void load_gpu_backend() { ::dlopen("libtorch.so", RTLD_NOW | RTLD_GLOBAL); }

}  // namespace scriptoptim
