// Goes through the C header. Prints "label: result" lines, and writes artifacts, for test_sdk.py to check.
#include <math.h>
#include <scriptoptim/c_api.h>
#include <stdio.h>
#include <stdlib.h>

#define COUNT(array) (sizeof(array) / sizeof *(array))

static void ok(scriptoptim_status status) {
  if (status == SCRIPTOPTIM_OK) return;
  fprintf(stderr, "%s\n", scriptoptim_last_error());
  exit(1);
}

static void fails(const char* label, scriptoptim_status status) {
  printf("%s: %s\n", label, status == SCRIPTOPTIM_ERROR ? scriptoptim_last_error() : "no error");
}

static DLTensor floats(float* data, int ndim, int64_t* shape) {
  const DLTensor tensor = {data, {kDLCPU, 0}, ndim, {kDLFloat, 32, 1}, shape, NULL, 0};
  return tensor;
}

static scriptoptim_optimizer* make(const char* rule, const DLTensor* const* params, size_t count) {
  const scriptoptim_group group = {params, count, NULL, 0, NULL};
  const scriptoptim_option rate = {"lr", 0.5};
  scriptoptim_optimizer* optimizer;
  ok(scriptoptim_make(rule, &group, 1, &rate, 1, NULL, SCRIPTOPTIM_KERNEL_AUTO, &optimizer));
  return optimizer;
}

static int64_t two[] = {2}, three_by_two[] = {3, 2};

// Two groups in one buffer: a transposed matrix, and a vector at an offset.
static void scheduled_and_resumed(void) {
  float memory[] = {1, 2, 3, 4, 5, 6, 7, 8}, later[8] = {0}, slopes[] = {1, -2, 3, -4, 5, -6};
  int64_t transposed[] = {1, 3};
  DLTensor matrix = floats(memory, 2, three_by_two), vector = floats(memory, 1, two);
  matrix.strides = transposed;
  vector.byte_offset = 6 * sizeof(float);
  const DLTensor matrix_grad = floats(slopes, 2, three_by_two), vector_grad = floats(slopes, 1, two);
  const DLTensor *params[] = {&matrix, &vector}, *grads[] = {&matrix_grad, &vector_grad};
  const char* names[] = {"a \"matrix\"\n"};
  const scriptoptim_option own = {"weight_decay", 0.5};
  const scriptoptim_option options[] = {{"skip_nonfinite", 1}, {"max_grad_norm", 2}};
  const scriptoptim_group groups[] = {{params, 1, NULL, 0, names}, {params + 1, 1, &own, 1, NULL}};
  const double peaks[] = {0.1, 0.2};
  const scriptoptim_argument arguments[] = {{.name = "max_lr", .values = peaks, .value_count = 2},
                                            {.name = "total_steps", .value = 10},
                                            {.name = "anneal_strategy", .word = "linear"}};
  const scriptoptim_schedule cycle = {"OneCycleLR", arguments, COUNT(arguments), NULL, 0};
  const scriptoptim_schedule chain = {"ChainedScheduler", NULL, 0, &cycle, 1};
  scriptoptim_optimizer* optimizer;
  ok(scriptoptim_make("AdamW", groups, 2, options, 2, &chain, SCRIPTOPTIM_KERNEL_NATIVE, &optimizer));
  for (int step = 0; step < 3; ++step) ok(scriptoptim_step(optimizer, grads, 2, NULL));
  ok(scriptoptim_save(optimizer, "half.pt"));
  scriptoptim_destroy(optimizer);

  matrix.data = vector.data = later;
  ok(scriptoptim_load("half.pt", SCRIPTOPTIM_KERNEL_NATIVE, &optimizer));
  fails("unbound", scriptoptim_step(optimizer, grads, 2, NULL));
  ok(scriptoptim_resume(optimizer, params, 2));
  int applied, skipped;
  double norm, decay;
  ok(scriptoptim_get_option(optimizer, 1, "weight_decay", &decay));
  ok(scriptoptim_set_option(optimizer, 0, "weight_decay", decay));
  grads[1] = NULL;
  ok(scriptoptim_step(optimizer, grads, 2, &applied));
  ok(scriptoptim_grad_norm(optimizer, &norm));
  slopes[0] = NAN;
  ok(scriptoptim_step(optimizer, grads, 2, &skipped));
  ok(scriptoptim_use_average(optimizer, 1));
  ok(scriptoptim_report(optimizer, 1));
  printf("applied: %d %d\nnorm: %.9g\nresumed:", applied, skipped, norm);
  for (size_t i = 0; i < COUNT(later); ++i) printf(" %.9g", later[i]);
  printf("\n");
  scriptoptim_destroy(optimizer);
}

