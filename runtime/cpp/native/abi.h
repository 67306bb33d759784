// The boundary between the native library, which knows tensors, and a generated kernel, which knows one
// rule and one target. It includes nothing: NVRTC has no headers, and a CPU kernel compiles faster without.
#pragma once

namespace scriptoptim::native {

using Index = long long;
using Word = unsigned long long;

// A stream is one tensor's memory. The rule's state follows these, in the order of Kernel::state.
constexpr int kParam = 0;
constexpr int kGrad = 1;
constexpr int kMaster = 2;
constexpr int kFirstState = 3;
// render.py keeps a rule within these.
constexpr int kMaxStreams = 12;
constexpr int kMaxCoefficients = 48;
constexpr int kMaxArrays = 12;
constexpr int kMaxOperands = 8;
constexpr int kMaxScalars = 16;

// A tensor's facts are its three extents, its dtype as script numbers them, and its reductions' results.
constexpr int kDtypeFact = 3;
constexpr int kMaxFacts = 32;

// How a stream lies in memory. A rule sees doubles if all its streams are, and floats if none is.
enum class Format : unsigned char { kAbsent, kFloat, kDouble, kBFloat16, kHalf, kSigned8, kUnsigned8 };

constexpr bool is_coded(Format format) { return format >= Format::kSigned8; }

constexpr Index size_of(Format format) {
  return format == Format::kDouble   ? 8
         : format == Format::kFloat  ? 4
         : format == Format::kAbsent ? 0
         : is_coded(format)          ? 1
                                     : 2;
}

// So many codes share a scale, or fewer at the end of a row.
constexpr int kBlock = 16;

// What the streams need that are rounded at random, as codes always are.
struct Compact {
  unsigned char* scales[kMaxStreams];
  Index width;        // Of a row of codes, or 0 if there are none.
  unsigned random;    // One bit for each stream.
  unsigned position;  // The parameter's number among those of all parts.
  Index origin;       // The index of the streams' first element in their tensors.
};

// Runs of reals, each in its tensor's order.
struct Streams {
  char* data[kMaxStreams];
  Format format[kMaxStreams];
  const Compact* compact;  // Or null.
};

// What the rule's arithmetic on numbers comes to.
struct Coefficients {
  double value[kMaxCoefficients];
  double grad_factor;
  Word branches;  // One bit for each condition that holds.
  unsigned read;  // One bit for each stream.
  unsigned written;
  unsigned passes;  // One bit for each that is needed.
  unsigned step;
};

// A rule with reductions sees a tensor as three stretches of its dimensions. A set of them is three bits.
using Axes = unsigned char;

enum class Fold : unsigned char { kNone, kSum, kMax };

// An array that a pass reads, fills or reduces into. With no axes, it is a place in the facts.
struct Operand {
  unsigned char place;
  Axes axes;
  Fold fold;
};

// Memory that will soon be read: `step` bytes for each register that is computed meanwhile.
struct Ahead {
  const char* start;
  Index step;
};

// Computes whole registers. The columns are the streams, the inputs and the outputs, as floats or doubles.
using Map = void (*)(const Coefficients&, char* const* columns, const Ahead* of_streams, Index count);

// One walk over all that has these axes.
struct Pass {
  int stage;
  Axes axes;
  unsigned read, written;
  int inputs, outputs;
  Operand operands[kMaxOperands];
  Map floats, doubles;
};

// Folds a fact over the batch's tensors, into the fact that follows it.
struct Gather {
  int stage, place;
  Fold fold;
};

// A rule's program. `prepare` runs before each stage, on the facts so far; it updates `scalars`.
struct Form {
  void (*prepare)(const double* options, double step, double* scalars, double* facts, Coefficients& out);
  int stages;
  const Pass* passes;
  int pass_count;
  const Gather* gathers;
  int gather_count;
  int array_count;
  Axes array_axes[kMaxArrays];
  int first_total, total_count;  // The facts that go into the sums over all groups.
  bool late_scalars;             // The new scalars depend on the tensor.
  bool takes_doubles;
};

// How the tensors of one number of dimensions are stepped.
struct Rank {
  const Form* form;  // Null if they are not.
  int form_index;
  bool needs_contiguous;
  unsigned char stretch_of[5];
  // A letter for each dimension: '@' plus a bit for each of the parameter's in it. Null for its own shape.
  const char* shapes[kMaxStreams];
};

// Element i of a pass belongs to an array's element i / (repeat length times) length + i / repeat % length.
struct Spread {
  Index repeat, length, times;
};

// Where an operand lies. A reduction's is doubles, which begin at its element `first`.
struct Array {
  char* data;
  Spread spread;
  Index first;
};

enum class Reach { kElement, kRow, kTensor, kBatch };

struct Kernel {
  // Null-terminated lists of the names that the rule uses.
  const char* const* options;
  const char* const* scalars;
  const char* const* state;
  // The whole update of an elementwise rule, or null. Neither this nor `run_pass` may split a block of codes.
  void (*update)(const Coefficients&, const Streams&, Index begin, Index end);
  void (*run_pass)(const Pass&, const Coefficients&, const Streams&, const Array*, Index begin, Index end);
  double (*sum_of_squares)(const char* data, Format format, Index begin, Index end);
  const char* cuda_source;
  Reach reach;
  const Rank* ranks;
  int rank_count;       // 0 if the first is for all.
  const Rank* measure;  // Takes the sums over all groups. Or null.
};

// The generated text defines these.
template <int kForm>
struct Numbers;
template <int kForm, int kPass>
struct Elements;

// The steps that a GPU has judged by itself.
struct Tally {
  Index applied, skipped, last_skipped;
};

}  // namespace scriptoptim::native
