// Follows the kernels' source, and exports them.
#pragma once

#include "entry.h"

#define EXPORT(name, Argument, barriers)                                                                \
  extern "C" const Entry entry_##name{                                                                  \
      emulator::launch<scriptoptim::native::cuda::Argument, scriptoptim::native::cuda::name, barriers>, \
      sizeof(scriptoptim::native::cuda::Argument)};

#if SCRIPTOPTIM_FORMATS >> 48
EXPORT(so_refine, Refine, false)
EXPORT(so_pass, Walk, true)
EXPORT(so_total, Walk, true)
EXPORT(so_reduce, Walk, false)
EXPORT(so_fold, Walk, false)
EXPORT(so_gather, Cohort, true)
#elif defined(SCRIPTOPTIM_FORMATS)
EXPORT(so_update, Update, false)
EXPORT(so_rows, Rows, false)
#else
EXPORT(so_square, Square, true)
EXPORT(so_judge, Judge, true)
EXPORT(so_prepare, Prepare, false)
#endif
