// Stands in for NVRTC, the CUDA driver and torch's current stream, so that the native library's own calls run
// where there is no GPU. Its NVRTC is the C++ compiler, and a cubin a shared library.
//
// It holds callers to the driver's rules: a context must be current, a function belongs to its context, and
// arguments are at most 4 KB. COMPILE is the command that compiles, and VERSION changes with these sources.
#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <mutex>
#include <string>
#include <vector>

#include "entry.h"

namespace {

constexpr int kInvalidValue = 1, kInvalidContext = 201, kInvalidHandle = 400, kNotFound = 500;

struct Program {
  std::string source, log, cubin;
};

struct Function {
  const Entry* entry;
  void* context;
};

struct Launch {
  const Entry* entry;
  unsigned blocks, threads;
  std::vector<char> argument;
};

char contexts[8];
thread_local std::vector<void*> current;
std::mutex mutex;
std::vector<int> devices{0};
std::vector<Launch> graph;
bool capturing = false, failing = false;
int launches = 0, compilations = 0;

std::string read(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  return {std::istreambuf_iterator<char>(file), {}};
}

int copy(const std::string& text, char* to) { return std::memcpy(to, text.data(), text.size()), 0; }

}  // namespace

extern "C" {

// For the tests.

int emulated_device(int parameter) { return devices[parameter % devices.size()]; }
void set_devices(const int* pattern, int count) { devices.assign(pattern, pattern + count); }
void set_failing(int fails) { failing = fails; }
int count_launches() { return launches; }
int count_compilations() { return compilations; }
void begin_capture() { graph.clear(), capturing = true; }
void end_capture() { capturing = false; }
void replay() {
  for (const Launch& launch : graph)
    launch.entry->launch(launch.blocks, launch.threads, launch.argument.data());
}

// NVRTC.

int nvrtcVersion(int* major, int* minor) { return *major = failing ? -1 : 0, *minor = VERSION, 0; }
int nvrtcCreateProgram(Program** program, const char* source, const char*, int, char**, char**) {
  return *program = new Program{source, "", ""}, 0;
}
int nvrtcCompileProgram(Program* program, int, const char**) {
  ++compilations;
  std::string folder = std::filesystem::temp_directory_path() / "emulated-nvrtc-XXXXXX";
  if (!mkdtemp(folder.data())) return kInvalidValue;
  std::ofstream(folder + "/rule.cpp")
      << "#include \"device.h\"\n"
      << (failing ? "#error the compiler is out of order\n" : program->source) << "#include \"entries.h\"\n";
  const int status = std::system(("cd '" + folder + "' && " COMPILE " rule.cpp -o rule.so 2>log").c_str());
  program->log = read(folder + "/log") + '\0';
  const std::string library = read(folder + "/rule.so");
  program->cubin = std::to_string(library.size()) + " " + library;  // A real one knows its size too.
  std::filesystem::remove_all(folder);
  return status != 0;
}
int nvrtcGetProgramLogSize(Program* program, std::size_t* size) { return *size = program->log.size(), 0; }
int nvrtcGetProgramLog(Program* program, char* log) { return copy(program->log, log); }
int nvrtcGetCUBINSize(Program* program, std::size_t* size) { return *size = program->cubin.size(), 0; }
int nvrtcGetCUBIN(Program* program, char* cubin) { return copy(program->cubin, cubin); }
int nvrtcDestroyProgram(Program** program) { return delete *program, 0; }

// The driver. A device's stream is its context's address.

int cuInit(unsigned) { return std::getenv("EMULATED_DRIVER_FAILS") ? kInvalidValue : 0; }
int cuDeviceGet(int* device, int index) { return *device = index, 0; }
int cuDevicePrimaryCtxRetain(void** context, int device) { return *context = contexts + device, 0; }
int cuDeviceGetAttribute(int* value, int attribute, int) { return *value = attribute == 75 ? 9 : 0, 0; }
int cuCtxPushCurrent_v2(void* context) { return current.push_back(context), 0; }
int cuCtxPopCurrent_v2(void** context) { return *context = current.back(), current.pop_back(), 0; }
int aoti_torch_get_current_cuda_stream(int device, void** stream) { return *stream = contexts + device, 0; }
int cuStreamIsCapturing(void*, int* status) {
  return current.empty() ? kInvalidContext : (*status = capturing, 0);
}

int cuModuleLoadData(void** module, const char* cubin) {
  if (current.empty()) return kInvalidContext;
  char* library = nullptr;
  const long size = std::strtol(cubin, &library, 10);
  const int file = memfd_create("cubin", MFD_CLOEXEC);  // It stays open, so that no other gets its name.
  if (write(file, library + 1, size) != size) return kInvalidValue;
  *module = dlopen(("/proc/self/fd/" + std::to_string(file)).c_str(), RTLD_NOW);
  return *module ? 0 : kInvalidValue;
}

int cuModuleGetFunction(Function** function, void* module, const char* name) {
  if (current.empty()) return kInvalidContext;
  const auto* entry = static_cast<const Entry*>(dlsym(module, (std::string("entry_") + name).c_str()));
  return entry ? (*function = new Function{entry, current.back()}, 0) : kNotFound;
}

int cuLaunchKernel(Function* function, unsigned blocks, unsigned y, unsigned z, unsigned threads,
                   unsigned thread_y, unsigned thread_z, unsigned, void* stream, char** arguments,
                   void** extra) {
  if (current.empty()) return kInvalidContext;
  if (function->context != current.back() || stream != current.back()) return kInvalidHandle;
  const unsigned long size = function->entry->argument_size;
  if (blocks == 0 || blocks >> 31 || threads > 1024 || y * z * thread_y * thread_z != 1 || extra ||
      size > 4096)
    return kInvalidValue;
  const std::lock_guard lock(mutex);
  ++launches;
  if (capturing) {
    graph.push_back({function->entry, blocks, threads, {arguments[0], arguments[0] + size}});
  } else {
    function->entry->launch(blocks, threads, arguments[0]);
  }
  return 0;
}
}
