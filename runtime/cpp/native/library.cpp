// The native library's entry points, for C++ and as operators for Python. One translation unit, since torch's
// headers are most of the time that a first step waits for.
#include <torch/library.h>

#include "native/cuda/trial.h"
#include "native/interfaces.h"
#include "native/loader.h"
#include "native/native.h"
#include "native/recycling.h"

namespace scriptoptim::native {
namespace {

c10::ivalue::Object& member(const c10::IValue& owner, const char* name) {
  return *owner.toObjectRef().getAttr(name).toObject();
}

// Nobody may hold the lock meanwhile.
void attach_mutex(const c10::IValue& owner) {
  member(owner, "lock").setAttr("mutex", interfaces::mutex().holding(c10::make_intrusive<Mutex>()));
}

void boxed_attach(const c10::OperatorHandle&, torch::jit::Stack* stack) {
  const Arguments arguments = torch::jit::last(*stack, 3);
  attach(arguments[0], arguments[1].toStringRef(), static_cast<Gpu>(arguments[2].toInt()));
  torch::jit::drop(*stack, 3);
}

void boxed_attach_mutex(const c10::OperatorHandle&, torch::jit::Stack* stack) {
  attach_mutex(torch::jit::pop(*stack));
}

void boxed_recycle(const c10::OperatorHandle&, torch::jit::Stack* stack) {
  const bool keeps = torch::jit::pop(*stack).toBool();
  Recycler::instance().set(torch::jit::pop(*stack).toBool(), keeps);
}

// Returns what is wrong, or nothing.
void boxed_try_kernel(const c10::OperatorHandle&, torch::jit::Stack* stack) {
  std::string fault;
  try {
    load_kernel(stack->back().toStringRef());
  } catch (const std::runtime_error& error) {
    fault = error.what();
  }
  stack->back() = fault;
}

}  // namespace

void attach(const c10::IValue& module, const std::string& path, Gpu gpu) {
  const Kernel& kernel = load_kernel(path);
  const std::string folder = path.substr(0, path.rfind('/') + 1);
  // Before format 3, a part was a whole engine.
  const c10::ivalue::Object& object = module.toObjectRef();
  const std::int64_t format = object.type()->hasAttribute("part") ? 3 : object.getAttr("format").toInt();
  // Format 1's script gives a rule with reductions one tensor at a time, whatever the rule reads.
  if (format == 1 && kernel.reach != Reach::kElement)
    throw std::runtime_error("in format 1 only elementwise rules have one");
  const c10::IValue native =
      format == 1 ? interfaces::format1().holding(c10::make_intrusive<LockingStepper>(kernel, folder, gpu))
                  : interfaces::format2().holding(c10::make_intrusive<Stepper>(kernel, folder, gpu));
  member(format == 3 ? object.getAttr("part") : module, "kernels").setAttr("native", native);
}

TORCH_LIBRARY(scriptoptim, library) {
  using torch::CppFunction;
  library.def("attach(Any part, str path, int gpu) -> ()",
              CppFunction::makeFromBoxedFunction<&boxed_attach>());
  library.def("attach_mutex(Any owner) -> ()", CppFunction::makeFromBoxedFunction<&boxed_attach_mutex>());
  library.def("recycle(bool on, bool keeps) -> ()", CppFunction::makeFromBoxedFunction<&boxed_recycle>());
  library.def("try_kernel(str path) -> str", CppFunction::makeFromBoxedFunction<&boxed_try_kernel>());
}

}  // namespace scriptoptim::native
