// Trains a model written in C++ with a saved optimizer, on the native kernel.
//
// Usage: embed OPTIMIZER OUT, where OPTIMIZER comes from
//   so.save(so.AdamW(nn.Linear(4, 1).parameters(), lr=0.1), "opt.pt")
#include <scriptoptim/optimizer.h>
#include <torch/nn/modules/linear.h>

#include <iostream>

int main(int argc, char** argv) try {
  if (argc != 3) {
    std::cerr << "usage: embed OPTIMIZER OUT\n";
    return 2;
  }
  torch::manual_seed(0);
  torch::nn::Linear model(4, 1);
  const torch::Tensor inputs = torch::randn({64, 4});
  const torch::Tensor targets = inputs.sum(1, /*keepdim=*/true);

  scriptoptim::Optimizer optimizer(argv[1]);
  optimizer.bind(*model);
  for (int step = 0; step < 100; ++step) {
    if (step == 50) optimizer.set_option(0, "lr", optimizer.get_option(0, "lr") / 2);
    optimizer.zero_grad();
    torch::mse_loss(model(inputs), targets).backward();
    optimizer.step();
  }
  optimizer.save(argv[2]);

  std::cout << "loss " << torch::mse_loss(model(inputs), targets).item<double>() << " after "
            << optimizer.steps() << " steps on the " << optimizer.kernel() << " kernel\n";
} catch (const scriptoptim::Error& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
