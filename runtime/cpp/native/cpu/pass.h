// Runs a pass in any formats, a chunk at a time. Only `map` is compiled for each pass, and it sees plain
// columns: a stream's own memory where that will do, and else a copy in the first cache.
#pragma once

#include "native/cpu/arrays.h"

namespace scriptoptim::native::cpu {

template <class Part, class V>
void map(const Coefficients& in, char* const* columns, const Ahead* ahead, Index count) {
  constexpr int kFirstOutput = Part::kStreams + Part::kInputs, kAll = kFirstOutput + Part::kOutputs;
  // Local copies, which the compiler can see that no store touches.
  V c[Part::kCoefficients + 1];
#pragma GCC unroll 48
  for (int i = 0; i < Part::kCoefficients; ++i) c[i] = splat<V>(in.value[i]);
  char* data[kAll];
#pragma GCC unroll 20
  for (int s = 0; s < kAll; ++s) data[s] = columns[s];
  const V factor = splat<V>(in.grad_factor);
  const Word branches = in.branches;
  const unsigned reads =
      (in.read & Part::kEverRead) | Part::kAlwaysRead | ((1 << kFirstOutput) - (1 << Part::kStreams));
  const unsigned writes =
      (in.written & Part::kEverWritten) | Part::kAlwaysWritten | ((1 << kAll) - (1 << kFirstOutput));
  const unsigned fetches = reads | (ahead[kMaster].start != nullptr) << kMaster;
  Ahead next[Part::kStreams];
#pragma GCC unroll 20
  for (int s = 0; s < Part::kStreams; ++s) next[s] = ahead[s];
  for (Index at = 0; at < count * Index(sizeof(Lane<V>)); at += sizeof(V)) {
    V x[kAll];
#pragma GCC unroll 20
    for (int s = 0; s < kAll; ++s) {
      x[s] = reads >> s & 1 ? read<V>(data[s] + at) : V{};
      if (s < Part::kStreams && fetches >> s & 1)
        __builtin_prefetch(next[s].start), next[s].start += next[s].step;
    }
    x[kGrad] *= factor;
    Part::update(x, c, branches);
#pragma GCC unroll 20
    for (int s = 0; s < kAll; ++s) {
      if (writes >> s & 1) write(data[s] + at, x[s]);
    }
  }
}

template <class Rule, class V>
void run_pass_as(const Pass& pass, Map map, const Coefficients& in, const Streams& streams,
                 const Array* arrays, Index begin, Index end) {
  constexpr int kColumns = Rule::kStreams + kMaxOperands;
  constexpr Format kPlain = sizeof(Lane<V>) == sizeof(float) ? Format::kFloat : Format::kDouble;
  V copies[kColumns][kChunk / kLanes<V> + 1];
  char* columns[kColumns];
  for (int k = 0; k < kColumns; ++k) columns[k] = reinterpret_cast<char*>(copies[k]);
  const unsigned reads = pass.read & in.read, writes = pass.written & in.written;
  Draws draws[Rule::kStreams];
  Index width = 0;
  for (int s = 0; streams.compact && s < Rule::kStreams; ++s) {
    if ((reads | writes) >> s & 1 && is_coded(streams.format[s])) width = streams.compact->width;
    draws[s] = {key_of(in.step, streams.compact->position, Rule::hashed_name(s)), stride_of(in.step)};
  }
  Cursor cursors[kMaxOperands];
  const int inputs = Rule::kHasOperands ? pass.inputs : 0,
            operand_count = Rule::kHasOperands ? inputs + pass.outputs : 0;
  for (int k = 0; k < operand_count; ++k) cursors[k] = Cursor(arrays[k].spread, begin);

  for (Chunk chunk{begin, 0, 0}; chunk.begin < end; chunk.begin += chunk.count) {
    chunk.count = smaller(kChunk, end - chunk.begin);
    if (width % kBlock != 0) {
      const Index column = chunk.begin % width;
      chunk.count = smaller(chunk.count, width - column);
      chunk.block = chunk.begin / width * divided_up(width, kBlock) + column / kBlock;
    } else {
      chunk.block = chunk.begin / kBlock;
    }
    unsigned copied = 0;
    // Spread over the arithmetic, since a burst would stall.
    Ahead ahead[Rule::kStreams];
    for (int s = 0; s < Rule::kStreams; ++s) {
      const Index size = size_of(streams.format[s]);
      ahead[s] = {streams.data[s] ? streams.data[s] + (chunk.begin + kChunk) * size : nullptr,
                  kLanes<V> * size};
    }
    for (unsigned left = reads | writes; left; left &= left - 1) {
      const int s = __builtin_ctz(left);
      if (streams.format[s] == kPlain && chunk.count % kLanes<V> == 0) {
        columns[s] = streams.data[s] + chunk.begin * sizeof(Lane<V>);
        continue;
      }
      columns[s] = reinterpret_cast<char*>(copies[s]);
      copied |= 1 << s;
      if (reads >> s & 1) load_column(streams, s, chunk, columns[s]);
    }
    if (streams.data[kMaster] && reads >> kParam & 1) take_master(streams, chunk, columns[kParam]);
    char** operands = columns + Rule::kStreams;
    for (int k = 0; k < inputs; ++k) {
      char* column = reinterpret_cast<char*>(copies[Rule::kStreams + k]);
      operands[k] = spread_out<V>(arrays[k].data, cursors[k], chunk.count, column);
    }

    map(in, columns, ahead, chunk.count);

    for (int k = inputs; k < operand_count; ++k) {
      if (pass.operands[k].fold == Fold::kSum) {
        fold_in<V, Fold::kSum>(arrays[k], cursors[k], chunk.count, operands[k]);
      } else if (pass.operands[k].fold == Fold::kMax) {
        fold_in<V, Fold::kMax>(arrays[k], cursors[k], chunk.count, operands[k]);
      } else {
        __builtin_memcpy(arrays[k].data + chunk.begin * sizeof(Lane<V>), operands[k],
                         chunk.count * sizeof(Lane<V>));
      }
    }
    if (streams.data[kMaster] && writes >> kParam & 1)
      store_column(streams, kMaster, chunk, columns[kParam], {});
    for (unsigned left = writes & copied; left; left &= left - 1) {
      const int s = __builtin_ctz(left);
      store_column(streams, s, chunk, columns[s], draws[s]);
    }
  }
}

template <class Rule>
void run_pass(const Pass& pass, const Coefficients& in, const Streams& streams, const Array* arrays,
              Index begin, Index end) {
  if (streams.format[kParam] == Format::kDouble)
    return run_pass_as<Rule, Doubles>(pass, pass.doubles, in, streams, arrays, begin, end);
  run_pass_as<Rule, Floats>(pass, pass.floats, in, streams, arrays, begin, end);
}

}  // namespace scriptoptim::native::cpu
