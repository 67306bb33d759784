// scriptoptim::Optimizer for C, and for any language that can call C. optimizer.h has the meanings.
//
// Tensors are DLPack's, and borrowed. A DLTensor, like every other argument, is read during the call alone,
// but a parameter's memory is stepped in place and must outlive the optimizer. An array may be NULL if its
// count is 0. No exception leaves these functions.
#pragma once

#include <ATen/dlpack.h>
#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct scriptoptim_optimizer scriptoptim_optimizer;

typedef enum {
  SCRIPTOPTIM_OK = 0,
  SCRIPTOPTIM_ERROR = 1,  // scriptoptim_last_error() names the cause.
} scriptoptim_status;

typedef enum {
  SCRIPTOPTIM_KERNEL_AUTO = 0,
  SCRIPTOPTIM_KERNEL_NATIVE = 1,
  SCRIPTOPTIM_KERNEL_PORTABLE = 2,
} scriptoptim_kernel_choice;

typedef struct {
  const char* name;
  double value;
} scriptoptim_option;

typedef struct {
  const DLTensor* const* params;
  size_t param_count;
  const scriptoptim_option* options;
  size_t option_count;
  const char* const* names;  // NULL, or one for each parameter.
} scriptoptim_group;

// It is `word` if that is not NULL, or else the list `values` if that is not NULL, or else `value`.
typedef struct {
  const char* name;
  double value;
  const double* values;
  size_t value_count;
  const char* word;
} scriptoptim_argument;

typedef struct scriptoptim_schedule {
  const char* name;
  const scriptoptim_argument* arguments;
  size_t argument_count;
  const struct scriptoptim_schedule* schedulers;
  size_t scheduler_count;
} scriptoptim_schedule;

// Writes the loss at the parameters' present values, and the gradients there into those that were given to
// scriptoptim_step_closure. Returns 0, or else the step fails.
typedef int (*scriptoptim_closure)(void* context, double* loss);

// The cause of this thread's last failure, in one line, until its next one. Empty if there was none.
const char* scriptoptim_last_error(void);

// `schedule` may be NULL. After a failure of these two, `*out` is NULL.
scriptoptim_status scriptoptim_make(const char* rule, const scriptoptim_group* groups, size_t group_count,
                                    const scriptoptim_option* options, size_t option_count,
                                    const scriptoptim_schedule* schedule, scriptoptim_kernel_choice kernel,
                                    scriptoptim_optimizer** out);
scriptoptim_status scriptoptim_load(const char* path, scriptoptim_kernel_choice kernel,
                                    scriptoptim_optimizer** out);
// Takes NULL too.
void scriptoptim_destroy(scriptoptim_optimizer* optimizer);

// Steps these tensors from now on. scriptoptim_resume first copies the saved parameters into them. A loaded
// optimizer refuses to step until one of these, or scriptoptim_params, has been called.
scriptoptim_status scriptoptim_bind(scriptoptim_optimizer* optimizer, const DLTensor* const* params,
                                    size_t count);
scriptoptim_status scriptoptim_resume(scriptoptim_optimizer* optimizer, const DLTensor* const* params,
                                      size_t count);

// One gradient for each parameter, or NULL to leave it out. `*applied`, unless NULL, is set to 0 if
// skip_nonfinite skipped the step, and else to 1.
scriptoptim_status scriptoptim_step(scriptoptim_optimizer* optimizer, const DLTensor* const* grads,
                                    size_t count, int* applied);
// Where `rows[i]` is not NULL it is a vector of int64, and `grads[i]` holds just those rows of a gradient.
scriptoptim_status scriptoptim_step_sparse(scriptoptim_optimizer* optimizer, const DLTensor* const* grads,
                                           const DLTensor* const* rows, size_t count, int* applied);
// For any rule, and the only way for LBFGS. `*loss`, unless NULL, is set to the first loss.
scriptoptim_status scriptoptim_step_closure(scriptoptim_optimizer* optimizer, const DLTensor* const* grads,
                                            size_t count, scriptoptim_closure closure, void* context,
                                            double* loss);

scriptoptim_status scriptoptim_get_option(scriptoptim_optimizer* optimizer, int64_t group, const char* name,
                                          double* value);
scriptoptim_status scriptoptim_set_option(scriptoptim_optimizer* optimizer, int64_t group, const char* name,
                                          double value);
scriptoptim_status scriptoptim_report(scriptoptim_optimizer* optimizer, double metric);
scriptoptim_status scriptoptim_use_average(scriptoptim_optimizer* optimizer, int on);
// -1 if the last step took no norm.
scriptoptim_status scriptoptim_grad_norm(scriptoptim_optimizer* optimizer, double* norm);
// The text lasts until this thread's next call of this function.
scriptoptim_status scriptoptim_describe(scriptoptim_optimizer* optimizer, const char** json);
scriptoptim_status scriptoptim_save(scriptoptim_optimizer* optimizer, const char* path);

// Tensors that the library hands out last until this thread's next call of the same function.
typedef struct {
  const char* name;
  DLTensor tensor;
} scriptoptim_named_tensor;

// The live parameters, in the order of their gradients. A name is empty if the artifact knows none.
scriptoptim_status scriptoptim_params(scriptoptim_optimizer* optimizer,
                                      const scriptoptim_named_tensor** params, size_t* count);

// These three are for the whole process. The seed decides a model's random numbers, such as its dropout.
scriptoptim_status scriptoptim_set_threads(int count);
scriptoptim_status scriptoptim_get_threads(int* count);
scriptoptim_status scriptoptim_set_seed(uint64_t seed);

// The rest is for a job, which scriptoptim_load opens too, and which needs no scriptoptim_bind. A batch is
// the model's inputs in order, and then the target; NULL leaves an optional input out. It is never written
// to. One thread at a time may use a job.

typedef enum {
  SCRIPTOPTIM_TRAINING = 0,
  // No dropout, a batch norm's running statistics, and the averaged weights. The job stays as it was.
  SCRIPTOPTIM_EVALUATION = 1,
} scriptoptim_mode;

// Forward, backward and one step, in training mode. `*loss`, unless NULL, is set to the loss before the step.
scriptoptim_status scriptoptim_train_step(scriptoptim_optimizer* job, const DLTensor* const* batch,
                                          size_t count, double* loss);
scriptoptim_status scriptoptim_loss(scriptoptim_optimizer* job, scriptoptim_mode mode,
                                    const DLTensor* const* batch, size_t count, double* loss);
// The outputs are contiguous, on the CPU, and named as by `scriptoptim-run predict`.
scriptoptim_status scriptoptim_forward(scriptoptim_optimizer* job, scriptoptim_mode mode,
                                       const DLTensor* const* inputs, size_t count,
                                       const scriptoptim_named_tensor** outputs, size_t* output_count);

typedef struct {
  const char* from;
  const char* to;
} scriptoptim_prefix;

// As `scriptoptim-run export`, with its --trainable and --prefix.
scriptoptim_status scriptoptim_export(scriptoptim_optimizer* job, const char* path, int trainable,
                                      const scriptoptim_prefix* prefixes, size_t prefix_count);

#ifdef __cplusplus
}
#endif
