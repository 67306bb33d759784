// What the host hands each CUDA kernel. It all travels by value, so nothing is uploaded, nothing has to
// outlive the call, and a CUDA graph captures it whole. Host and device both read this file.
#pragma once

#include "native/extents.h"

namespace scriptoptim::native::cuda {

constexpr int kThreads = 256;
// The elements that a block takes, of an update and of a norm.
constexpr int kChunk = 8 * kThreads;
constexpr int kNormChunk = 64 * kThreads;
constexpr int kMaxOptions = 64;

// A thread takes one block of codes. In a pass without codes, it takes so many elements at a time.
constexpr int pass_width(bool coded) { return coded ? kBlock : 4; }
constexpr int kPassRounds = 4;

// Each takes up to `each` elements of one row.
constexpr Index threads_for(Index count, Index width, Index each) {
  return count / width * divided_up(width, each);
}

// The host launches so many, and the device folds so many partial results.
constexpr Index pass_blocks(Index count, Index width, Index each) {
  return divided_up(threads_for(count, width, each), kThreads * kPassRounds);
}

// Into so many parts the terms of an array's element are split, each for a thread.
constexpr Index parts_for(Index terms) { return terms > 65536 ? 1024 : divided_up(terms, 64); }

// Whether a step is taken, and what its gradients are multiplied by.
struct Verdict {
  double norm;  // Of the unscaled gradients, if it was taken.
  double factor;
  Index skip;
};

// The steps that a device has judged.
struct Tally {
  Index applied, skipped, last_skipped;
};

// Several tensors. Each has a word with its first block and, in the upper half, a tag; one with its number
// of reals; one for each of its streams' pointers and then for their scales'; and what its kernel adds.
struct Runs {
  static constexpr int kWords = 450;
  int count;
  Word words[kWords];
};

// The tag is the parameter's index, and there is a pointer for each stream that the kernel was compiled for.
// With codes, the width of their rows follows.
struct Update {
  Coefficients coefficients;
  const Coefficients* prepared;  // If set, it replaces them, with one for each parameter.
  const Verdict* verdict;        // Or null.
  Runs runs;
};

// The gradient's stream has `count` reals, in rows of `width`. Its row i belongs to row rows[i] of the
// others.
struct Rows {
  Coefficients coefficients;
  char* data[kMaxStreams];
  Compact compact;
  const Index* rows;
  Index count, width;
};

// The tag is the gradient's format.
struct Square {
  double* partials;  // One for each block.
  bool poison;       // An infinite element makes its sum NaN, so that it differs from one that overflows.
  Runs runs;
};

struct Judge {
  const double* partials;
  Index count;
  double limit;  // Negative for none.
  bool skip_nonfinite;
  double grad_scale;
  const float* scale;  // GradScaler's two, or null.
  const float* found_inf;
  Verdict* verdict;
  Tally* tally;  // Or null.
};

// What `prepare` starts from, for some parameters of one group.
struct Start {
  double options[kMaxOptions];
  const char* rate;  // If set, a tensor that overrides option number `rate_option`.
  Format rate_format;
  int rate_option;
  double grad_factor;
  // The table of scalars. If it is null the host keeps them, and these follow.
  double* table;
  int width;
  int columns[kMaxScalars];
  double step, scalars[kMaxScalars];
  const Verdict* verdict;  // Or null.
};

// Advances the scalars, and leaves each parameter's coefficients in `prepared`.
struct Prepare {
  static constexpr int kIndices = 800;
  Start start;
  Coefficients* prepared;
  int count;
  int indices[kIndices];
};

// The rest is for rules with reductions. This is what a device keeps of a tensor from stage to stage.
struct Progress {
  Coefficients coefficients;
  double facts[kMaxFacts];
};

// Runs `prepare` before a stage. The last stage advances the scalars in the table.
struct Refine {
  static constexpr int kTensors = 80;
  struct Tensor {
    Progress* progress;
    Extents extents;
    Index index;
  };
  Start start;
  bool first, last;
  int count;
  Tensor tensors[kTensors];
};

// The words that end a run of a pass.
struct Site {
  Index width;        // Of the rows that a thread's elements do not leave.
  const Index* rows;  // As in Rows, or null.
  Extents extents;
  Progress* progress;
  char* arrays;  // Partial results follow them.
};

// One pass. A run's number of reals is the pass's. Only so_pass and so_reduce take the streams' pointers.
struct Walk {
  int pass, operand;
  Axes axes, array_axes[kMaxArrays];
  int array_count;
  Operand operands[kMaxOperands];
  const Verdict* verdict;  // Or null.
  Runs runs;
};

// One block folds a fact over a batch.
struct Cohort {
  Progress* first;
  Index count;
  Gather gather;
};

static_assert(sizeof(Update) <= 4096 && sizeof(Square) <= 4096 && sizeof(Prepare) <= 4096 &&
                  sizeof(Refine) <= 4096 && sizeof(Walk) <= 4096,
              "every driver takes 4 KB of arguments");

}  // namespace scriptoptim::native::cuda
