// Presents a C++ object to TorchScript as one with methods, which can stand for a script interface.
#pragma once

#include <ATen/core/builtin_function.h>
#include <ATen/core/class_type.h>
#include <ATen/core/stack.h>

#include <initializer_list>

namespace scriptoptim::native {

using Arguments = c10::ArrayRef<c10::IValue>;

template <class T>
T& held_by(const c10::IValue& object) {
  return static_cast<T&>(*object.toObjectRef().getSlot(0).toCapsule());
}

class ScriptType {
 public:
  struct Method {
    const char* name;
    std::size_t arity;
    c10::IValue (*call)(const c10::IValue& self, Arguments);
  };

  ScriptType(const char* name, std::initializer_list<Method> methods)
      : type_(c10::ClassType::create(c10::QualifiedName(name), {})) {
    type_->addAttribute("capsule", c10::CapsuleType::get());
    for (const Method& method : methods) {
      const auto call = [method](torch::jit::Stack& stack) {
        const Arguments all = torch::jit::last(stack, method.arity + 1);
        c10::IValue result = method.call(all[0], all.slice(1));
        torch::jit::drop(stack, method.arity + 1);
        stack.push_back(std::move(result));
      };
      // The interpreter calls an interface's method by name and never reads its schema. A type does not own
      // its methods, and this one lives as long as the process.
      const c10::FunctionSchema schema(method.name, "", {}, {c10::Argument()});
      const c10::QualifiedName full_name(*type_->name(), method.name);
      type_->addMethod(new torch::jit::BuiltinOpFunction(full_name, schema, call));
    }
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
