// The one pass of an elementwise rule on a GPU.
#pragma once

#if defined(SCRIPTOPTIM_FORMATS) && !(SCRIPTOPTIM_FORMATS >> 48)

namespace scriptoptim::native::cuda {

using Part = Elements<0, 0>;

constexpr bool all_halves(int from = 0) {
  return from == Rule::kStreams || (size_of(format_of(from)) <= 2 && all_halves(from + 1));
}

extern "C" __global__ void __launch_bounds__(kThreads) so_update(SCRIPTOPTIM_ARGUMENT Update in) {
  // An access of 16 bytes is the widest.
  constexpr int kWidth = kCoded         ? kBlock
                         : all_halves() ? 8
                                        : 4,
                kRounds = kCoded ? 1 : kChunk / (kThreads * kWidth);
  if (in.verdict && in.verdict->skip) return;
  const Word* run = find_run(in.runs, 2 + kPointers + kCoded);
  Memory memory;
  const Grid grid{Index(run[1]), Index(run[kCoded ? 2 + kPointers : 1]), nullptr, memory.unpack(run)};
  const Index first = Index(blockIdx.x - unsigned(run[0])) * kRounds * kThreads + threadIdx.x;
  const auto places = [&](int round) { return grid.of<kWidth>(first + round * kThreads); };
  if (places(0).own.count == 0) return;

  // All loads come before the first use, so that they are in flight together.
  Registers<Part, kWidth> rounds[kRounds];
#pragma unroll
  for (int round = 0; round < kRounds; ++round) rounds[round].load_all(memory, places(round));
  const Constants<Part> constants(in.prepared ? in.prepared[memory.position] : in.coefficients, in.verdict);
#pragma unroll
  for (int round = 0; round < kRounds; ++round) {
    rounds[round].step(constants);
    rounds[round].store_all(memory, places(round).own, constants);
  }
}

extern "C" __global__ void __launch_bounds__(kThreads) so_rows(SCRIPTOPTIM_ARGUMENT Rows in) {
  constexpr int kWidth = kCoded ? kBlock : 1;
  const Grid grid{in.count, in.width, in.rows, false};
  const Places<kWidth> places = grid.of<kWidth>(Index(blockIdx.x) * kThreads + threadIdx.x);
  if (places.own.count == 0) return;
  Memory memory;
  memory.position = in.compact.position;
#pragma unroll
  for (int s = 0; s < Rule::kStreams; ++s)
    memory.data[s] = in.data[s], memory.scales[s] = in.compact.scales[s];
  Registers<Part, kWidth> registers;
  registers.load_all(memory, places);
  const Constants<Part> constants(in.coefficients, nullptr);
  registers.step(constants);
  registers.store_all(memory, places.own, constants);
}

}  // namespace scriptoptim::native::cuda

#endif
