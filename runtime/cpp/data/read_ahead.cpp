#include "data/read_ahead.h"

#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <cstdint>
#include <utility>

namespace scriptoptim {

bool ReadAhead::is_due() {
  // Rows that were asked for make no faults, so only a batch without it shows whether it is still needed.
  constexpr int kBatchesAfterAFault = 200;
  rusage usage{};
  ::getrusage(RUSAGE_THREAD, &usage);
  const long before = std::exchange(faults_, usage.ru_majflt);
  if (before >= 0 && before != faults_) batches_left_ = kBatchesAfterAFault;
  return batches_left_ > 0 && batches_left_-- > 0;
}

void ReadAhead::ask_for(std::string_view bytes) {
  static const auto page = static_cast<uintptr_t>(::sysconf(_SC_PAGESIZE));
  const auto start = reinterpret_cast<uintptr_t>(bytes.data());
  if (!bytes.empty())
    ::madvise(reinterpret_cast<void*>(start - start % page), bytes.size() + start % page, MADV_WILLNEED);
}

}  // namespace scriptoptim
