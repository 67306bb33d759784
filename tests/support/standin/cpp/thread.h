// What the C that ptx.py writes shares with executor.h.
#pragma once

#include <fenv.h>
#include <math.h>

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned u32;
typedef unsigned long long u64;
typedef unsigned __int128 u128;
typedef signed char s8;
typedef short s16;
typedef int s32;
typedef long long s64;
typedef __int128 s128;

typedef struct {
  u32 thread, block;
  const char* argument;
  char* shared;
  char* local;
  int barrier;      // The one that it waits at, or 0 at its start.
  u32* block_runs;  // How often it has run each basic block.
} Thread;

enum { FINISHED = -1 };

typedef struct {
  const char* name;
  // Goes on to the thread's next barrier, and returns its number or FINISHED.
  int (*run)(Thread*, void* registers);
  int register_bytes, argument_bytes, shared_bytes, local_bytes;
  int basic_blocks;
  const int* costs;
} Kernel;

typedef enum { GENERIC, GLOBAL, SHARED, LOCAL, PARAM } Space;

// Set in the address of a module's own table.
#define CONSTANT_BIT (1ULL << 61)

// Checks a load or a store, and returns the host's address.
void* standin_access(u64 address, int size, int writes, Space space);

#ifndef __cplusplus

#define FLOAT_TYPE(name, type, bits)                                                                     \
  typedef union {                                                                                        \
    type value;                                                                                          \
    bits raw;                                                                                            \
  } name;                                                                                                \
  static inline __attribute__((always_inline)) type as_##name(bits x) { return (name){.raw = x}.value; } \
  static inline __attribute__((always_inline)) bits bits_of_##name(type x) { return (name){.value = x}.raw; }
FLOAT_TYPE(f16, _Float16, u16)
FLOAT_TYPE(f32, float, u32)
FLOAT_TYPE(f64, double, u64)

static inline u64 low_bits(u32 count) { return count >= 64 ? ~0ULL : (1ULL << count) - 1; }

static inline u32 to_bfloat16(float x) {
  const u32 bits = bits_of_f32(x);
  return x != x ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

static inline s128 saturated(double x, int bits, int is_signed) {
  const s128 end = (s128)1 << (bits - is_signed), start = is_signed ? -end : 0;
  return x != x ? 0 : x >= (double)end ? end - 1 : x <= (double)start ? start : (s128)x;
}

static inline u32 permute_bytes(u32 a, u32 b, u32 choices) {
  u32 result = 0;
  for (int i = 0; i < 4; ++i) {
    const u32 choice = choices >> 4 * i & 15, byte = ((u64)b << 32 | a) >> 8 * (choice & 7) & 255;
    result |= (choice & 8 ? (byte & 128 ? 255 : 0) : byte) << 8 * i;  // 8 spreads the byte's sign.
  }
  return result;
}

#endif
