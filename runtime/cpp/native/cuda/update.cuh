// The one pass of an elementwise rule on a GPU.
#pragma once

#if defined(SCRIPTOPTIM_FORMATS) && SCRIPTOPTIM_FORM < 0

namespace scriptoptim::native::cuda {

using Part = Elements<0, 0>;

struct Stepping {
  template <int kWidth>
  SCRIPTOPTIM_INLINE void operator()(const Places<kWidth>& places, Registers<Part, kWidth>& registers) const {
    registers.step(constants);
    registers.store_all(memory, places.own, constants);
  }

  const Memory& memory;
  const Constants<Part> constants;
};

#if !SCRIPTOPTIM_SPARSE

constexpr bool all_halves(int from = 0) {
  return from == Rule::kStreams || (size_of(format_of(from)) <= 2 && all_halves(from + 1));
}

// With two blocks on a multiprocessor, one loads while the other computes. That leaves a thread 128
// registers.
extern "C" __global__ void __launch_bounds__(kThreads, 2) so_update(SCRIPTOPTIM_ARGUMENT Update in) {
  // An access of 16 bytes is the widest.
  constexpr int kWidth = kCoded ? kBlock : all_halves() ? 8 : 4;
  constexpr int kTogether = kWidth == 4 ? 2 : 1;
  if (in.verdict && in.verdict->skip) return;
  const Word* run = find_run(in.runs, 2 + kCoded + kPointers);
  Memory memory;
  const unsigned index = run[0] >> 32;
  memory.position = in.first_position + index;
  const Grid grid{Index(run[1]), Index(run[1 + kCoded]), nullptr, memory.unpack(run + 2 + kCoded)};
  // Before sm_70, choosing between pointers to the two would copy all of `in` to each thread's stack.
  Constants<Part> constants(in.coefficients, in.verdict);
  if (in.prepared) constants = Constants<Part>(in.prepared[index], in.verdict);
  Stepping stepping{memory, constants};
  for_units<Part, kWidth, kTogether, kChunk>(memory, grid, blockIdx.x - unsigned(run[0]), stepping);
}

#else

extern "C" __global__ void __launch_bounds__(kThreads) so_rows(SCRIPTOPTIM_ARGUMENT Rows in) {
  constexpr int kWidth = kCoded ? kBlock : 1;
  Memory memory;
  memory.position = in.compact.position;
#pragma unroll
  for (int s = 0; s < Rule::kStreams; ++s)
    memory.data[s] = in.data[s], memory.scales[s] = in.compact.scales[s];
  Stepping stepping{memory, {in.coefficients, nullptr}};
  for_units<Part, kWidth, 1, kWidth * kThreads>(memory, {in.count, in.width, in.rows, false}, blockIdx.x,
                                                stepping);
}

#endif

}  // namespace scriptoptim::native::cuda

#endif
