#pragma once

#include <nanobind/nanobind.h>

namespace pumice {

/// Gives Python the Source of a load, and the routine that writes every file.
void define_files(nanobind::module_& module);

}  // namespace pumice
