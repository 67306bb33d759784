// The stages of a rule with reductions on a GPU. No sum uses an atomic, so the same input gives the same
// bits.
#pragma once

#if defined(SCRIPTOPTIM_FORMATS) && SCRIPTOPTIM_FORM >= 0

namespace scriptoptim::native::cuda {

extern "C" __global__ void __launch_bounds__(kThreads) so_enter(SCRIPTOPTIM_ARGUMENT Enter in) {
  constexpr int kSiteWords = sizeof(Site) / sizeof(Word);
  if (threadIdx.x != 0) return;
  const Word* run = in.runs.words + blockIdx.x * (1 + kSiteWords + kPointers);
  Record& record = in.records[run[0] >> 32];
  Site site;
  memcpy(&site, run + 1, sizeof site);
  record.site = site;
  for (int i = 0; i < kPointers; ++i) record.pointers[i] = run[1 + kSiteWords + i];
  for (int i = 0; i < kMaxFacts; ++i) record.facts[i] = i < 3 ? site.extents.of[i] : 0;
  record.facts[kDtypeFact] = sizeof(V) == sizeof(double) ? 7 : 6;
  for (int i = 0; i < in.array_count; ++i)
    record.arrays[i] = site.arrays + site.extents.offset(in.array_axes, i, sizeof(V));
  record.partials =
      reinterpret_cast<double*>(site.arrays + site.extents.offset(in.array_axes, in.array_count, sizeof(V)));
}

extern "C" __global__ void __launch_bounds__(kThreads) so_prepare(SCRIPTOPTIM_ARGUMENT Prepare in) {
  const int position = blockIdx.x * kThreads + threadIdx.x;
  if (position >= in.count || (in.start.verdict && in.start.verdict->skip)) return;
  Record& record = in.records[in.indices[position]];
  prepare<SCRIPTOPTIM_FORM>(in.start, record.site.index, in.advances, record.facts, record.coefficients);
}

// What a block knows of its tensor in one pass.
template <class Part>
struct Visit {
  static constexpr unsigned kStreams = Part::kEverRead | Part::kEverWritten;
  static constexpr bool kHasCodes = any_coded(kStreams);

  SCRIPTOPTIM_INLINE Visit(Record& record, unsigned block, const Verdict* verdict)
      : record(record), block(block), extents(record.site.extents), constants(record.coefficients, verdict) {
    Site site = record.site;
    if (!SCRIPTOPTIM_SPARSE || !kStreams) site.rows = nullptr;
    const Index count = extents.count(Part::kAxes);
    grid = {count, site.width(count, true, kHasCodes), site.rows, memory.unpack(record.pointers)};
    memory.position = site.first_position + site.index;
#pragma unroll
    for (int axis = 0; axis < 3; ++axis) lengths.of[axis] = Part::kAxes >> axis & 1 ? extents.of[axis] : 1;
    find_inputs();
  }

  template <int k>
  SCRIPTOPTIM_INLINE V* array() const {
    constexpr int kPlace = Part::kOperands[k].place;
    V* data = reinterpret_cast<V*>(record.arrays[kPlace]);
    __builtin_assume(__isGlobal(data));
    return data;
  }

  // Runs the pass on a unit whose streams are loaded, and which begins at `point`.
  template <int kWidth>
  SCRIPTOPTIM_INLINE void compute(Point point, int count, Registers<Part, kWidth>& registers) const {
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      if (i < count) read_inputs(point, i, registers);
      point.advance<Part::kAxes>(lengths);
    }
    registers.step(constants);
  }

  Record& record;
  const unsigned block;
  const Extents extents;
  const Constants<Part> constants;
  Memory memory;
  Grid grid;
  Point lengths;

 private:
  template <int k = 0>
  SCRIPTOPTIM_INLINE void find_inputs() {
    if constexpr (k < Part::kInputs) inputs_[k] = array<k>(), find_inputs<k + 1>();
  }

  template <int k = 0, int kWidth>
  SCRIPTOPTIM_INLINE void read_inputs(const Point& point, int i, Registers<Part, kWidth>& registers) const {
    if constexpr (k < Part::kInputs) {
      constexpr Axes kOwn = Part::kOperands[k].axes;
      registers.x[Part::kStreams + k][i] = inputs_[k][point.index<kOwn>(lengths)];
      read_inputs<k + 1>(point, i, registers);
    }
  }

  const V* inputs_[Part::kInputs + 1];
};

SCRIPTOPTIM_INLINE V folded_in(Fold fold, V total, V x) {
  return fold == Fold::kSum ? total + x : maximum(total, x);
}

// The actions below run for one operand of one pass.

// Writes streams, fills arrays, and leaves each block's part of the reductions to one number.
template <class Part, int kOperand>
struct Walking {
  static constexpr bool kApplies = kOperand == 0;
  static constexpr int kWidth = pass_width(Visit<Part>::kHasCodes), kEnd = Part::kInputs + Part::kOutputs;

  SCRIPTOPTIM_INLINE void run() {
    begin();
    for_units<Part, kWidth, kWidth == 4 ? 2 : 1, kPassChunk>(visit.memory, visit.grid, visit.block, *this);
    end();
  }

