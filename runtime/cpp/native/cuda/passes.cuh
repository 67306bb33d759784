// The stages of a rule with reductions on a GPU. No sum uses an atomic, so the same input gives the same
// bits.
#pragma once

#if SCRIPTOPTIM_FORMATS >> 48

namespace scriptoptim::native::cuda {

constexpr int kForm = (SCRIPTOPTIM_FORMATS >> 48) - 1;

// One block, with a thread for each tensor.
extern "C" __global__ void __launch_bounds__(kThreads) so_refine(SCRIPTOPTIM_ARGUMENT Refine in) {
  if (int(threadIdx.x) >= in.count || (in.start.verdict && in.start.verdict->skip)) return;
  const Refine::Tensor& tensor = in.tensors[threadIdx.x];
  double* facts = tensor.progress->facts;
  if (in.first) {
    for (int i = 0; i < kMaxFacts; ++i) facts[i] = i < 3 ? tensor.extents.of[i] : 0;
    facts[kDtypeFact] = sizeof(V) == sizeof(double) ? 7 : 6;
  }
  prepare<kForm>(in.start, tensor.index, in.last, facts, tensor.progress->coefficients);
}

// This block's tensor, in a launch whose runs have `kWords` pointers.
template <int kWords>
struct Visit {
  SCRIPTOPTIM_INLINE explicit Visit(const Walk& in)
      : in(in), run(find_run(in.runs, 2 + kWords + sizeof(Site) / sizeof(Word))) {
    const Word* words = run + 2 + kWords;
    site = {Index(words[0]),
            reinterpret_cast<const Index*>(words[1]),
            {{Index(words[2]), Index(words[3]), Index(words[4])}},
            reinterpret_cast<Progress*>(words[5]),
            reinterpret_cast<char*>(words[6])};
  }

  SCRIPTOPTIM_INLINE bool is_idle() const {
    return (in.verdict && in.verdict->skip) || !(site.progress->coefficients.passes >> in.pass & 1);
  }
  SCRIPTOPTIM_INLINE Index count() const { return run[1]; }
  SCRIPTOPTIM_INLINE Index block() const { return blockIdx.x - unsigned(run[0]); }
  SCRIPTOPTIM_INLINE Spread spread(int k) const { return site.extents.spread(in.axes, in.operands[k].axes); }
  SCRIPTOPTIM_INLINE Index size(int k) const { return site.extents.count(in.operands[k].axes); }
  SCRIPTOPTIM_INLINE V* array(int k) const { return reinterpret_cast<V*>(address(in.operands[k].place)); }
  SCRIPTOPTIM_INLINE double* partials() const { return reinterpret_cast<double*>(address(in.array_count)); }
  SCRIPTOPTIM_INLINE char* address(int array) const {
    return site.arrays + site.extents.offset(in.array_axes, array, sizeof(V));
  }

  const Walk& in;
  const Word* run;
  Site site;
};

// Loads and computes a thread's elements of one pass.
template <class Part>
struct Computer {
  SCRIPTOPTIM_INLINE explicit Computer(const Visit<kPointers>& visit)
      : grid{visit.count(), visit.site.width, visit.site.rows, memory.unpack(visit.run)},
        constants(visit.site.progress->coefficients, visit.in.verdict) {
#pragma unroll
    for (int k = 0; k < Part::kInputs; ++k) inputs[k] = visit.array(k), spreads[k] = visit.spread(k);
  }

  template <int kWidth>
  SCRIPTOPTIM_INLINE void compute(const Places<kWidth>& places, Registers<Part, kWidth>& registers) const {
    registers.load_all(memory, places);
#pragma unroll
    for (int k = 0; k < Part::kInputs; ++k) {
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        if (i < places.grad.count)
          registers.x[Part::kStreams + k][i] = inputs[k][index_in(spreads[k], places.grad.at + i)];
      }
    }
    registers.step(constants);
  }

  Memory memory;
  const Grid grid;
  const Constants<Part> constants;
  const V* inputs[Part::kInputs + 1];
  Spread spreads[Part::kInputs + 1];
};

template <class Part>
constexpr int kWidthOf = pass_width(any_coded(Part::kEverRead | Part::kEverWritten));

template <class Part>
SCRIPTOPTIM_INLINE Index blocks_of(const Site& site, Index count) {
  return pass_blocks(count, site.width, kWidthOf<Part>);
}

// Writes streams, fills arrays, and leaves each block's part of the reductions to one number.
struct Walking {
  template <class Part>
  static SCRIPTOPTIM_INLINE void run(const Visit<kPointers>& visit) {
    constexpr int kWidth = kWidthOf<Part>;
    const Operand* outputs = visit.in.operands + Part::kInputs;
    const Computer<Part> computer(visit);
    V totals[Part::kOutputs + 1];
#pragma unroll
    for (int k = 0; k < Part::kOutputs; ++k) totals[k] = V(neutral(outputs[k].fold));
    for (int round = 0; round < kPassRounds; ++round) {
      const Index thread = (visit.block() * kPassRounds + round) * kThreads + threadIdx.x;
      const Places<kWidth> places = computer.grid.template of<kWidth>(thread);
      if (places.own.count == 0) break;
      Registers<Part, kWidth> registers;
      computer.compute(places, registers);
      registers.store_all(computer.memory, places.own, computer.constants);
#pragma unroll
      for (int k = 0; k < Part::kOutputs; ++k) {
        V* array = outputs[k].fold == Fold::kNone ? visit.array(Part::kInputs + k) : nullptr;
#pragma unroll
        for (int i = 0; i < kWidth; ++i) {
          if (i >= places.own.count) continue;
          const V x = registers.x[Part::kStreams + Part::kInputs + k][i];
          if (array) array[places.grad.at + i] = x;
          totals[k] = outputs[k].fold == Fold::kSum ? totals[k] + x : maximum(totals[k], x);
        }
      }
    }
#pragma unroll
    for (int k = 0; k < Part::kOutputs; ++k) {
      if (!Part::kFoldsToNumbers || outputs[k].axes) continue;
      const double total = block_fold(outputs[k].fold, totals[k]);
      if (threadIdx.x == 0) visit.partials()[visit.block() * Part::kOutputs + k] = total;
    }
  }
};

