// What every function of c_api.h does: it opens the handle, and turns an exception into a status.
#pragma once

#include <cstdio>

#include "embed/c_arguments.h"
#include "job/health.h"

struct scriptoptim_optimizer : scriptoptim::Optimizer {
  using Optimizer::step_evaluating;

  // Or nobody would see the result of a step.
  void check_bound() const {
    if (is_bound() || has_shown_params) return;
    throw scriptoptim::Error(
        "the parameters are still the file's own copy; call scriptoptim_bind or scriptoptim_resume first");
  }

  // A job that has been trained here is written only if the runner would write it.
  void check_health(const std::string& path) const {
    if (health)
      scriptoptim::with_plain_errors([&] { health->check(module()); }, "cannot write " + path + ": ");
  }

  bool has_shown_params = false;
  std::string loaded_from = "";
  std::optional<scriptoptim::Health> health = std::nullopt;
};

namespace scriptoptim::from_c {

// A fixed buffer, so that running out of memory can be told too.
inline thread_local char last_error[2048];

template <typename Action>
scriptoptim_status guarded(const Action& action) noexcept {
  const auto note = [](const char* text) { std::snprintf(last_error, sizeof last_error, "%s", text); };
  try {
    try {
      action();
      return SCRIPTOPTIM_OK;
    } catch (const std::exception& error) {
      note(message_of(error).c_str());
    }
  } catch (const std::bad_alloc&) {
    note("out of memory");
  } catch (...) {
    note("an exception of an unknown type");
  }
  return SCRIPTOPTIM_ERROR;
}

template <typename Action>
scriptoptim_status with(scriptoptim_optimizer* optimizer, const Action& action) noexcept {
  return guarded([&] { action(*static_cast<Optimizer*>(given(optimizer, "the optimizer"))); });
}

}  // namespace scriptoptim::from_c
