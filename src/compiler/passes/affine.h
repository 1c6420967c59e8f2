// Quantised graphs spell their tensors out in arithmetic on integers.
#pragma once

#include <optional>

#include "ir/value.h"

namespace pumice::passes {

/// `(integers - zero) * factors...`, all in one shape. Only the integers are stored in that shape.
struct Affine {
  Value integers;  // of one byte
  /// They are said to lie within so many bits, from `least` up.
  int bits;
  int64_t least;
  Values zero;  // at most one
  Values factors;
};

std::optional<Affine> find_affine(Value x);

/// Which input of a map or a view is not merely a scale: the first, or the larger factor.
int main_input(const Graph& graph, const Node& node);

/// Whether `x` is made from integers.
bool has_whole_values(Value x);

/// `x` as [leading..., groups] of `dtype`, if it is the same all through each group of `size` along
/// its last axis.
std::optional<Value> for_each_group(Value x, int64_t size, DType dtype = DType::Float32);

}  // namespace pumice::passes