  SCRIPTOPTIM_INLINE void operator()(const Places<kWidth>& places, Registers<Part, kWidth>& registers) {
    Point point{};
    point.locate<Part::kAxes>(places.grad.at, visit.lengths);
    visit.compute(point, places.grad.count, registers);
    registers.store_all(visit.memory, places.own, visit.constants);
    keep(places.grad, registers);
  }

  template <int k = Part::kInputs>
  SCRIPTOPTIM_INLINE void begin() {
    if constexpr (k < kEnd) {
      constexpr Operand kOutput = Part::kOperands[k];
      totals[k] = V(neutral(kOutput.fold));
      begin<k + 1>();
    }
  }

  template <int k = Part::kInputs>
  SCRIPTOPTIM_INLINE void keep(const Place<kWidth>& place, const Registers<Part, kWidth>& registers) {
    if constexpr (k < kEnd) {
      constexpr Operand kOutput = Part::kOperands[k];
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        if (i >= place.count) continue;
        const V x = registers.x[Part::kStreams + k][i];
        if constexpr (kOutput.fold == Fold::kNone) visit.template array<k>()[place.at + i] = x;
        totals[k] = folded_in(kOutput.fold, totals[k], x);
      }
      keep<k + 1>(place, registers);
    }
  }

  template <int k = Part::kInputs>
  SCRIPTOPTIM_INLINE void end() const {
    if constexpr (k < kEnd) {
      constexpr Operand kOutput = Part::kOperands[k];
      if constexpr (!kOutput.axes) {
        const double total = block_fold(kOutput.fold, totals[k]);
        if (threadIdx.x == 0) visit.record.partials[Index(visit.block) * kEnd + k] = total;
      }
      end<k + 1>();
    }
  }

  const Visit<Part>& visit;
  V totals[kEnd + 1];
};

// A block for each tensor folds those parts.
template <class Part, int kOperand>
struct Totalling {
  static constexpr Operand kOutput = Part::kOperands[kOperand];
  static constexpr bool kApplies = kOutput.fold != Fold::kNone && !kOutput.axes;

  SCRIPTOPTIM_INLINE void run() const {
    using Parts = Walking<Part, 0>;
    constexpr Fold kFold = kOutput.fold;
    constexpr int kPlace = kOutput.place;
    const Index blocks = blocks_for(visit.grid.count, visit.grid.width, Parts::kWidth, kPassChunk);
    double total = neutral(kFold);
    for (Index i = threadIdx.x; i < blocks; i += kThreads)
      total = folded(kFold, total, visit.record.partials[i * Parts::kEnd + kOperand]);
    if (blocks > 1) total = block_fold(kFold, total);
    if (threadIdx.x == 0) visit.record.facts[kPlace] = total;
  }

  const Visit<Part>& visit;
};

// A reduction into an array computes its pass again, shared among threads as `Folding` says.
template <class Part, int kOperand>
struct Reducing {
  static constexpr Axes kKept = Part::kOperands[kOperand].axes, kReduced = Part::kAxes & ~kKept;
  static constexpr Fold kFold = Part::kOperands[kOperand].fold;
  static constexpr bool kApplies = kFold != Fold::kNone && kKept;
  static constexpr int kWidth = Folding::unit(Visit<Part>::kHasCodes), kResults = kKept & 4 ? kWidth : 1;

  SCRIPTOPTIM_INLINE void run() const {
    const Folding folding(visit.extents, Part::kAxes, kKept, kWidth);
    const Index thread = Index(visit.block) * kThreads + threadIdx.x;
    if (thread >= Index(folding.lanes) * folding.parts) return;
    // Neighbouring threads read neighbouring units.
    const unsigned lane = kKept & 4 ? unsigned(thread) % folding.lanes : unsigned(thread) / folding.parts;
    const unsigned part = kKept & 4 ? unsigned(thread) / folding.lanes : unsigned(thread) % folding.parts;
    Point unit{};
    unit.locate<kKept>(lane, units());
    double totals[kResults];
    if (kWidth > 1 && visit.grid.aligned && visit.lengths.of[2] % kWidth == 0) {
      add_up<true>(unit, part, folding, totals);
    } else {
      add_up<false>(unit, part, folding, totals);
    }
    const Point point = first_of(unit);
    const Index first = point.index<kKept>(visit.lengths), size = visit.extents.count(kKept);
#pragma unroll
    for (int i = 0; i < kResults; ++i) {
      if (point.of[2] + i >= visit.lengths.of[2]) continue;
      if (folding.parts == 1) {
        visit.template array<kOperand>()[first + i] = V(totals[i]);
      } else {
        visit.record.partials[part * size + first + i] = totals[i];
      }
    }
  }

  SCRIPTOPTIM_INLINE Point units() const {
    return {{visit.lengths.of[0], visit.lengths.of[1], unsigned(divided_up(visit.lengths.of[2], kWidth))}};
  }

  static SCRIPTOPTIM_INLINE Point first_of(const Point& unit) {
    return {{unit.of[0], unit.of[1], unit.of[2] * kWidth}};
  }

