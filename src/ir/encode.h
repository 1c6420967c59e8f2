// Makes the inputs of a Decode from constants, at load. The last axis is always along a row.
#pragma once

#include <optional>

#include "ir/value.h"

namespace pumice {

/// bfloat16 [length], from 1/128 to 1: what to divide the columns of `matrices` by before they are
/// rounded, and so to multiply their common input by. `input_sizes` is how large each element of
/// that is likely to be.
Value column_scales(const Values& matrices, Value input_sizes);

/// The planes of the nearest weights in `format`, which is fitted, or a step and a base of
/// bfloat16.
Values round_weights(Value weights, const WeightFormat& format,
                     std::optional<Value> column_scales = {});

/// What stands in for a tensor of the model: `rounded`, times its column scales, with the last two
/// axes swapped back if they were.
Value restore_weights(Value rounded, std::optional<Value> column_scales, bool is_transposed);

/// The planes of the codes alone, for integers of one byte of which `least` is code 0. It is an
/// error at load if one has no code.
Values pack_codes(Value integers, const WeightFormat& format, int64_t least);

/// Weights of `dtype` from the bytes of ggml's blocks, whose type has `format`.
Value decode_blocks(Value bytes, const WeightFormat& format, DType dtype);

/// `integers` as they are. If they are a constant, this notes that they are said to lie within
/// these bounds, and so may be stored in fewer bits.
Value bounded(Value integers, int64_t least, int64_t most);

/// Where each of these planes starts in the bytes that an Encode gives, and then where those end.
Extents plane_offsets(const std::vector<TensorType>& types);

}  // namespace pumice
