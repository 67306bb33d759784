// Usage: drive native|portable, in a folder with opt.pt and model.pt. Prints each error, and writes
// opt_out.pt and model_out.pt for test_embedding.py to check.
#include <ATen/ops/ones.h>
#include <scriptoptim/optimizer.h>
#include <torch/csrc/jit/serialization/import.h>

#include <iostream>

template <typename Action>
void print_error(const Action& action) {
  try {
    action();
    std::cout << "no error\n";
  } catch (const scriptoptim::Error& error) {
    std::cout << error.what() << '\n';
  }
}

int main(int, char** argv) {
  using scriptoptim::Kernel;
  torch::jit::Module model = torch::jit::load("model.pt");
  scriptoptim::Optimizer optimizer(
      "opt.pt", {.kernel = std::string(argv[1]) == "native" ? Kernel::Native : Kernel::Portable});
  optimizer.bind(model);
  for (int step = 0; step < 4; ++step) {
    optimizer.zero_grad();
    model.forward({at::ones({2, 4})}).toTensor().square().sum().backward();
    optimizer.step();
  }
  optimizer.set_option(0, "lr", 0.5);
  optimizer.step({at::Tensor(), at::ones({1})});
  std::cout << optimizer.describe() << '\n';

  print_error([&] { optimizer.step({at::ones({1, 4}), at::ones({2})}); });
  print_error([&] { optimizer.bind({at::ones({1, 4})}); });
  print_error([&] { optimizer.get_option(0, "speed"); });
  print_error([&] { optimizer.call("train_step"); });
  print_error([&] { optimizer.save("nowhere/opt.pt"); });
  print_error([] { scriptoptim::Optimizer("model.pt"); });

  optimizer.save("opt_out.pt");
  model.save("model_out.pt");
}
