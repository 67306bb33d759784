// Times scriptoptim's two kernels beside torch::optim, and prints their median seconds per step as JSON.
// Usage: from_cpp ARTIFACT RULE THREADS
#include <ATen/Parallel.h>
#include <scriptoptim/optimizer.h>
#include <torch/optim.h>

#include <algorithm>
#include <chrono>
#include <functional>
#include <iostream>
#include <map>

namespace {

using Tensors = std::vector<at::Tensor>;

std::shared_ptr<torch::optim::Optimizer> libtorch(const std::string& rule, const Tensors& params) {
  namespace optim = torch::optim;
  if (rule == "SGD") return std::make_shared<optim::SGD>(params, optim::SGDOptions(1e-3).momentum(0.9));
  if (rule == "RMSprop") return std::make_shared<optim::RMSprop>(params);
  return std::make_shared<optim::Adam>(params);
}

double seconds(const std::function<void()>& step, int repeats) {
  const auto start = std::chrono::steady_clock::now();
  for (int i = 0; i < repeats; ++i) step();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count() / repeats;
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 4) return 2;
  at::set_num_threads(std::stoi(argv[3]));
  scriptoptim::Optimizer native(argv[1], {scriptoptim::Kernel::Native});
  scriptoptim::Optimizer portable(argv[1], {scriptoptim::Kernel::Portable});
  const Tensors ours = native.params(), also_ours = portable.params();
  Tensors theirs;
  for (std::size_t i = 0; i < ours.size(); ++i) {
    theirs.push_back(ours[i].detach().clone().requires_grad_());
    ours[i].mutable_grad() = also_ours[i].mutable_grad() = theirs[i].mutable_grad() = at::randn_like(ours[i]);
  }
  const auto peer = libtorch(argv[2], theirs);
  const std::map<std::string, std::function<void()>> steps{{"native", [&] { native.step(); }},
                                                           {"portable", [&] { portable.step(); }},
                                                           {"torch::optim", [&] { peer->step(); }}};

  for (const auto& [name, step] : steps) seconds(step, 3);
  for (std::size_t i = 0; i < ours.size(); ++i) {
    TORCH_CHECK(ours[i].allclose(theirs[i], 1e-4, 1e-5) && also_ours[i].allclose(theirs[i], 1e-4, 1e-5),
                "the contestants reach different weights");
  }
  std::map<std::string, std::vector<double>> times;
  for (int round = 0; round < 9; ++round) {
    for (const auto& [name, step] : steps) {
      times[name].push_back(seconds(step, std::max(1, static_cast<int>(0.02 / seconds(step, 1)))));
    }
  }
  const char* separator = "{";
  for (auto& [name, samples] : times) {
    std::sort(samples.begin(), samples.end());
    std::cout << std::exchange(separator, ", ") << '"' << name << "\": " << samples[samples.size() / 2];
  }
  std::cout << "}\n";
}
