#include "server/serve.h"

#include <stdexcept>

namespace scriptoptim {

int serve(const std::vector<std::string>&) { throw std::runtime_error("this build cannot serve"); }

}  // namespace scriptoptim
