// The stand-in's library. Loading it gives torch the devices. The functions at the end are for the tests.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/is_set_to_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <torch/csrc/jit/codegen/fuser/compiler.h>
#include <torch/library.h>

#include "driver.h"
#include "fuser.h"
#include "operators.h"

namespace standin {
namespace {

struct Hooks : at::CUDAHooksInterface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool hasCUDA() const override { return true; }
  c10::DeviceIndex deviceCount() const override { return kDevices; }
  c10::DeviceIndex getCurrentDevice() const override { return standin::current_device; }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex) const override {
    return at::detail::getDefaultCPUGenerator();
  }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
};

void register_operators() {
  struct : c10::WarningHandler {
    void process(const c10::Warning&) override {}  // That some of torch's kernels are overridden.
  } silence;
  const c10::WarningUtils::WarningHandlerGuard guard(&silence);
  auto& dense = *new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::CUDA, __FILE__, __LINE__);
  auto& sparse =
      *new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::SparseCUDA, __FILE__, __LINE__);
  // These touch no element.
  std::set<std::string> own;
  const auto add = [&](const char* name, auto function) { dense.impl(name, function), own.insert(name); };
  add("empty.memory_format", empty);
  add("empty_strided", empty_strided);
  add("as_strided", at::native::as_strided_tensorimpl);
  add("view", at::native::view);
  add("_reshape_alias", at::native::_reshape_alias);
  add("unfold", at::native::unfold);
  add("view_as_real", at::native::view_as_real);
  add("view_as_complex", at::native::view_as_complex);
  add("is_set_to", at::native::is_set_to);
  add("set_.source_Storage_storage_offset", set_storage);
  add("set_.source_Tensor", at::native::set_tensor_);
  add("set_.source_Storage", static_cast<at::Tensor& (*)(at::Tensor&, c10::Storage)>(at::native::set_));

  for (const c10::OperatorName& full : c10::Dispatcher::singleton().getAllOpNames()) {
    const auto op = c10::Dispatcher::singleton().findOp(full);
    if (!full.name.starts_with("aten::") || !op || !op->hasSchema()) continue;
    const std::string name = c10::toString(full).substr(std::size("aten::") - 1);
    const auto generic = [] { return torch::CppFunction::makeFromBoxedFunction<&run_on_cpu>(); };
    const bool has_own_cuda_kernel = name.starts_with("_foreach") || name == "copy_";
    if (!own.contains(name) && (has_own_cuda_kernel || op->hasKernelForDispatchKey(c10::DispatchKey::CPU)))
      dense.impl(name.c_str(), generic());
    if (op->hasKernelForDispatchKey(c10::DispatchKey::SparseCPU)) sparse.impl(name.c_str(), generic());
  }
}

const torch::jit::tensorexpr::RegisterCodeGen<FusedKernel> fused_kernels("cuda_codegen");

const bool installed = [] {
  c10::impl::registerDeviceGuard(c10::kCUDA, new DeviceGuard);
  c10::SetAllocator(c10::kCUDA, &allocator);
  // torch has made its hooks by now, and has no call to replace them.
  new (const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks())) Hooks;
  torch::jit::fuser::registerFusionBackend(c10::kCUDA, nullptr);
  register_operators();
  return true;
}();

}  // namespace

extern "C" {

void standin_read_counts(Counts* to) { *to = counts; }

void standin_switch(const char* name, bool on) {
  static const std::map<std::string, bool*> by_name{{"capturing", &switches.capturing},
                                                    {"refusing_waits", &switches.refusing_waits},
                                                    {"checking_races", &switches.checking_races},
                                                    {"only_counting", &switches.only_counting},
                                                    {"failing_to_compile", &switches.failing_to_compile},
                                                    {"miscompiling", &switches.miscompiling},
                                                    {"failing_to_launch", &switches.failing_to_launch}};
  *by_name.at(name) = on;
}

// From a small pool, as torch's are.
int standin_new_stream() {
  static int made = 0;
  return 1 + made++ % (kStreams - 1);
}
int standin_current_stream() { return current_stream; }
void standin_set_stream(int stream) { current_stream = stream; }
void standin_wait_stream(int waiter, int other) { wait_for(waiter, other); }
void standin_synchronize() {
  for (int stream = 0; stream < kStreams; ++stream) host_waits_for(stream);
}

int standin_is_capturing() { return switches.capturing; }
int standin_begin_capture() { return switches.capturing = true, graphs.emplace_back(), graphs.size() - 1; }
int standin_replay(int graph) {
  return status_of([&] {
    for (const auto& launch : graphs[graph]) launch();
  });
}
}

}  // namespace standin
