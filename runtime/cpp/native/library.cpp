// The native library's entry points, for C++ and for Python. The first optimizer waits for this file, and
// most of that time goes to torch's headers. So it is one translation unit, and includes as few as it can.
#include "native/interfaces.h"
#include "native/loader.h"
#include "native/native.h"
#include "native/recycling.h"

namespace torch {
TORCH_API void registerCustomClass(c10::ClassTypePtr);  // Its header brings in the whole dispatcher.
}

namespace scriptoptim::native {
namespace {

c10::ivalue::Object& member(const c10::IValue& owner, const char* name) {
  return *owner.toObjectRef().getAttr(name).toObject();
}

// Returns what is wrong, or nothing.
std::string try_kernel(const std::string& path) {
  try {
    return load_kernel(path), "";
  } catch (const std::runtime_error& error) {
    return error.what();
  }
}

// Python finds these as the static methods of `torch.classes.scriptoptim.Library`.
[[gnu::constructor]] void offer_to_python() {
  using c10::IValue;
  static constexpr Method kFunctions[] = {
      {"attach", 3,
       [](const IValue& part, Arguments a) {
         return attach(part, a[0].toStringRef(), a[1].toStringRef(), static_cast<Gpu>(a[2].toInt())),
                IValue();
       }},
      {"attach_mutex", 0, [](const IValue& owner, Arguments) { return attach_mutex(owner), IValue(); }},
      {"recycle", 1,
       [](const IValue& on, Arguments a) { return recycle(on.toBool(), a[0].toBool()), IValue(); }},
      {"try_kernel", 0, [](const IValue& path, Arguments) { return IValue(try_kernel(path.toStringRef())); }},
  };
  const auto type =
      c10::ClassType::create(c10::QualifiedName("__torch__.torch.classes.scriptoptim.Library"), {});
  for (const Method& function : kFunctions) type->addStaticMethod(new ScriptFunction(*type, function));
  torch::registerCustomClass(type);
}

}  // namespace

void attach(const c10::IValue& module, const std::string& path, const std::string& folder, Gpu gpu) {
  const Kernel& kernel = load_kernel(path);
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

void attach_mutex(const c10::IValue& owner) {
  member(owner, "lock").setAttr("mutex", interfaces::mutex().holding(c10::make_intrusive<Mutex>()));
}

void recycle(bool on, bool keeps) { Recycler::instance().set(on, keeps); }

}  // namespace scriptoptim::native
