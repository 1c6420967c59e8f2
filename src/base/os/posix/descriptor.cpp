#include "base/os/descriptor.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

namespace pumice::os {

Descriptor::~Descriptor() {
  if (number_ >= 0) close(number_);
}

Descriptor Descriptor::duplicate(Number number) {
  return Descriptor(fcntl(number, F_DUPFD_CLOEXEC, 0));
}

std::string last_error() { return std::generic_category().message(errno); }

}  // namespace pumice::os
