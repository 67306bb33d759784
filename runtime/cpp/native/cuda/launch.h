// What the host hands each CUDA kernel. It all travels by value, so nothing is uploaded, nothing has to
// outlive the call, and a CUDA graph captures it whole. Host and device both read this file.
#pragma once

#include "native/extents.h"

namespace scriptoptim::native::cuda {

constexpr int kThreads = 256;
constexpr int kMaxOptions = 64;

// A thread moves a *unit* of neighbouring elements in one access. With codes, a unit is one block of them.
constexpr int pass_width(bool coded) { return coded ? kBlock : 4; }

// The elements that a block of threads takes: of an update, of a pass, and of a norm.
constexpr int kChunk = 16 * kThreads;
constexpr int kPassChunk = 32 * kThreads;
constexpr int kNormChunk = 64 * kThreads;

// For `count` elements in rows of `width`. No unit leaves its row.
constexpr Index blocks_for(Index count, Index width, int unit, int chunk) {
  return divided_up(width == count ? count : count / width * divided_up(width, unit) * unit, chunk);
}

// Whether a step is taken, and what its gradients are multiplied by.
struct Verdict {
  double norm;  // Of the unscaled gradients, if it was taken.
  double factor;
  Index skip;
};

// A *run* of words for each of several tensors. The first word holds the tensor's first block and, in its
// upper half, a tag. What follows depends on the kernel.
struct Runs {
  static constexpr int kWords = 450;
  int count;
  Word words[kWords];
};

// The tag is the parameter's index. Then come the number of reals, with codes the width of their rows, and
// the *pointers*: one for each stream that the kernel was compiled for, and then one for each stream's
// scales.
struct Update {
  Coefficients coefficients;
  const Coefficients* prepared;  // If set, it replaces them, with one for each parameter.
  const Verdict* verdict;        // Or null.
  Index first_position;          // `Store`'s.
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

// The tag is the gradient's format. Then come its number of reals and its pointer.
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
  const char* scale;  // What the gradients are divided by, and GradScaler's verdict. Or null.
  Format scale_format;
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

// The rest of this file is for rules with reductions, but for `Prepare`.

// Where a tensor lies, besides its pointers.
struct Site {
  Extents extents;
  Index index;  // The parameter's, and `Store`'s first_position.
  Index first_position;
  Index code_width;   // Of the rows that a block of codes does not leave.
  const Index* rows;  // As in Rows, or null.
  Index row_count;
  char* arrays;  // One after the other. Partial results follow them.

  // Of the rows of a pass over `count` elements that reads or writes these streams.
  constexpr Index width(Index count, bool has_streams, bool coded) const {
    return rows && has_streams ? count / row_count : coded ? code_width : count;
  }
};

// What a device keeps of a tensor from stage to stage. Later launches need only its number, so each holds
// hundreds of tensors.
struct Record {
  Coefficients coefficients;
  double facts[kMaxFacts];
  Site site;
  Word pointers[2 * kMaxStreams];
  char* arrays[kMaxArrays];
  double* partials;
};

// Fills records, with a block for each. The tag is the record's number. Then come its Site and its pointers.
struct Enter {
  Record* records;
  int array_count;
  Axes array_axes[kMaxArrays];
  Runs runs;
};

// Runs `prepare`, with a thread for each index. That is a parameter's place in `prepared` for an elementwise
// rule, and a record's number otherwise.
struct Prepare {
  static constexpr int kIndices = 800;
  Start start;
  Coefficients* prepared;
  Record* records;
  bool advances;  // Whether it writes the new scalars to the table.
  int count;
  int indices[kIndices];
};

// One pass. A run is one word, whose tag is a record's number.
struct Walk {
  int pass, operand;
  Record* records;
  const Verdict* verdict;  // Or null.
  Runs runs;
};

// How a reduction into an array is shared among threads. The last axis is counted in units.
struct Folding {
  // The axes that the array keeps give the lanes, and the others each lane's terms.
  constexpr Folding(const Extents& extents, Axes of_pass, Axes of_array, int unit) {
    const Extents units{{extents.of[0], extents.of[1], divided_up(extents.of[2], unit)}};
    lanes = units.count(of_array);
    terms = units.count(of_pass & ~of_array);
    // A unit along a kept axis gives several results, so a thread takes more terms to pay for them.
    const Index wanted = divided_up(terms, of_array & 4 ? 64 : 16);
    parts = wanted < 1024 ? wanted : 1024;
  }

  // Reading codes at any offset takes each element's own scale.
  static constexpr int unit(bool coded) { return coded ? 1 : 4; }

  unsigned lanes = 0, terms = 0;
  unsigned parts = 0;  // The threads of a lane, each of which leaves a partial result.
};

// One block folds a fact over a batch.
struct Cohort {
  Record* first;
  Index count;
  Gather gather;
};

static_assert(sizeof(Update) <= 4096 && sizeof(Square) <= 4096 && sizeof(Prepare) <= 4096 &&
                  sizeof(Enter) <= 4096 && sizeof(Walk) <= 4096,
              "every driver takes 4 KB of arguments");

}  // namespace scriptoptim::native::cuda
