#include "base/os/descriptor.h"

#include <unistd.h>

#include <system_error>

namespace pumice::os {

Descriptor::~Descriptor() {
  if (number_ >= 0) close(number_);
}

std::string last_error() { return std::generic_category().message(errno); }

}  // namespace pumice::os
