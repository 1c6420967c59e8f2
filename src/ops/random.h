#pragma once

#include "ir/value.h"

namespace pumice::ops {

/// An int64 of 64 random bits for each element, new in each call and for each tensor.
Value random_bits(Graph& graph, const Shape& shape);
/// From 0 up to 1, with all the digits of `dtype`.
Value uniform(Graph& graph, const Shape& shape, DType dtype);
/// Keeps each element of `x` with probability 1 - `p`, and scales it up. Also gives the mask.
Values dropout(Value x, double p);

}  // namespace pumice::ops
