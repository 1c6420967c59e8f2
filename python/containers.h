// What Python's containers hold, by identity, quickly enough to be compared in every call.
#pragma once

#include <nanobind/nanobind.h>

namespace pumice {

void define_containers(nanobind::module_& module);

}  // namespace pumice