static void sparse(void) {
  float table[6] = {0}, slopes[] = {1, 2, 3, 4, 5, 6};
  int64_t numbers[] = {2, 0, 2};
  const DLTensor param = floats(table, 2, three_by_two), grad = floats(slopes, 2, three_by_two);
  DLTensor list = {numbers, {kDLCPU, 0}, 1, {kDLInt, 64, 1}, three_by_two, NULL, 0};
  const DLTensor *params[] = {&param}, *grads[] = {&grad}, *rows[] = {&list};
  scriptoptim_optimizer* optimizer = make("Adagrad", params, 1);
  ok(scriptoptim_step_sparse(optimizer, grads, rows, 1, NULL));
  numbers[1] = 3;
  fails("row", scriptoptim_step_sparse(optimizer, grads, rows, 1, NULL));
  list.shape = two;
  fails("rows", scriptoptim_step_sparse(optimizer, grads, rows, 1, NULL));
  ok(scriptoptim_save(optimizer, "sparse.pt"));
  scriptoptim_destroy(optimizer);
}

// The portable kernel would pack two such tensors, and lose one's update.
static void overlapping(void) {
  float memory[3] = {0}, slopes[] = {1, 1};
  const DLTensor first = floats(memory, 1, two), second = floats(memory + 1, 1, two),
                 grad = floats(slopes, 1, two);
  const DLTensor *params[] = {&first, &second}, *grads[] = {&grad, &grad};
  scriptoptim_optimizer* optimizer = make("Adagrad", params, 2);
  ok(scriptoptim_step(optimizer, grads, 2, NULL));
  printf("overlapping: %g %g %g\n", memory[0], memory[1], memory[2]);
  scriptoptim_destroy(optimizer);
}

// `context` holds a point and then its gradient.
static int bowl(void* context, double* loss) {
  float* at = context;
  *loss = (at[0] - 1) * (at[0] - 1) + 10 * (at[1] + 2) * (at[1] + 2);
  at[2] = 2 * (at[0] - 1);
  at[3] = 20 * (at[1] + 2);
  return isnan(*loss) ? 7 : 0;
}

static void with_a_closure(void) {
  float at[4] = {0};
  const DLTensor param = floats(at, 1, two), grad = floats(at + 2, 1, two);
  const DLTensor *params[] = {&param}, *grads[] = {&grad};
  scriptoptim_optimizer* optimizer = make("LBFGS", params, 1);
  double loss;
  ok(scriptoptim_step_closure(optimizer, grads, 1, bowl, at, &loss));
  printf("bowl: %g %.3f %.3f\n", loss, at[0], at[1]);
  fails("no closure", scriptoptim_step(optimizer, grads, 1, NULL));
  at[0] = NAN;
  fails("closure", scriptoptim_step_closure(optimizer, grads, 1, bowl, at, NULL));
  scriptoptim_destroy(optimizer);
}

static void mistakes(void) {
  float memory[] = {1, 2, 3};
  int64_t backwards[] = {-1};
  const DLTensor param = floats(memory, 1, two);
  DLTensor bad = floats(NULL, 1, two);
  const DLTensor *params[] = {&param}, *grads[] = {&bad}, *none[] = {NULL};
  scriptoptim_optimizer *optimizer = make("AdamW", params, 1), *other = optimizer;
  fails("data", scriptoptim_step(optimizer, grads, 1, NULL));
  bad = param, bad.strides = backwards;
  fails("stride", scriptoptim_step(optimizer, grads, 1, NULL));
  bad = param, bad.byte_offset = 1;
  fails("alignment", scriptoptim_step(optimizer, grads, 1, NULL));
  bad = param, bad.dtype.lanes = 4;
  fails("lanes", scriptoptim_step(optimizer, grads, 1, NULL));
  bad = param, bad.shape = three_by_two;
  fails("shape", scriptoptim_step(optimizer, grads, 1, NULL));
  fails("array", scriptoptim_step(optimizer, NULL, 1, NULL));
  fails("parameter", scriptoptim_bind(optimizer, none, 1));
  fails("handle", scriptoptim_step(NULL, params, 1, NULL));
  fails("file", scriptoptim_load("missing.pt", SCRIPTOPTIM_KERNEL_AUTO, &other));
  const scriptoptim_group group = {params, 1, NULL, 0, NULL};
  const scriptoptim_schedule loop = {"ChainedScheduler", NULL, 0, &loop, 1};
  fails("loop", scriptoptim_make("AdamW", &group, 1, NULL, 0, &loop, SCRIPTOPTIM_KERNEL_AUTO, &other));
  printf("untouched: %g %g %d\n", memory[0], memory[1], other == NULL);
  scriptoptim_destroy(other);
  scriptoptim_destroy(optimizer);
}

int main(void) {
  scheduled_and_resumed();
  sparse();
  overlapping();
  with_a_closure();
  mistakes();
  return 0;
}
