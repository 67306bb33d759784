#pragma once

#include <string_view>

namespace scriptoptim {

// Shuffled rows that are not in the page cache would come one fault at a time, each with neighbours that
// nobody wants. Asking for a batch's rows first has them read exactly, and side by side. That costs a system
// call for each row, so it is done only while the disk is being waited for.
class ReadAhead {
 public:
  // Call it once for each batch.
  bool is_due();
  static void ask_for(std::string_view bytes);

 private:
  long faults_ = -1;
  int batches_left_ = 0;
};

}  // namespace scriptoptim
