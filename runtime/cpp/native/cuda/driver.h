// Compiles and launches CUDA kernels with no CUDA header, library or toolkit at build time.
//
// A CUDA build of torch has a small library that links both NVRTC and the driver, wherever they are
// installed, and dlsym searches a library's dependencies too. It is opened when a step first meets a CUDA
// tensor.
#pragma once

#include <c10/util/Exception.h>
#include <dlfcn.h>

#include <cstdlib>
#include <stdexcept>
#include <string>
#include <vector>

#include "native/cuda/launch.h"

namespace scriptoptim::native::cuda {

// A C function that returns a status. Its arguments are passed as they are typed in the call.
class Function {
 public:
  Function(void* library, const char* name) : name_(name), address_(dlsym(library, name)) {
    if (!address_) throw std::runtime_error(std::string("torch's CUDA libraries lack ") + name);
  }

  template <class... Arguments>
  int status(Arguments... arguments) const {
    return reinterpret_cast<int (*)(Arguments...)>(address_)(arguments...);
  }

  template <class... Arguments>
  void operator()(Arguments... arguments) const {
    if (const int code = status(arguments...)) fail(code);
  }

 private:
  [[noreturn]] void fail(int code) const {
    throw std::runtime_error(name_ + (" failed with code " + std::to_string(code)));
  }

  const char* name_;
  void* address_;
};

inline void* open_library(const std::string& path) {
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (!library) throw std::runtime_error(dlerror());
  return library;
}

inline std::string beside_torch(const char* name) {
  Dl_info found{};
  dladdr(reinterpret_cast<void*>(&c10::WarningUtils::get_warnAlways), &found);
  const std::string path = found.dli_fname;
  return path.substr(0, path.rfind('/') + 1) + name;
}

// For the tests: a library that stands in for all of CUDA, and says which CPU tensors count as on which GPU.
inline const char* emulator_path() { return std::getenv("_SCRIPTOPTIM_CUDA_EMULATOR"); }

class Driver {
 public:
  explicit Driver(const std::string& emulator)
      : cuda_(open_library(emulator.empty() ? beside_torch("libcaffe2_nvrtc.so") : emulator)),
        torch_(open_library(emulator.empty() ? beside_torch("libtorch_cuda.so") : emulator)) {}

  Function operator[](const char* name) const { return {cuda_, name}; }

  std::string nvrtc_version() const {
    int major = 0, minor = 0;
    (*this)["nvrtcVersion"](&major, &minor);
    return std::to_string(major) + "." + std::to_string(minor);
  }

  // Returns a cubin. Contraction is off, as on the CPU.
  std::string compile(const std::string& source, const std::string& architecture) const {
    const std::string target = "--gpu-architecture=" + architecture;
    const char* flags[] = {"-std=c++17", "-default-device", "--fmad=false", target.c_str()};
    void* program = nullptr;
    (*this)["nvrtcCreateProgram"](&program, source.c_str(), "rule.cu", 0, nullptr, nullptr);
    const bool failed = (*this)["nvrtcCompileProgram"].status(program, int(std::size(flags)), +flags) != 0;
    std::size_t size = 0;
    (*this)[failed ? "nvrtcGetProgramLogSize" : "nvrtcGetCUBINSize"](program, &size);
    std::string result(size, '\0');
    (*this)[failed ? "nvrtcGetProgramLog" : "nvrtcGetCUBIN"](program, result.data());
    (*this)["nvrtcDestroyProgram"](&program);
    if (failed) throw std::runtime_error("NVRTC failed for " + architecture + ": " + result.c_str());
    return result;
  }

 private:
  void* cuda_;
  void* torch_;

 public:
  // The ones that every step calls.
  const Function push_context{cuda_, "cuCtxPushCurrent_v2"};
  const Function pop_context{cuda_, "cuCtxPopCurrent_v2"};
  const Function launch_kernel{cuda_, "cuLaunchKernel"};
  const Function is_capturing{cuda_, "cuStreamIsCapturing"};
  const Function current_stream{torch_, "aoti_torch_get_current_cuda_stream"};
};

struct Device {
  Device(const Driver& driver, int index) : driver(driver), index(index) {
    constexpr int kMajor = 75, kMinor = 76;  // CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_*
    int handle = 0, major = 0, minor = 0;
    driver["cuInit"](0u);
    driver["cuDeviceGet"](&handle, index);
    driver["cuDevicePrimaryCtxRetain"](&context, handle);
    driver["cuDeviceGetAttribute"](&major, kMajor, handle);
    driver["cuDeviceGetAttribute"](&minor, kMinor, handle);
    architecture = "sm_" + std::to_string(major * 10 + minor);
  }

  const Driver& driver;
  const int index;
  void* context = nullptr;
  std::string architecture;
};

// Work on torch's current stream of a device. A thread that has not yet called CUDA, such as an RPC
// handler's, has no context, so this pushes the device's.
class Queue {
 public:
  explicit Queue(const Device& device) : driver_(device.driver) {
    driver_.current_stream(device.index, &stream_);
    driver_.push_context(device.context);
  }
  Queue(const Queue&) = delete;
  Queue& operator=(const Queue&) = delete;
  ~Queue() {
    void* popped = nullptr;
    driver_.pop_context.status(&popped);
  }

  bool capturing() const {
    int status = 0;
    driver_.is_capturing(stream_, &status);
    return status != 0;
  }

  // Never unloaded.
  void* load(const std::string& cubin) const {
    void* module = nullptr;
    driver_["cuModuleLoadData"](&module, cubin.data());
    return module;
  }

  void* find(void* module, const char* name) const {
    void* function = nullptr;
    driver_["cuModuleGetFunction"](&function, module, name);
    return function;
  }

  void launch(void* function, unsigned blocks, const void* argument) const {
    driver_.launch_kernel(function, blocks, 1u, 1u, unsigned(kThreads), 1u, 1u, 0u, stream_, &argument,
                          nullptr);
  }

 private:
  const Driver& driver_;
  void* stream_ = nullptr;
};

}  // namespace scriptoptim::native::cuda
