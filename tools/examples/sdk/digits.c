// Trains a classifier of digits in plain C, and exports its weights. Only the first two lines need Python.
//
//   python digits_job.py
//   scriptoptim build --sdk sdk
//   cc digits.c $(PKG_CONFIG_PATH=$PWD/sdk/lib/pkgconfig pkg-config --cflags --libs scriptoptim-c) -o digits
#include <scriptoptim/c_api.h>
#include <stdio.h>
#include <stdlib.h>

enum { ROWS = 1797, TRAINING_ROWS = 1440, PIXELS = 64, CLASSES = 10, BATCH_SIZE = 32, EPOCHS = 10 };

static float images[ROWS][PIXELS];
static int64_t labels[ROWS];

static void fail(const char* cause) {
  fprintf(stderr, "%s\n", cause);
  exit(1);
}

static void check(scriptoptim_status status) {
  if (status != SCRIPTOPTIM_OK) fail(scriptoptim_last_error());
}

static void read_digits(void) {
  FILE* file = fopen("digits.txt", "r");
  if (!file) fail("cannot read digits.txt; run digits_job.py first");
  for (int row = 0; row < ROWS; ++row) {
    for (int column = 0, number; column <= PIXELS; ++column) {
      if (fscanf(file, "%d", &number) != 1) fail("digits.txt is cut short");
      if (column < PIXELS) {
        images[row][column] = number / 16.0f;
      } else {
        labels[row] = number;
      }
    }
  }
  fclose(file);
}

static double train_an_epoch(scriptoptim_optimizer* job) {
  int64_t shape[] = {BATCH_SIZE, PIXELS};
  double sum = 0, loss;
  for (int first = 0; first < TRAINING_ROWS; first += BATCH_SIZE) {
    const DLTensor inputs = {images[first], {kDLCPU, 0}, 2, {kDLFloat, 32, 1}, shape, NULL, 0};
    const DLTensor targets = {labels + first, {kDLCPU, 0}, 1, {kDLInt, 64, 1}, shape, NULL, 0};
    const DLTensor* batch[] = {&inputs, &targets};
    check(scriptoptim_train_step(job, batch, 2, &loss));
    sum += loss;
  }
  return sum * BATCH_SIZE / TRAINING_ROWS;
}

static double held_out_accuracy(scriptoptim_optimizer* job) {
  int64_t shape[] = {ROWS - TRAINING_ROWS, PIXELS};
  const DLTensor held_out = {images[TRAINING_ROWS], {kDLCPU, 0}, 2, {kDLFloat, 32, 1}, shape, NULL, 0};
  const DLTensor* inputs[] = {&held_out};
  const scriptoptim_named_tensor* outputs;
  size_t count;
  check(scriptoptim_forward(job, SCRIPTOPTIM_EVALUATION, inputs, 1, &outputs, &count));

  const float* scores = outputs[0].tensor.data;
  int right = 0;
  for (int row = TRAINING_ROWS; row < ROWS; ++row, scores += CLASSES) {
    int best = 0;
    for (int digit = 1; digit < CLASSES; ++digit) best = scores[digit] > scores[best] ? digit : best;
    right += best == labels[row];
  }
  return (double)right / shape[0];
}

int main(void) {
  scriptoptim_optimizer* job;
  read_digits();
  check(scriptoptim_set_threads(1));
  check(scriptoptim_set_seed(0));
  check(scriptoptim_load("digits.pt", SCRIPTOPTIM_KERNEL_AUTO, &job));
  for (int epoch = 1; epoch <= EPOCHS; ++epoch) {
    const double loss = train_an_epoch(job);
    printf("epoch %d: loss %.6f, held-out accuracy %.4f\n", epoch, loss, held_out_accuracy(job));
  }
  check(scriptoptim_export(job, "digits.safetensors", 0, NULL, 0));
  check(scriptoptim_save(job, "trained.pt"));
  scriptoptim_destroy(job);
  return 0;
}
