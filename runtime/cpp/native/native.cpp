// Presents a Stepper to TorchScript as an object with methods. One translation unit, since torch's
// headers are most of the time that a first step waits for.
#include "native/native.h"

#include <ATen/core/builtin_function.h>
#include <ATen/core/class_type.h>
#include <ATen/core/stack.h>
#include <dlfcn.h>
#include <torch/library.h>

#include "native/stepper.h"

namespace scriptoptim::native {
namespace {

using Arguments = c10::ArrayRef<c10::IValue>;
using Method = c10::IValue (*)(Stepper&, Arguments);

void add_method(const c10::ClassTypePtr& type, const char* name, std::size_t arity, Method method) {
  const auto call = [arity, method](torch::jit::Stack& stack) {
    const Arguments all = torch::jit::last(stack, arity + 1);
    const auto stepper = all[0].toObjectRef().getSlot(0).toCapsule();
    c10::IValue result = method(static_cast<Stepper&>(*stepper), all.slice(1));
    torch::jit::drop(stack, arity + 1);
    stack.push_back(std::move(result));
  };
  // The interpreter calls an interface's method by name and never reads its schema. A type does not own
  // its methods, and this one lives as long as the process.
  const c10::FunctionSchema schema(name, "", {}, {c10::Argument()});
  type->addMethod(new torch::jit::BuiltinOpFunction(c10::QualifiedName(*type->name(), name), schema, call));
}

c10::ClassTypePtr make_type() {
  const auto type = c10::ClassType::create(c10::QualifiedName("__torch__.scriptoptim.NativeKernel"), {});
  type->addAttribute("capsule", c10::CapsuleType::get());
  add_method(type, "lock", 0, [](Stepper& self, Arguments) { return self.lock(), c10::IValue(); });
  add_method(type, "unlock", 0, [](Stepper& self, Arguments) { return self.unlock(), c10::IValue(); });
  add_method(type, "gather", 1,
             [](Stepper& self, Arguments a) { return c10::IValue(self.gather(a[0].toObjectRef())); });
  add_method(type, "screen", 2, [](Stepper& self, Arguments a) {
    return c10::IValue(self.screen(a[0].toObjectRef(), a[1].toListRef()));
  });
  add_method(type, "sum_of_squares", 1,
             [](Stepper& self, Arguments a) { return c10::IValue(self.sum_of_squares(a[0].toListRef())); });
  add_method(type, "apply", 4, [](Stepper& self, Arguments a) {
    return c10::IValue(self.apply(a[0].toObjectRef(), a[1].toListRef(), a[2].toDouble(), a[3].toBool()));
  });
  return type;
}

// Never unloaded: an engine may use it until the process ends.
const Kernel& load_kernel(const std::string& path) {
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  void* entry = library ? dlsym(library, "scriptoptim_kernel") : nullptr;
  TORCH_CHECK(entry, "cannot load the native kernel: ", dlerror());
  return *reinterpret_cast<decltype(&scriptoptim_kernel)>(entry)();
}

void boxed_attach(const c10::OperatorHandle&, torch::jit::Stack* stack) {
  const Arguments arguments = torch::jit::last(*stack, 2);
  attach(arguments[0], arguments[1].toStringRef());
  torch::jit::drop(*stack, 2);
}

}  // namespace

void attach(const c10::IValue& engine, const std::string& path) {
  static const c10::ClassTypePtr type = make_type();
  const auto native = c10::ivalue::Object::create(c10::StrongTypePtr(nullptr, type), 1);
  native->setSlot(0, c10::IValue::make_capsule(c10::make_intrusive<Stepper>(load_kernel(path))));
  engine.toObjectRef().getAttr("kernels").toObject()->setAttr("native", native);
}

TORCH_LIBRARY(scriptoptim, library) {
  library.def("attach(Any engine, str path) -> ()",
              torch::CppFunction::makeFromBoxedFunction<&boxed_attach>());
}

}  // namespace scriptoptim::native
