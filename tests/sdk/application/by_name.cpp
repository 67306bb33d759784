// Usage: by_name rules RULE..., by_name recipes, or by_name errors. Writes artifacts for test_sdk.py to
// check.
#include <ATen/ops/arange.h>
#include <ATen/ops/zeros.h>
#include <scriptoptim/optimizer.h>

#include <iostream>

using scriptoptim::Optimizer;

at::Tensor start(at::IntArrayRef shape) {
  return at::arange(c10::multiply_integers(shape), at::kFloat)
      .add(1)
      .sin()
      .view(shape)
      .clone()
      .requires_grad_();
}

void train(Optimizer optimizer, const std::string& path, bool sparse = false) {
  for (int step = 0; step < 5; ++step) {
    optimizer.step_closure([&] {
      optimizer.zero_grad();
      at::Tensor loss = at::zeros({});
      for (const at::Tensor& param : optimizer.params()) loss = loss.add(param.sub(2).cosh().sum());
      loss.backward();
      for (const at::Tensor& param : sparse ? optimizer.params() : std::vector<at::Tensor>())
        param.mutable_grad() = param.grad().to_sparse(1);
      return loss;
    });
  }
  optimizer.save(path);
  std::cout << optimizer.describe() << '\n';
}

void recipes() {
  const at::Tensor body = start({2, 3, 4}), head = start({5}), scale = start({});
  train(Optimizer::make("AdamW",
                        {{.params = {body}, .names = {"body"}},
                         {.params = {head, scale}, .options = {{"lr", 0.01}, {"weight_decay", 0}}}},
                        {{"lr", 0.1}, {"beta2", 0.95}, {"amsgrad", true}, {"max_grad_norm", 1}},
                        {"SequentialLR",
                         {{"milestones", {2}}},
                         {{"LinearLR", {{"start_factor", 0.1}, {"total_iters", 2}}},
                          {"CosineAnnealingLR", {{"T_max", 10}}}}}),
        "groups.pt");
  train(Optimizer::make("AdamW", {{.params = {start({64, 128})}, .options = {{"cautious", true}}}},
                        {{"state_dtype", 16}},
                        {"OneCycleLR", {{"max_lr", 0.5}, {"total_steps", 9}, {"anneal_strategy", "linear"}}}),
        "variant.pt");
  torch::jit::Module model("Model");
  model.register_parameter("weight", start({3}), false);
  model.register_buffer("seen", at::arange(2));
  train(Optimizer::make("AdamW", model, {}, {}, scriptoptim::Kernel::Portable), "model.pt");
}

void print_error(const std::string& rule, const std::vector<scriptoptim::Group>& groups,
                 const scriptoptim::Options& options = {}, const scriptoptim::Schedule& schedule = {}) try {
  Optimizer::make(rule, groups, options, schedule);
  std::cout << "no error\n";
} catch (const scriptoptim::Error& error) {
  std::cout << error.what() << '\n';
}

void errors() {
  const at::Tensor a = start({2}), b = start({3});
  const scriptoptim::Group one{{a}}, other{{b}};
  print_error("../schedules", {one});
  print_error("AdamW", {one}, {{"beta1", 1}});
  print_error("AdamW", {one}, {}, {"StepLR", {{"step_size", 0}}});
  print_error("AdamW", {});
  print_error("AdamW", {one, one});
  print_error("AdamW", {{.params = {a.mul(2)}}});
  print_error("AdamW", {{.params = {a, at::Tensor()}}});
  print_error("AdamW", {{.params = {a.detach().to_sparse()}}});
  print_error("AdamW", {{.params = {a, b}, .names = {"a"}}});
  print_error("LBFGS", {one, other});
}

int main(int argc, char** argv) try {
  const std::vector<std::string> words(argv + 1, argv + argc);
  if (words.at(0) == "recipes") recipes();
  if (words[0] == "errors") errors();
  for (size_t i = 1; i < words.size(); ++i) {
    const std::string& rule = words[i];
    train(Optimizer::make(rule, {start({3, 4}), start({5, 2})}, {{"lr", 0.1}}), rule + ".pt",
          rule == "SparseAdam");
  }
} catch (const scriptoptim::Error& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
