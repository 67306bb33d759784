// Usage: drive native|portable, in a folder with opt.pt and model.pt. Prints each error, and writes
// opt_out.pt and model_out.pt for test_embedding.py to check.
// Or: drive HOW STEPS, which joins the model to the optimizer in one of the ways in train(), and writes the
// same. Or: drive threads|early.
#include <ATen/ops/arange.h>
#include <ATen/ops/ones.h>
#include <scriptoptim/optimizer.h>
#include <torch/csrc/jit/serialization/import.h>

#include <iostream>
#include <thread>

template <typename Action>
void print_error(const Action& action) {
  try {
    action();
    std::cout << "no error\n";
  } catch (const scriptoptim::Error& error) {
    std::cout << error.what() << '\n';
  }
}

void train(const std::string& how, int steps) {
  torch::jit::Module model = torch::jit::load("model.pt");
  scriptoptim::Optimizer optimizer("opt.pt", {.kernel = scriptoptim::Kernel::Portable});
  std::vector<at::Tensor> params;
  for (const at::Tensor& param : model.parameters()) params.push_back(param);
  if (how == "copy") {
    for (size_t i = 0; i < params.size(); ++i) params[i].detach().copy_(optimizer.params()[i].detach());
  }
  if (how == "bind" || how == "copy") optimizer.bind(model);
  if (how == "tensors") optimizer.bind(params);
  if (how == "resume") optimizer.resume(model);
  if (how == "in order") optimizer.resume(params);
  for (int step = 0; step < steps; ++step) {
    optimizer.zero_grad();
    model.forward({at::arange(12.0).view({3, 4}).sin()}).toTensor().exp().sum().backward();
    optimizer.step();
  }
  model.save("model_out.pt");
  optimizer.save("opt_out.pt");
}

// Two threads step while this one saves.
void save_while_stepping() {
  scriptoptim::Optimizer optimizer("opt.pt", {.kernel = scriptoptim::Kernel::Portable});
  std::vector<at::Tensor> grads;
  for (const at::Tensor& param : optimizer.params()) grads.push_back(at::ones(param.sizes()));
  const auto step = [&](std::stop_token stop) {
    while (!stop.stop_requested()) optimizer.step(grads);
  };
  const std::jthread one(step), other(step);
  for (int64_t file = 0; file < 3; ++file) {
    for (const int64_t before = optimizer.steps(); optimizer.steps() < before + 3;) std::this_thread::yield();
    optimizer.save("saved" + std::to_string(file) + ".pt");
  }
}

// Each step has two gradients. The last line is that of a second backward before step().
void step_in_backward() {
  torch::jit::Module model = torch::jit::load("model.pt");
  scriptoptim::Optimizer optimizer("opt.pt", {.kernel = scriptoptim::Kernel::Portable});
  optimizer.bind(model);
  const auto backward = [&] { model.forward({at::ones({2, 4})}).toTensor().square().sum().backward(); };
  for (int step = 0; step < 3; ++step) {
    optimizer.accumulating(backward);
    backward();
    for (const at::Tensor& param : optimizer.params()) std::cout << param.grad().defined();
    if (step < 2) optimizer.step();
  }
  std::cout << '\n';
  print_error(backward);
  optimizer.step();
  model.save("model_out.pt");
}

int main(int argc, char** argv) {
  if (argc == 2 && std::string(argv[1]) == "threads") {
    print_error(save_while_stepping);
    return 0;
  }
  if (argc == 2 && std::string(argv[1]) == "early") return step_in_backward(), 0;
  if (argc == 3) {
    print_error([&] { train(argv[1], std::stoi(argv[2])); });
    return 0;
  }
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
