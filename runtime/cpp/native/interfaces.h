// The format boundary. An artifact's own script calls these methods by name, and passes their arguments by
// position. So a method never changes once a format that calls it is released.
#pragma once

#include <mutex>

#include "native/script_object.h"
#include "native/stepper.h"

namespace scriptoptim::native {

struct Mutex : torch::CustomClassHolder, std::mutex {};

// In format 1 the kernel is the engine's lock too.
struct LockingStepper : Stepper {
  using Stepper::Stepper;
  std::mutex mutex;
};

namespace interfaces {

using Self = const c10::IValue&;
using c10::IValue;

// For a method whose first argument is the store.
inline Stepper& reading(Self self, Arguments a) { return held_by<Stepper>(self).read(a[0].toObjectRef()); }

inline IValue gather(Self self, Arguments a) { return reading(self, a).gather(); }

inline IValue sum_of_squares(Self self, Arguments a) {
  auto [total, rest] = held_by<Stepper>(self).sum_of_squares(a[0].toListRef());
  return c10::ivalue::Tuple::create(total, std::move(rest));
}

inline IValue apply(Self self, Arguments a) {
  return reading(self, a).apply(a[1].toListRef(), a[2].toDouble(), a[3].toBool());
}

inline const ScriptType& format1() {
  static const ScriptType type(
      "__torch__.scriptoptim.NativeKernel",
      {
          {"lock", 0,
           [](Self self, Arguments) { return held_by<LockingStepper>(self).mutex.lock(), IValue(); }},
          {"unlock", 0,
           [](Self self, Arguments) { return held_by<LockingStepper>(self).mutex.unlock(), IValue(); }},
          {"gather", 1, gather},
          {"screen", 2,
           [](Self self, Arguments a) -> IValue { return reading(self, a).screen(a[1].toListRef(), false); }},
          {"sum_of_squares", 1, sum_of_squares},
          {"apply", 4, apply},
      });
  return type;
}

inline IValue step_on_gpu(Self self, Arguments a) {
  const auto tensor = [](const IValue& value) { return value.isNone() ? at::Tensor() : value.toTensor(); };
  Request request;
  if (!a[2].isNone()) request.max_grad_norm = a[2].toDouble();
  request.skip_nonfinite = a[3].toBool();
  request.grad_scale = a[4].toDouble();
  Stepper& stepper = reading(self, a);
  if (!a[6].isNone()) {  // The named tuple `OnDevice`.
    const auto& fields = a[6].toTupleRef().elements();
    request.counts_on_device = stepper.counts_on_gpu();
    request.tallied = a[7].toBool();
    for (const IValue& rate : fields[0].toListRef()) request.rates.push_back(tensor(rate));
    request.scale = tensor(fields[1]);
    request.found_inf = tensor(fields[2]);
  }
  return stepper.step_on_gpu(a[1].toListRef(), request, a[5].toBool());
}

// And format 3, which also calls `watch`, `has_moved` and `overlapping`.
inline const ScriptType& format2() {
  static const ScriptType type(
      "__torch__.scriptoptim.NativeKernel2",
      {
          {"gather", 1, gather},
          {"screen", 3,
           [](Self self, Arguments a) -> IValue {
             return reading(self, a).screen(a[1].toListRef(), a[2].toBool());
           }},
          {"sum_of_squares", 1, sum_of_squares},
          {"totals", 3,
           [](Self self, Arguments a) -> IValue {
             auto [totals, rest] = reading(self, a).totals(a[1].toListRef(), a[2].toDouble());
             return c10::ivalue::Tuple::create(std::move(totals), std::move(rest));
           }},
          {"apply", 4,
           [](Self self, Arguments a) -> IValue {
             IValue rest = apply(self, a);
             return c10::ivalue::Tuple::create(held_by<Stepper>(self).stepped(), std::move(rest));
           }},
          {"watch", 1,
           [](Self self, Arguments a) {
             return held_by<Stepper>(self).watch.start(a[0].toListRef()), IValue();
           }},
          {"has_moved", 0,
           [](Self self, Arguments) -> IValue { return held_by<Stepper>(self).watch.has_moved(); }},
          {"overlapping", 0,
           [](Self self, Arguments) -> IValue { return held_by<Stepper>(self).overlapping(); }},
          {"step_on_gpu", 8, step_on_gpu},
          {"norm_on_gpu", 0,
           [](Self self, Arguments) -> IValue { return held_by<Stepper>(self).norm_on_gpu(); }},
          {"settle", 0,
           [](Self self, Arguments) -> IValue {
             const Tally tally = held_by<Stepper>(self).settle();
             return c10::ivalue::Tuple::create(std::int64_t(tally.applied), std::int64_t(tally.skipped),
                                               tally.last_skipped != 0);
           }},
      });
  return type;
}

inline const ScriptType& mutex() {
  static const ScriptType type(
      "__torch__.scriptoptim.NativeMutex",
      {
          {"lock", 0, [](Self self, Arguments) { return held_by<Mutex>(self).lock(), IValue(); }},
          {"unlock", 0, [](Self self, Arguments) { return held_by<Mutex>(self).unlock(), IValue(); }},
      });
  return type;
}

}  // namespace interfaces
}  // namespace scriptoptim::native
