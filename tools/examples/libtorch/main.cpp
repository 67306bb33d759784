// Trains a saved job with nothing but libtorch, on the portable kernel.
//
// Usage: libtorch_only JOB OUT, where JOB comes from
//   model = nn.Linear(4, 1)
//   so.save(so.AdamW(model.parameters(), lr=0.1), "job.pt", model=model, loss=nn.MSELoss())
#include <ATen/Context.h>
#include <ATen/ops/randn.h>
#include <torch/csrc/jit/serialization/import.h>

#include <iostream>

int main(int argc, char** argv) try {
  if (argc != 3) {
    std::cerr << "usage: libtorch_only JOB OUT\n";
    return 2;
  }
  torch::jit::Module job = torch::jit::load(argv[1]);

  at::manual_seed(0);
  const at::Tensor inputs = at::randn({64, 4});
  const std::vector<at::Tensor> batch = {inputs, inputs.sum(1, /*keepdim=*/true)};
  for (int step = 0; step < 100; ++step) {
    if (step == 50)
      job.run_method("set_option", 0, "lr", job.run_method("get_option", 0, "lr").toDouble() / 2);
    job.run_method("train_step", batch);
  }
  job.save(argv[2]);

  std::cout << "loss " << job.run_method("loss", batch).toTensor().item<double>() << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
