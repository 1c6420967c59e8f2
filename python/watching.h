// Watches Python's containers and calls, where Python itself would be too slow to.
#pragma once

#include <nanobind/nanobind.h>

namespace pumice {

void define_watching(nanobind::module_& module);

}  // namespace pumice
