#pragma once

#include <torch/csrc/jit/api/module.h>

#include <vector>

namespace scriptoptim {

// A copy of all that a forward pass may change in a job's model and loss: their modes, buffers and other
// attributes, but not their parameters.
class ModelState {
 public:
  explicit ModelState(const torch::jit::Module& job);

  // Copies them anew. It is cheap enough to call before every step.
  void refresh();
  // Gives the modules the copies, or the very objects that were copied.
  void put_copies();
  void put_originals();

 private:
  struct Attribute {
    c10::intrusive_ptr<c10::ivalue::Object> object;
    size_t slot;
    c10::IValue original = {};
    c10::IValue copy = {};
    int64_t version = -1;
  };

  std::vector<Attribute> attributes_;
};

}  // namespace scriptoptim
