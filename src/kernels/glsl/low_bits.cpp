#include "kernels/glsl/low_bits.h"

#include <algorithm>
#include <bit>

namespace pumice::glsl {
namespace {

constexpr int kWordBits = 32;

bool is(const Scalar& scalar, MapOp op, DType dtype) {
  return scalar.kind == Scalar::Kind::Map && scalar.op == op && scalar.dtype == dtype;
}

const Scalar& input(const Kernel& kernel, const Scalar& scalar, int position) {
  return kernel.scalars[scalar.inputs[position]];
}

}  // namespace

std::optional<BitField> as_bit_field(const Kernel& kernel, const Scalar& scalar) {
  if (!is(scalar, MapOp::Cast, DType::Float32)) return std::nullopt;
  const Scalar& masked = input(kernel, scalar, 0);
  if (!is(masked, MapOp::And, DType::Int32)) return std::nullopt;
  const Scalar& shifted = input(kernel, masked, 0);
  if (!is(shifted, MapOp::ShiftRight, DType::Int32) ||
      input(kernel, masked, 1).kind != Scalar::Kind::Literal ||
      input(kernel, shifted, 1).kind != Scalar::Kind::Index) {
    return std::nullopt;
  }
  const int64_t mask = std::get<int64_t>(input(kernel, masked, 1).literal);
  const auto width = static_cast<int>(std::bit_width(static_cast<uint64_t>(mask)));
  const Expr& shift = input(kernel, shifted, 1).index;
  if (width > 8 || shift.min() < 0 || shift.max() > kWordBits - std::max(width, 1))
    return std::nullopt;
  return BitField{shifted.inputs[0], shift, mask};
}

std::optional<Codes> as_codes(const Kernel& kernel, const Scalar& scalar) {
  if (!is(scalar, MapOp::Add, DType::Float32)) return std::nullopt;
  const Scalar& scaled = input(kernel, scalar, 0);
  if (!is(scaled, MapOp::Mul, DType::Float32)) return std::nullopt;
  const auto field = as_bit_field(kernel, input(kernel, scaled, 0));
  if (!field || input(kernel, scaled, 1).uses(index_id::kLane) ||
      input(kernel, scalar, 1).uses(index_id::kLane)) {
    return std::nullopt;
  }
  for (const int bits : {4, 8}) {
    const Expr place = Expr::index(index_id::kLane, kernel.operand_lanes) % (kWordBits / bits);
    if (field->mask == (1 << bits) - 1 && field->shift == place * bits)
      return Codes{field->word, bits, scaled.inputs[1], scalar.inputs[1]};
  }
  return std::nullopt;
}

}  // namespace pumice::glsl
