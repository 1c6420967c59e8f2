// How much a kernel does at given sizes.
#pragma once

#include "compiler/schedule/schedule.h"

namespace pumice {

/// The bytes that it reads and writes.
int64_t bytes_moved(const Kernel& kernel, const Schedule& schedule, const Sizes& sizes);

/// As many flops as take as long as all that it does.
double work_of(const Kernel& kernel, const Schedule& schedule, const Sizes& sizes);

}  // namespace pumice
