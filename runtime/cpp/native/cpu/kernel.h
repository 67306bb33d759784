// All that a generated kernel's file includes.
#pragma once

#include "native/cpu/loop.h"
#include "native/cpu/pass.h"
#include "native/cpu/squares.h"

extern "C" __attribute__((visibility("default"))) const scriptoptim::native::Kernel* scriptoptim_kernel();
