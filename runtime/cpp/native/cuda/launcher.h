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

// The pointers of the streams that have a bit in `present`, and then those of their scales.
struct Pointers {
  Pointers(const Streams& streams, unsigned present) {
    for (int s = 0; present >> s; ++s) {
      if (present >> s & 1) words[count++] = reinterpret_cast<Word>(streams.data[s]);
    }
    for (int s = 0; streams.compact && present >> s; ++s) {
      if (present >> s & 1 && is_coded(streams.format[s]))
        words[count++] = reinterpret_cast<Word>(streams.compact->scales[s]);
    }
  }

  Word words[2 * kMaxStreams];
  int count = 0;
};

// `Launch` has `runs`. Its other fields are the caller's to set, before the runs that they are for.
template <class Launch>
class Launcher {
 public:
  Launcher(const Queue& queue, void* function) : queue_(queue), function_(function) {}

  // `parts` follow the run's first word.
  template <class... Parts>
  void add(unsigned tag, Index blocks, const Parts&... parts) {
    if (used_ + (1 + ... + words_in(parts)) > Runs::kWords) flush();
    Word* words = launch.runs.words;
    words[used_++] = Word(tag) << 32 | blocks_;
    ((std::memcpy(words + used_, &parts, words_in(parts) * sizeof(Word)), used_ += words_in(parts)), ...);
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
  static int words_in(const Pointers& pointers) { return pointers.count; }
  static int words_in(const Site&) { return sizeof(Site) / sizeof(Word); }
  static int words_in(Index) { return 1; }

  const Queue& queue_;
  void* function_;
  int used_ = 0;
  unsigned blocks_ = 0;
};

// Runs `prepare` for each of the tasks' indices, from `launch.start`.
template <class Tasks, class IndexOf>
void launch_prepare(const Queue& queue, void* function, Prepare& launch, const Tasks& tasks,
                    IndexOf index_of) {
  for (const auto& task : tasks) {
    launch.indices[launch.count++] = index_of(task);
    if (launch.count < Prepare::kIndices && &task != &tasks.back()) continue;
    queue.launch(function, divided_up(launch.count, kThreads), &launch);
    launch.count = 0;
  }
}

}  // namespace scriptoptim::native::cuda
