// Gathers tensors into as few launches as hold them.
#pragma once

#include <algorithm>
#include <cstring>
#include <iterator>

#include "native/cuda/driver.h"

namespace scriptoptim::native::cuda {

// The width of the rows that threads must keep to, or 0 without codes. Whole blocks need no rows.
inline Index code_width(const Streams& streams, Index count) {
  const Index width = streams.compact ? streams.compact->width : 0;
  return width > 0 && width % kBlock == 0 ? count : width;
}

// `Launch` has `runs`. Its other fields are the caller's to set, before the runs that they are for.
template <class Launch>
class Launcher {
 public:
  Launcher(const Queue& queue, void* function) : queue_(queue), function_(function) {}

  // `present` has a bit for each of the streams whose pointer the kernel takes. `more` ends the run.
  template <class... More>
  void add(unsigned tag, Index count, Index blocks, const Streams& streams, unsigned present,
           const More&... more) {
    Word words[2 + 2 * kMaxStreams + (sizeof(More) + ... + 0) / sizeof(Word)];
    int size = 2;
    words[1] = count;
    for (int s = 0; present >> s; ++s) {
      if (present >> s & 1) words[size++] = reinterpret_cast<Word>(streams.data[s]);
    }
    for (int s = 0; streams.compact && present >> s; ++s) {
      if (present >> s & 1 && is_coded(streams.format[s]))
        words[size++] = reinterpret_cast<Word>(streams.compact->scales[s]);
    }
    ((std::memcpy(words + size, &more, sizeof more), size += sizeof more / sizeof(Word)), ...);
    if (used_ + size > Runs::kWords) flush();
    words[0] = Word(tag) << 32 | blocks_;
    std::copy_n(words, size, launch.runs.words + used_);
    used_ += size;
    blocks_ += blocks;
    ++launch.runs.count;
  }

  void flush() {
    if (blocks_ > 0) queue_.launch(function_, blocks_, &launch);
    if constexpr (requires { launch.partials; }) launch.partials += blocks_;
    launch.runs.count = used_ = blocks_ = 0;
  }

  Launch launch{};

 private:
  const Queue& queue_;
  void* function_;
  int used_ = 0;
  unsigned blocks_ = 0;
};

}  // namespace scriptoptim::native::cuda
