#pragma once

#include <string>

namespace scriptoptim {

inline std::string utf8(char32_t point) {
  if (point < 0x80) return {static_cast<char>(point)};
  const int more = point < 0x800 ? 1 : point < 0x10000 ? 2 : 3;
  std::string bytes{static_cast<char>(0xff80 >> more | point >> 6 * more)};
  for (int i = more; i-- > 0;) bytes += static_cast<char>(0x80 | (point >> 6 * i & 0x3f));
  return bytes;
}

}  // namespace scriptoptim
