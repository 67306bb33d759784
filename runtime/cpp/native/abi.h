// The boundary between the native library, which knows tensors, and a generated kernel, which knows one
// rule and one instruction set.
#pragma once

#include <cstdint>

namespace scriptoptim::native {

// A stream is one tensor's memory. The rule's state follows these, in the order of Kernel::state.
constexpr int kParam = 0;
constexpr int kGrad = 1;
constexpr int kMaster = 2;
constexpr int kFirstState = 3;
// lowering.py keeps a rule within these.
constexpr int kMaxStreams = 12;
constexpr int kMaxCoefficients = 48;
constexpr int kMaxScalars = 16;

enum class Type : std::uint8_t { kFloat, kDouble, kBFloat16, kHalf };

constexpr std::int64_t size_of(Type type) { return type == Type::kDouble ? 8 : type == Type::kFloat ? 4 : 2; }

// Runs of reals that line up. An absent stream is null.
struct Streams {
  char* data[kMaxStreams];
  Type type[kMaxStreams];
};

// What the rule's scalar arithmetic comes to for one batch.
struct Coefficients {
  double value[kMaxCoefficients];
  double grad_factor;
  std::uint64_t branches;  // One bit for each `if` that holds.
  std::uint32_t read;      // One bit for each stream.
  std::uint32_t written;
};

struct Kernel {
  // Null-terminated lists of the names that the rule uses.
  const char* const* options;
  const char* const* scalars;
  const char* const* state;
  // `step` counts this step. Updates `scalars`.
  void (*prepare)(const double* options, double step, double* scalars, Coefficients& out);
  void (*update)(const Coefficients& coefficients, const Streams& streams, std::int64_t begin,
                 std::int64_t end);
  double (*sum_of_squares)(const char* data, Type type, std::int64_t begin, std::int64_t end);
};

}  // namespace scriptoptim::native

extern "C" __attribute__((visibility("default"))) const scriptoptim::native::Kernel* scriptoptim_kernel();
