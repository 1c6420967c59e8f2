#pragma once

#include <span>
#include <string>

#include "ir/primitives.h"

namespace pumice {

/// Scales of `dtype` [groups, 2]: a step and a base.
WeightFormat step_and_base_format(int code_bits, int group_size, DType dtype);
/// A step of `dtype` [groups]. The middle code stands for 0.
WeightFormat centred_format(int code_bits, int group_size, DType dtype);
/// One int16 [groups], which fitted_scales.h explains.
WeightFormat fitted_format(int code_bits, int group_size);

/// One of ggml's types, which keep the codes and scales of each run of weights together.
struct BlockType {
  std::string_view name;
  int weights;
  int bytes;
  /// It has the very same numbers, in planes.
  WeightFormat format;
};

std::span<const BlockType> block_types();
/// Null if no type has that format.
const BlockType* block_type_of(const WeightFormat& format);

/// For users: "Q4_K", or "int5 in groups of 32".
std::string to_string(const WeightFormat& format);

}  // namespace pumice
