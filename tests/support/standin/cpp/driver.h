// NVRTC and the CUDA driver, as far as the native library calls them. A cubin is a shared library from
// ptx.py.
//
// It holds callers to the driver's rules: a context must be current, a function belongs to its context, and
// arguments are at most 4 KB. TRANSLATE is the command that runs ptx.py, and VERSION changes with it.
#pragma once

#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <functional>
#include <iterator>

#include "executor.h"

namespace standin {

constexpr int kInvalidValue = 1, kInvalidContext = 201, kInvalidHandle = 400, kNotFound = 500, kFault = 719;

struct Program {
  std::string source, log, cubin;
};

struct Function {
  const Kernel* kernel;
  int device;
};

// A context is the address of its device's place here.
inline char contexts[kDevices];
inline thread_local std::vector<char*> context_stack;
inline thread_local std::string last_fault;

using Graph = std::vector<std::function<void()>>;
inline std::vector<Graph> graphs;

inline std::string read_file(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  return {std::istreambuf_iterator<char>(file), {}};
}

inline int status_of(const std::function<void()>& work) try {
  const std::lock_guard lock(mutex);
  return work(), 0;
} catch (const std::runtime_error& error) {
  last_fault = error.what();
  return kFault;
}

extern "C" {

// What goes wrong on purpose is not to be found in the cache, nor to get into it.
int nvrtcVersion(int* major, int* minor) {
  *major = switches.failing_to_compile + 2 * switches.miscompiling;
  *minor = VERSION;
  return 0;
}
int nvrtcGetNumSupportedArchs(int* count) { return *count = 1, 0; }
int nvrtcGetSupportedArchs(int* architectures) { return *architectures = 90, 0; }
const char* nvrtcGetErrorString(int) { return "the stand-in's NVRTC has failed"; }

int nvrtcCreateProgram(Program** program, const char* source, const char*, int, char**, char**) {
  *program = new Program{source, "", ""};
  if (switches.failing_to_compile) (*program)->source.insert(0, "#error the compiler is out of order\n");
  if (switches.miscompiling) (*program)->source.insert(0, "#define fma(a, b, c) ((a) * (b) - (c))\n");
  return 0;
}

int nvrtcCompileProgram(Program* program, int, const char**) {
  ++counts.compilations;
  std::string folder = std::filesystem::temp_directory_path() / "standin-XXXXXX";
  if (!mkdtemp(folder.data())) return kInvalidValue;
  std::ofstream(folder + "/rule.cu") << program->source;
  const int status =
      std::system(("cd '" + folder + "' && LD_PRELOAD= " TRANSLATE " rule.cu rule.so 2>log").c_str());
  program->log = read_file(folder + "/log") + '\0';
  const std::string library = read_file(folder + "/rule.so");
  program->cubin = std::to_string(library.size()) + " " + library;  // A real one knows its size too.
  std::filesystem::remove_all(folder);
  return status != 0;
}

int nvrtcGetProgramLogSize(Program* program, std::size_t* size) { return *size = program->log.size(), 0; }
int nvrtcGetProgramLog(Program* program, char* log) { return std::ranges::copy(program->log, log), 0; }
int nvrtcGetCUBINSize(Program* program, std::size_t* size) { return *size = program->cubin.size(), 0; }
int nvrtcGetCUBIN(Program* program, char* cubin) { return std::ranges::copy(program->cubin, cubin), 0; }
int nvrtcDestroyProgram(Program** program) { return delete *program, 0; }

int cuInit(unsigned) { return std::getenv("STAND_IN_DRIVER_FAILS") ? kInvalidValue : 0; }
int cuGetErrorString(int code, const char** text) {
  return *text = code == kFault ? last_fault.c_str() : "the stand-in's driver refuses", 0;
}
int cuDeviceGet(int* device, int index) { return *device = index, index < kDevices ? 0 : kInvalidValue; }
int cuDevicePrimaryCtxRetain(char** context, int device) { return *context = contexts + device, 0; }
// Only the compute capability is asked for, whose first number is attribute 75.
int cuDeviceGetAttribute(int* value, int attribute, int) { return *value = attribute == 75 ? 9 : 0, 0; }
int cuCtxPushCurrent_v2(char* context) { return context_stack.push_back(context), 0; }
int cuCtxPopCurrent_v2(char** context) {
  return *context = context_stack.back(), context_stack.pop_back(), 0;
}
int aoti_torch_get_current_cuda_stream(int, long* stream) { return *stream = current_stream, 0; }
int cuStreamIsCapturing(long, int* status) {
  return context_stack.empty() ? kInvalidContext : (*status = switches.capturing, 0);
}

int cuModuleLoadData(void** module, const char* cubin) {
  if (context_stack.empty()) return kInvalidContext;
  char* library = nullptr;
  const long size = std::strtol(cubin, &library, 10);
  const int file = memfd_create("cubin", MFD_CLOEXEC);  // It stays open, so that no other gets its name.
  if (write(file, library + 1, size) != size) return kInvalidValue;
  *module = dlopen(("/proc/self/fd/" + std::to_string(file)).c_str(), RTLD_NOW);
  return *module ? 0 : kInvalidValue;
}

int cuModuleGetFunction(Function** function, void* module, const char* name) {
  if (context_stack.empty()) return kInvalidContext;
  const auto* kernel = static_cast<const Kernel*>(dlsym(module, name));
  return kernel ? (*function = new Function{kernel, int(context_stack.back() - contexts)}, 0) : kNotFound;
}

int cuLaunchKernel(const Function* function, unsigned blocks, unsigned y, unsigned z, unsigned threads,
                   unsigned thread_y, unsigned thread_z, unsigned, long stream, char** arguments,
                   void** extra) {
  if (context_stack.empty()) return kInvalidContext;
  if (context_stack.back() != contexts + function->device) return kInvalidHandle;
  const int size = function->kernel->argument_bytes;
  const bool flat = y * z * thread_y * thread_z == 1;
  if (blocks == 0 || blocks >> 31 || threads > 1024 || !flat || extra || size > 4096 ||
      switches.failing_to_launch)
    return kInvalidValue;
  ++counts.launches, ++counts.native_launches;
  const auto launch = [=, argument = std::vector(arguments[0], arguments[0] + size)] {
    Launch(*function->kernel, function->device, stream, threads, argument.data()).run(blocks);
  };
  return switches.capturing ? (graphs.back().push_back(launch), 0) : status_of(launch);
}
}

}  // namespace standin
