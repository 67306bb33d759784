#pragma once

#include <cstddef>

namespace scriptoptim::server {

// From now on, CPU tensors reuse the memory of earlier ones, of which at most `idle_bytes` wait unused.
//
// Every request needs the same buffers. Mapped afresh each time, their page faults cost more than the step.
// Left to glibc's heap they are never reused, since an aligned block does not fit the hole that its like has
// left.
void pool_buffers(size_t idle_bytes);

}  // namespace scriptoptim::server
