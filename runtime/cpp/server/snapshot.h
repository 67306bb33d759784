#pragma once

#include <torch/csrc/jit/api/module.h>

#include <map>
#include <vector>

namespace scriptoptim::server {

// Copies a module, so that the copy can be saved while the module is stepped. The memory is kept from one
// copy to the next, as its first use takes several times as long as a copy does.
class Snapshots {
 public:
  struct Wanted {
    c10::Device device;
    size_t bytes;
  };

  // The buffers that take() would have to allocate. Nothing may change `module` meanwhile.
  std::vector<Wanted> missing(const torch::jit::Module& module) const;
  // Allocates and touches them.
  void reserve(const std::vector<Wanted>& buffers);
  // Overwrites the tensors of the copy before. Nothing may change `module` meanwhile.
  torch::jit::Module take(const torch::jit::Module& module);

 private:
  std::multimap<size_t, c10::Storage> buffers_;
};

}  // namespace scriptoptim::server
