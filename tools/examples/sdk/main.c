// Fits a line with AdamW, in plain C, with no file from Python.
//
//   scriptoptim build --sdk sdk
//   cc main.c $(PKG_CONFIG_PATH=$PWD/sdk/lib/pkgconfig pkg-config --cflags --libs scriptoptim-c) -o fit
#include <scriptoptim/c_api.h>
#include <stdio.h>
#include <stdlib.h>

static void check(scriptoptim_status status) {
  if (status == SCRIPTOPTIM_OK) return;
  fprintf(stderr, "%s\n", scriptoptim_last_error());
  exit(1);
}

int main(void) {
  float line[2] = {0, 0}, slopes[2];
  int64_t shape[] = {2};
  const DLTensor param = {line, {kDLCPU, 0}, 1, {kDLFloat, 32, 1}, shape, NULL, 0};
  const DLTensor grad = {slopes, {kDLCPU, 0}, 1, {kDLFloat, 32, 1}, shape, NULL, 0};
  const DLTensor *params[] = {&param}, *grads[] = {&grad};

  const scriptoptim_group group = {.params = params, .param_count = 1};
  const scriptoptim_option options[] = {{"lr", 0.1}};
  scriptoptim_optimizer* optimizer;
  check(scriptoptim_make("AdamW", &group, 1, options, 1, NULL, SCRIPTOPTIM_KERNEL_AUTO, &optimizer));

  for (int step = 0; step < 200; ++step) {
    slopes[0] = slopes[1] = 0;
    for (int x = -2; x <= 2; ++x) {
      const float error = line[0] * x + line[1] - (3 * x + 1);
      slopes[0] += 2 * error * x;
      slopes[1] += 2 * error;
    }
    check(scriptoptim_step(optimizer, grads, 1, NULL));
  }

  const char* description;
  check(scriptoptim_describe(optimizer, &description));
  printf("y = %.7f x + %.7f\n%s\n", line[0], line[1], description);
  scriptoptim_destroy(optimizer);
  return 0;
}
