// Prints the milliseconds that it takes to make AdamW by name: at first, again, and with a first schedule.
#include <ATen/ops/zeros.h>
#include <scriptoptim/optimizer.h>

#include <chrono>
#include <iostream>

int main() {
  const std::vector<at::Tensor> params = {at::zeros({64, 64}), at::zeros({64})};
  for (const scriptoptim::Schedule& schedule :
       {scriptoptim::Schedule(), scriptoptim::Schedule(), {"CosineAnnealingLR", {{"T_max", 100}}}}) {
    const auto start = std::chrono::steady_clock::now();
    const auto made =
        scriptoptim::Optimizer::make("AdamW", params, {}, schedule, scriptoptim::Kernel::Native);
    std::cout << std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start).count()
              << '\n';
  }
}
