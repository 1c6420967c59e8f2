#pragma once

#include "base/bytes.h"
#include "base/os/output_file.h"
#include "ir/array.h"

namespace pumice {

bool is_npy(const Bytes& file);
/// Accepts either byte order, and C or Fortran order.
Array read_npy(const Bytes& file);
/// `tensor` must have a dtype that NumPy has, which rules out bfloat16.
void write_npy(os::OutputFile& file, const Tensor& tensor);

}  // namespace pumice
