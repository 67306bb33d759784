// Reads the script class `Store` (scripted/state/store.py), and keeps what it has read while that holds.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/class_type.h>
#include <ATen/core/ivalue.h>

#include <algorithm>
#include <optional>
#include <string>
#include <vector>

#include "native/memory.h"

namespace scriptoptim::native {

inline int count_names(const char* const* names) {
  int count = 0;
  while (names[count]) ++count;
  return count;
}

struct Slot {
  at::Tensor tensors[kMaxStreams];  // By stream; never a gradient.
  std::int64_t group = 0;
  bool ready = false;  // The state is complete, and no other parameter shares the memory.
  c10::ScalarType dtype = c10::ScalarType::Undefined;
  std::int64_t numel = 0;
  c10::ScalarType dtypes[kMaxStreams] = {};  // What the script has checked.
  std::vector<at::Tensor> scales;            // By stream, if any has codes.
};

struct Group {
  std::vector<double> options;  // In the kernel's order.
  bool complete = true;         // It has all the options that the kernel reads.
  bool maximize = false;
  bool coalesce = true;
  bool stochastic = false;
};

class StoreView {
 public:
  explicit StoreView(const Kernel& kernel) : kernel_(&kernel) {}

  // True if the slots were read anew.
  bool refresh(const c10::ivalue::Object& store) {
    if (revision_ < 0) {  // To find an attribute by its name takes a tenth of a small step.
      revision_slot_ = store.type()->getAttributeSlot("revision");
      options_revision_slot_ = store.type()->getAttributeSlot("options_revision");
    }
    const std::int64_t options_revision = store.getSlot(options_revision_slot_).toInt();
    if (options_revision != options_revision_) read_groups(store);
    options_revision_ = options_revision;
    const std::int64_t revision = store.getSlot(revision_slot_).toInt();
    if (revision == revision_) return false;
    read_slots(store);
    read_groups(store);
    revision_ = revision;
    return true;
  }

  std::vector<Slot> slots;
  std::vector<Group> groups;
  at::Tensor scalars;
  std::vector<std::int64_t> columns;  // Of `scalars`, in the kernel's order.
  bool takes_dense = true;
  std::int64_t first_position = 0;

 private:
  void read_groups(const c10::ivalue::Object& store) {
    groups.clear();
    const c10::IValue all = store.getAttr("options");
    for (const c10::IValue& value : all.toListRef()) {
      const auto options = value.toGenericDict();
      const auto find = [&](const char* name) -> std::optional<double> {
        const auto found = options.find(name);
        return found == options.end() ? std::nullopt : std::optional(found->value().toDouble());
      };
      Group& group = groups.emplace_back();
      for (const char* const* name = kernel_->options; *name; ++name) {
        const std::optional<double> option = find(*name);
        group.complete &= option.has_value();
        group.options.push_back(option.value_or(0));
      }
      group.maximize = find("maximize").value_or(0) != 0;
      group.coalesce = find("coalesce_grad").value_or(1) != 0;
      group.stochastic = find("stochastic_rounding").value_or(0) != 0;
    }
  }

  void read_slots(const c10::ivalue::Object& store) {
    // Traits and Layout are named tuples; these are their fields' places.
    constexpr int kReach = 1, kTakesDense = 2, kScalarNames = 6, kShape = 0, kDtype = 1, kKeys = 3,
                  kDtypes = 4;
    const c10::IValue all_traits = store.getAttr("traits");
    const auto traits = all_traits.toTupleRef().elements().asArrayRef();
    takes_dense = traits[kTakesDense].toBool();
    // Format 1 has a flag there.
    const bool format1 = traits[kReach].isBool();
    const auto names = traits[kScalarNames].toListRef();
    columns.clear();
    for (const char* const* name = kernel_->scalars; *name; ++name) {
      const auto found = std::find(names.begin(), names.end(), c10::IValue(*name));
      TORCH_CHECK(found != names.end(), "the rule uses the scalar '", *name, "', which it does not declare");
      columns.push_back(found - names.begin());
    }
    scalars = store.getAttr("scalars").toTensor();
    if (store.type()->hasAttribute("first_position"))
      first_position = store.getAttr("first_position").toInt();  // Format 3.

    std::vector<c10::IValue> keys{"master_param"};
    for (const char* const* name = kernel_->state; *name; ++name) keys.emplace_back(*name);
    const c10::IValue params = store.getAttr("params"), group_of = store.getAttr("groups"),
                      tied = store.getAttr("tied"), states = store.getAttr("state"),
                      layouts = store.getAttr("layouts");
    slots.assign(params.toListRef().size(), Slot{});
    for (std::size_t i = 0; i < slots.size(); ++i) {
      Slot& slot = slots[i];
      slot.tensors[kParam] = params.toListRef()[i].toTensor();
      slot.group = group_of.toListRef()[i].toInt();
      if (layouts.toListRef()[i].isNone()) continue;
      const auto layout = layouts.toListRef()[i].toTupleRef().elements().asArrayRef();
      slot.ready = !tied.toListRef()[i].toBool();
      slot.dtype = slot.dtypes[kParam] = layout[kDtype].toScalarType();
      slot.numel = c10::multiply_integers(layout[kShape].toIntVector());
      const auto in_use = layout[kKeys].toListRef();
      const auto state = states.toListRef()[i].toGenericDict();
      for (std::size_t k = 0; k < keys.size(); ++k) {
        const std::size_t at = std::find(in_use.begin(), in_use.end(), keys[k]) - in_use.begin();
        if (at == in_use.size()) continue;
        const at::Tensor& tensor = slot.tensors[kMaster + k] = state.at(keys[k]).toTensor();
        const bool wide = c10::isReducedFloatingType(slot.dtype) && tensor.scalar_type() == c10::kFloat;
        const c10::ScalarType dtype = slot.dtypes[kMaster + k] =
            !format1 ? layout[kDtypes].toListRef()[at].toScalarType()
            : wide   ? c10::kFloat
                     : slot.dtype;
        if (!is_coded(stored_format_of(dtype))) continue;
        const c10::IValue key(keys[k].toStringRef() + "_scale");
        slot.ready &= state.contains(key) && std::find(in_use.begin(), in_use.end(), key) == in_use.end();
        slot.scales.resize(kMaxStreams);
        if (slot.ready) slot.scales[kMaster + k] = state.at(key).toTensor();
      }
    }
  }

  const Kernel* kernel_;
  std::size_t revision_slot_ = 0, options_revision_slot_ = 0;
  std::int64_t revision_ = -1;
  std::int64_t options_revision_ = -1;
};

}  // namespace scriptoptim::native