// One block for each tensor folds those parts.
struct Totalling {
  template <class Part>
  static SCRIPTOPTIM_INLINE void run(const Visit<0>& visit) {
    for (int k = 0; Part::kFoldsToNumbers && k < Part::kOutputs; ++k) {
      const Operand& output = visit.in.operands[Part::kInputs + k];
      if (output.axes) continue;
      double total = neutral(output.fold);
      const double* partials = visit.partials();
      for (Index i = threadIdx.x, blocks = blocks_of<Part>(visit.site, visit.count()); i < blocks;
           i += kThreads)
        total = folded(output.fold, total, partials[i * Part::kOutputs + k]);
      total = block_fold(output.fold, total);
      if (threadIdx.x == 0) visit.site.progress->facts[output.place] = total;
    }
  }
};

// A reduction into an array computes its pass again, with a thread for each part of each element's terms.
struct Reducing {
  template <class Part>
  static SCRIPTOPTIM_INLINE void run(const Visit<kPointers>& visit) {
    if constexpr (Part::kFoldsToArrays) {
      const int operand = visit.in.operand;
      const Spread spread = visit.spread(operand);
      const Index size = visit.size(operand), terms = visit.count() / size, parts = parts_for(terms);
      const Index thread = visit.block() * kThreads + threadIdx.x;
      if (thread >= size * parts) return;
      // Neighbouring threads read neighbouring elements.
      const Index index = spread.repeat > 1 ? thread / parts : thread % size;
      const Index part = spread.repeat > 1 ? thread % parts : thread / size;
      const Fold fold = visit.in.operands[operand].fold;
      const Computer<Part> computer(visit);
      double total = neutral(fold);  // A long column gives a thread more terms than a float can sum.
      for (Index term = part; term < terms; term += parts) {
        Registers<Part, 1> registers;
        computer.compute(computer.grid.template of<1>(element_of(spread, index, term)), registers);
        V x = 0;
#pragma unroll
        for (int k = Part::kInputs; k < Part::kInputs + Part::kOutputs; ++k)
          x = k == operand ? registers.x[Part::kStreams + k][0] : x;
        total = folded(fold, total, x);
      }
      if (parts == 1) {
        visit.array(operand)[index] = V(total);
      } else {
        visit.partials()[part * size + index] = total;
      }
    }
  }
};

template <class Action, int kPass = 0, int kWords>
SCRIPTOPTIM_INLINE void for_its_pass(const Visit<kWords>& visit) {
  if constexpr (kPass < Numbers<kForm>::kPasses) {
    if (visit.in.pass != kPass) return for_its_pass<Action, kPass + 1>(visit);
    if (!visit.is_idle()) Action::template run<Elements<kForm, kPass>>(visit);
  }
}

extern "C" __global__ void __launch_bounds__(kThreads) so_pass(SCRIPTOPTIM_ARGUMENT Walk in) {
  for_its_pass<Walking>(Visit<kPointers>(in));
}

extern "C" __global__ void __launch_bounds__(kThreads) so_total(SCRIPTOPTIM_ARGUMENT Walk in) {
  for_its_pass<Totalling>(Visit<0>(in));
}

extern "C" __global__ void __launch_bounds__(kThreads) so_reduce(SCRIPTOPTIM_ARGUMENT Walk in) {
  for_its_pass<Reducing>(Visit<kPointers>(in));
}

// A thread for each element of the array folds its parts.
extern "C" __global__ void __launch_bounds__(kThreads) so_fold(SCRIPTOPTIM_ARGUMENT Walk in) {
  const Visit<0> visit(in);
  const Index size = visit.size(in.operand), index = visit.block() * kThreads + threadIdx.x;
  if (visit.is_idle() || index >= size) return;
  const Fold fold = in.operands[in.operand].fold;
  const double* partials = visit.partials();
  double total = neutral(fold);
  for (Index part = 0, parts = parts_for(visit.count() / size); part < parts; ++part)
    total = folded(fold, total, partials[part * size + index]);
  visit.array(in.operand)[index] = V(total);
}

extern "C" __global__ void __launch_bounds__(kThreads) so_gather(SCRIPTOPTIM_ARGUMENT Cohort in) {
  double total = neutral(in.gather.fold);
  for (Index i = threadIdx.x; i < in.count; i += kThreads)
    total = folded(in.gather.fold, total, in.first[i].facts[in.gather.place]);
  total = block_fold(in.gather.fold, total);
  for (Index i = threadIdx.x; i < in.count; i += kThreads) in.first[i].facts[in.gather.place + 1] = total;
}

}  // namespace scriptoptim::native::cuda

#endif
