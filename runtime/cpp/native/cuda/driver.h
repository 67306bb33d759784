// Compiles and launches CUDA kernels with no CUDA header, library or toolkit at build time.
//
// A CUDA build of torch has a small library that links both NVRTC and the driver, wherever they are
// installed, and dlsym searches a library's dependencies too. It is opened when a step first meets a CUDA
// tensor.
#pragma once

#include <c10/util/Exception.h>
#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <stdexcept>
#include <string>
#include <vector>

#include "native/cuda/launch.h"

namespace scriptoptim::native::cuda {

// A C function that returns a status. Its arguments are passed as they are typed in the call.
class Function {
 public:
  Function(void* library, const char* name) : library_(library), name_(name), address_(dlsym(library, name)) {
    if (!address_) throw std::runtime_error(std::string("torch's CUDA libraries lack ") + name);
  }

  template <class Result = int, class... Arguments>
  Result unchecked(Arguments... arguments) const {
    return reinterpret_cast<Result (*)(Arguments...)>(address_)(arguments...);
  }

  template <class... Arguments>
  void operator()(Arguments... arguments) const {
    if (const int code = unchecked(arguments...))
      throw std::runtime_error(name_ + (" failed: " + meaning(code)));
  }

 private:
  std::string meaning(int code) const {
    const std::string_view name = name_;
    const char* text = nullptr;
    if (name.starts_with("nvrtc"))
      text = Function(library_, "nvrtcGetErrorString").unchecked<const char*>(code);
    if (name.starts_with("cu")) Function(library_, "cuGetErrorString").unchecked(code, &text);
    return std::string(text ? text : "an unknown error") + " (code " + std::to_string(code) + ")";
  }

  void* library_;
  const char* name_;
  void* address_;
};

// One of those in torch's own folder. The tests name a library that stands in for all of CUDA.
inline void* open_library(const char* name) {
  Dl_info c10{};
  dladdr(reinterpret_cast<void*>(&c10::WarningUtils::get_warnAlways), &c10);
  const std::string own = c10.dli_fname, folder = own.substr(0, own.rfind('/') + 1);
  if (access((folder + "libtorch_hip.so").c_str(), F_OK) == 0)
    throw std::runtime_error("it is for NVIDIA's GPUs, and this torch is built for ROCm");
  const char* stand_in = std::getenv("_SCRIPTOPTIM_CUDA_STAND_IN");
  void* library = dlopen(stand_in ? stand_in : (folder + name).c_str(), RTLD_NOW | RTLD_LOCAL);
  if (!library) throw std::runtime_error(dlerror());
  return library;
}

class Driver {
 public:
  Driver() : cuda_(open_library("libcaffe2_nvrtc.so")), torch_(open_library("libtorch_cuda.so")) {}

  Function operator[](const char* name) const { return {cuda_, name}; }

  std::string nvrtc_version() const {
    int major = 0, minor = 0;
    (*this)["nvrtcVersion"](&major, &minor);
    return std::to_string(major) + "." + std::to_string(minor);
  }

  // For a GPU that is newer than NVRTC it is the latest that NVRTC knows, as PTX, which the driver
  // translates.
  std::string architecture_for(int capability) const {
    int count = 0;
    (*this)["nvrtcGetNumSupportedArchs"](&count);
    std::vector<int> known(count);
    (*this)["nvrtcGetSupportedArchs"](known.data());
    const auto newer = std::ranges::upper_bound(known, capability);
    if (newer == known.begin()) {
      throw std::runtime_error("NVRTC " + nvrtc_version() + " no longer compiles for this GPU, which is sm_" +
                               std::to_string(capability));
    }
    return (newer[-1] == capability ? "sm_" : "compute_") + std::to_string(newer[-1]);
  }

  // Returns a cubin or PTX. Contraction is off, as on the CPU.
  std::string compile(const std::string& source, const std::string& architecture) const {
    const std::string target = "--gpu-architecture=" + architecture;
    const char* flags[] = {"-std=c++17", "-default-device", "--fmad=false", "-w", target.c_str()};
    void* program = nullptr;
    (*this)["nvrtcCreateProgram"](&program, source.c_str(), "rule.cu", 0, nullptr, nullptr);
    const bool failed = (*this)["nvrtcCompileProgram"].unchecked(program, int(std::size(flags)), +flags) != 0;
    const std::string get = failed                            ? "nvrtcGetProgramLog"
                            : architecture.starts_with("sm_") ? "nvrtcGetCUBIN"
                                                              : "nvrtcGetPTX";
    std::size_t size = 0;
    (*this)[(get + "Size").c_str()](program, &size);
    std::string result(size, '\0');
    (*this)[get.c_str()](program, result.data());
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
    architecture = driver.architecture_for(major * 10 + minor);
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
    driver_.pop_context.unchecked(&popped);
  }

  bool capturing() const {
    int status = 0;
    driver_.is_capturing(stream_, &status);
    return status != 0;
  }

  // Never unloaded.
  void* load(const std::string& binary) const {
    void* module = nullptr;
    driver_["cuModuleLoadData"](&module, binary.data());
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
