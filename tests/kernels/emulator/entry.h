#pragma once

// A kernel, as the emulated driver finds it in a module.
struct Entry {
  void (*launch)(unsigned blocks, unsigned threads, const void* argument);
  unsigned long argument_size;
};
