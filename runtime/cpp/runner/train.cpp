#include "runner/train.h"

#include <stdexcept>

namespace scriptoptim {

int train(const std::vector<std::string>&) { throw std::runtime_error("this build cannot train"); }

}  // namespace scriptoptim
