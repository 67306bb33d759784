// What CUDA C++ has and C++ lacks, so that the kernels' own source runs on the CPU. It shows faults of
// indexing, tails, alignment and arithmetic. It cannot show a race, or any speed.
#pragma once

#include <math.h>
#include <ucontext.h>

#define __global__
#define __launch_bounds__(threads)
#define __forceinline__ inline
#define __shared__ static

static struct {
  unsigned x;
} threadIdx, blockIdx;

inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
inline float from_half(unsigned short x) { return __builtin_bit_cast(_Float16, x); }
inline unsigned short to_half(float x) { return __builtin_bit_cast(unsigned short, _Float16(x)); }

namespace emulator {

constexpr unsigned kMostThreads = 1024, kStack = 1 << 15;
static ucontext_t scheduler, fibers[kMostThreads];

// Without barriers, a block's threads run one after the other. With them each is a fiber, and they take turns
// from one barrier to the next.
template <class Argument, void (*kKernel)(Argument), bool kBarriers>
void launch(unsigned blocks, unsigned threads, const void* given) {
  static char stacks[kMostThreads][kStack];
  static bool done[kMostThreads];
  static const Argument* argument;
  argument = static_cast<const Argument*>(given);
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
    for (threadIdx.x = 0; threadIdx.x < threads; ++threadIdx.x) {
      if (!kBarriers) {
        kKernel(*argument);
        continue;
      }
      ucontext_t& fiber = fibers[threadIdx.x];
      getcontext(&fiber);
      fiber.uc_stack = {stacks[threadIdx.x], 0, kStack};
      fiber.uc_link = &scheduler;
      makecontext(&fiber, [] { kKernel(*argument), done[threadIdx.x] = true; }, 0);
      done[threadIdx.x] = false;
    }
    for (bool running = kBarriers; running;) {
      running = false;
      for (threadIdx.x = 0; threadIdx.x < threads; ++threadIdx.x) {
        if (!done[threadIdx.x]) running = true, swapcontext(&scheduler, &fibers[threadIdx.x]);
      }
    }
  }
}

}  // namespace emulator

inline void __syncthreads() { swapcontext(&emulator::fibers[threadIdx.x], &emulator::scheduler); }
