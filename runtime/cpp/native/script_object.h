// Presents a C++ object to TorchScript as one with methods, which can stand for a script interface.
//
// torch::class_ and BuiltinOpFunction do the like, but take as long to compile as all the rest of the
// library.
#pragma once

#include <ATen/core/class_type.h>
#include <ATen/core/function.h>
#include <torch/csrc/jit/frontend/function_schema_parser.h>

#include <initializer_list>

namespace scriptoptim::native {

using Arguments = c10::ArrayRef<c10::IValue>;

template <class T>
T& held_by(const c10::IValue& object) {
  return static_cast<T&>(*object.toObjectRef().getSlot(0).toCapsule());
}

// `self` is the first argument, and `arity` counts the others.
struct Method {
  const char* name;
  std::size_t arity;
  c10::IValue (*call)(const c10::IValue& self, Arguments);
};

// It takes and gives values of any type.
class ScriptFunction final : public torch::jit::Function {
 public:
  using Stack = torch::jit::Stack;

  ScriptFunction(const c10::ClassType& owner, const Method& method)
      : method_(method), name_(*owner.name(), method.name), schema_(schema_of(method)) {}

  void run(Stack& stack) override {
    const Arguments all = Arguments(stack).slice(stack.size() - num_inputs());
    c10::IValue result = method_.call(all[0], all.slice(1));
    stack.erase(stack.end() - method_.arity, stack.end());
    stack.back() = std::move(result);
  }

  // The interpreter's way in. False says that there is no frame for it to enter.
  bool call(Stack& stack, std::optional<std::size_t>,
            c10::function_ref<void(const torch::jit::Code&)>) override {
    return run(stack), false;
  }
  using Function::call;

  const c10::QualifiedName& qualname() const override { return name_; }
  std::size_t num_inputs() const override { return method_.arity + 1; }
  const c10::FunctionSchema& getSchema() const override { return schema_; }
  Function& setSchema(c10::FunctionSchema) override { return *this; }
  void ensure_defined() override {}

 private:
  static c10::FunctionSchema schema_of(const Method& method) {
    std::string arguments = "Any self";
    for (std::size_t k = 0; k < method.arity; ++k) arguments += ", Any a" + std::to_string(k);
    return torch::jit::parseSchema(method.name + ("(" + arguments + ") -> Any"));
  }

  const Method method_;
  const c10::QualifiedName name_;
  const c10::FunctionSchema schema_;
};

// A type does not own its methods, and this one lives as long as the process.
class ScriptType {
 public:
  ScriptType(const char* name, std::initializer_list<Method> methods)
      : type_(c10::ClassType::create(c10::QualifiedName(name), {})) {
    type_->addAttribute("capsule", c10::CapsuleType::get());
    for (const Method& method : methods) type_->addMethod(new ScriptFunction(*type_, method));
  }

  c10::IValue holding(c10::intrusive_ptr<torch::CustomClassHolder> held) const {
    const auto object = c10::ivalue::Object::create(c10::StrongTypePtr(nullptr, type_), 1);
    object->setSlot(0, c10::IValue::make_capsule(std::move(held)));
    return object;
  }

 private:
  c10::ClassTypePtr type_;
};

}  // namespace scriptoptim::native