  // A long column gives a thread more terms than a float can sum, and most GPUs are slow with doubles. So
  // floats sum a few dozen at a time.
  template <bool kWhole>
  SCRIPTOPTIM_INLINE void add_up(Point unit, unsigned part, const Folding& folding, double* totals) const {
    for (int i = 0; i < kResults; ++i) totals[i] = neutral(kFold);
    for (unsigned left = (folding.terms - part - 1) / folding.parts + 1, term = part; left > 0;) {
      const unsigned few = left < 64 ? left : 64;
      left -= few;
      V sums[kResults];
      for (int i = 0; i < kResults; ++i) sums[i] = V(neutral(kFold));
#pragma unroll(kWhole ? 4 : 1)
      for (unsigned n = 0; n < few; ++n, term += folding.parts) {
        unit.locate<kReduced>(term, units());
        const Point point = first_of(unit);
        const Index at = point.index<Part::kAxes>(visit.lengths);
        const auto places =
            visit.grid.template from<kWidth>(at, at + (visit.lengths.of[2] - point.of[2]), kWhole);
        Registers<Part, kWidth> registers;
        registers.load_all(visit.memory, places);
        visit.compute(point, places.grad.count, registers);
#pragma unroll
        for (int i = 0; i < kWidth; ++i) {
          if (i < places.grad.count)
            sums[i % kResults] =
                folded_in(kFold, sums[i % kResults], registers.x[Part::kStreams + kOperand][i]);
        }
      }
      for (int i = 0; i < kResults; ++i) totals[i] = folded(kFold, totals[i], sums[i]);
    }
  }

  const Visit<Part>& visit;
};

// A thread for each element of the array folds its parts.
template <class Part, int kOperand>
struct Finishing {
  using Parts = Reducing<Part, kOperand>;
  static constexpr bool kApplies = Parts::kApplies;

  SCRIPTOPTIM_INLINE void run() const {
    const Index size = visit.extents.count(Parts::kKept), index = Index(visit.block) * kThreads + threadIdx.x;
    if (index >= size) return;
    const unsigned parts = Folding(visit.extents, Part::kAxes, Parts::kKept, Parts::kWidth).parts;
    const double* partials = visit.record.partials + index;
    double total = neutral(Parts::kFold);
#pragma unroll 16
    for (unsigned part = 0; part < parts; ++part) total = folded(Parts::kFold, total, partials[part * size]);
    visit.template array<kOperand>()[index] = V(total);
  }

  const Visit<Part>& visit;
};

// Turns the launch's pass and operand into constants, so that each action is compiled for just what it needs.
template <template <class, int> class Action, int kPass = 0, int kOperand = 0>
SCRIPTOPTIM_INLINE void dispatch(const Walk& in, Record& record, unsigned block) {
  if constexpr (kOperand == kMaxOperands) {
    dispatch<Action, kPass + 1>(in, record, block);
  } else if constexpr (kPass < Numbers<SCRIPTOPTIM_FORM>::kPasses) {
    using Part = Elements<SCRIPTOPTIM_FORM, kPass>;
    if constexpr (Action<Part, kOperand>::kApplies) {
      if (in.pass == kPass && in.operand == kOperand) {
        const Visit<Part> visit(record, block, in.verdict);
        return Action<Part, kOperand>{visit}.run();
      }
    }
    dispatch<Action, kPass, kOperand + 1>(in, record, block);
  }
}

template <template <class, int> class Action>
SCRIPTOPTIM_INLINE void walk(const Walk& in) {
  const Word run = *find_run(in.runs, 1);
  Record& record = in.records[run >> 32];
  if ((in.verdict && in.verdict->skip) || !(record.coefficients.passes >> in.pass & 1)) return;
  dispatch<Action>(in, record, blockIdx.x - unsigned(run));
}

extern "C" __global__ void __launch_bounds__(kThreads, 2) so_pass(SCRIPTOPTIM_ARGUMENT Walk in) {
  walk<Walking>(in);
}

extern "C" __global__ void __launch_bounds__(kThreads) so_total(SCRIPTOPTIM_ARGUMENT Walk in) {
  walk<Totalling>(in);
}

extern "C" __global__ void __launch_bounds__(kThreads) so_reduce(SCRIPTOPTIM_ARGUMENT Walk in) {
  walk<Reducing>(in);
}

extern "C" __global__ void __launch_bounds__(kThreads) so_finish(SCRIPTOPTIM_ARGUMENT Walk in) {
  walk<Finishing>(in);
}

extern "C" __global__ void __launch_bounds__(kThreads) so_gather(SCRIPTOPTIM_ARGUMENT Cohort in) {
  __shared__ double of_all;
  double total = neutral(in.gather.fold);
  for (Index i = threadIdx.x; i < in.count; i += kThreads)
    total = folded(in.gather.fold, total, in.first[i].facts[in.gather.place]);
  total = block_fold(in.gather.fold, total);
  if (threadIdx.x == 0) of_all = total;
  __syncthreads();
  for (Index i = threadIdx.x; i < in.count; i += kThreads) in.first[i].facts[in.gather.place + 1] = of_all;
}

}  // namespace scriptoptim::native::cuda

#endif
