#include "ir/weight_formats.h"

#include <algorithm>

#include "ir/decode.h"
#include "ir/fitted_scales.h"

namespace pumice {
namespace {

constexpr int kSuperblock = 256;

Value of_pair(Value pairs, int which) {
  return cast(select(pairs, pairs.rank() - 1, which), DType::Float32);
}

Packing::Lines around_middle(const WeightFormat& format, Value step) {
  return {step, step * -(1 << (format.code_bits - 1))};
}

// Each group's own factor, times that of its superblock.
Value times_outer(Value inner, Value outer) {
  const Shape runs = joined(outer.shape(), Shape{inner.shape(-1) / outer.shape(-1)});
  return reshape(reshape(inner, runs) * unsqueeze(outer, outer.rank()), inner.shape());
}

class StepAndBase final : public Packing {
  std::vector<TensorType> row_types(const WeightFormat& format, const Expr& groups) const override {
    return {{format.scale_dtype, {groups, 2}}};
  }

  Lines lines(const WeightFormat& /*format*/, const Values& scales) const override {
    return {of_pair(scales[0], 0), of_pair(scales[0], 1)};
  }
};

class Centred final : public Packing {
  std::vector<TensorType> row_types(const WeightFormat& format, const Expr& groups) const override {
    return {{format.scale_dtype, {groups}}};
  }

  Lines lines(const WeightFormat& format, const Values& scales) const override {
    return around_middle(format, cast(scales[0], DType::Float32));
  }
};

class Fitted final : public Packing {
  std::vector<TensorType> row_types(const WeightFormat& /*format*/,
                                    const Expr& groups) const override {
    return {{DType::Int16, {groups}}};
  }

  Lines lines(const WeightFormat& format, const Values& scales) const override {
    constexpr int kZeros = 1 << fitted::kZeroBits;
    const Value bits = cast(scales[0], DType::Int32);
    const Value moved =
        map(MapOp::ShiftLeft, bits & (0x10000 - kZeros), fitted::kStepShift - fitted::kZeroBits);
    const Value step = reinterpret(moved + fitted::kLeastStep, DType::Float32);
    const Value zero = cast(bits & (kZeros - 1), DType::Float32);
    return {step, zero * (-(1 << format.code_bits) / double{kZeros}) * step};
  }
};

// Q4_K and Q5_K. The six bits of each small factor get a byte.
class TwoLevels final : public Packing {
  std::vector<TensorType> row_types(const WeightFormat& format, const Expr& groups) const override {
    return {{DType::UInt8, {groups, 2}},
            {format.scale_dtype, {groups * format.group_size / kSuperblock, 2}}};
  }

  Lines lines(const WeightFormat& /*format*/, const Values& scales) const override {
    return {times_outer(of_pair(scales[0], 0), of_pair(scales[1], 0)),
            times_outer(of_pair(scales[0], 1), -of_pair(scales[1], 1))};
  }
};

// Q6_K.
class CentredTwoLevels final : public Packing {
  std::vector<TensorType> row_types(const WeightFormat& format, const Expr& groups) const override {
    return {{DType::Int8, {groups}},
            {format.scale_dtype, {groups * format.group_size / kSuperblock}}};
  }

  Lines lines(const WeightFormat& format, const Values& scales) const override {
    return around_middle(
        format, times_outer(cast(scales[0], DType::Float32), cast(scales[1], DType::Float32)));
  }
};

template <typename Kind>
WeightFormat format_of(int code_bits, int group_size, DType dtype) {
  static const Kind packing;
  return {&packing, code_bits, group_size, dtype};
}

}  // namespace

WeightFormat step_and_base_format(int code_bits, int group_size, DType dtype) {
  return format_of<StepAndBase>(code_bits, group_size, dtype);
}

WeightFormat centred_format(int code_bits, int group_size, DType dtype) {
  return format_of<Centred>(code_bits, group_size, dtype);
}

WeightFormat fitted_format(int code_bits, int group_size) {
  return format_of<Fitted>(code_bits, group_size, DType::Int16);
}

std::span<const BlockType> block_types() {
  constexpr DType kHalf = DType::Float16;
  static const std::array kTypes{
      BlockType{"Q4_0", 32, 18, centred_format(4, 32, kHalf)},
      BlockType{"Q4_1", 32, 20, step_and_base_format(4, 32, kHalf)},
      BlockType{"Q5_0", 32, 22, centred_format(5, 32, kHalf)},
      BlockType{"Q5_1", 32, 24, step_and_base_format(5, 32, kHalf)},
      BlockType{"Q8_0", 32, 34, centred_format(8, 32, kHalf)},
      BlockType{"Q4_K", kSuperblock, 144, format_of<TwoLevels>(4, 32, kHalf)},
      BlockType{"Q5_K", kSuperblock, 176, format_of<TwoLevels>(5, 32, kHalf)},
      BlockType{"Q6_K", kSuperblock, 210, format_of<CentredTwoLevels>(6, 16, kHalf)}};
  return kTypes;
}

const BlockType* block_type_of(const WeightFormat& format) {
  const auto found = std::ranges::find(block_types(), format, &BlockType::format);
  return found == block_types().end() ? nullptr : &*found;
}

std::string to_string(const WeightFormat& format) {
  if (const BlockType* type = block_type_of(format)) return std::string(type->name);
  return fmt::format("int{} in groups of {}", format.code_bits, format.group_size);
}

}  // namespace pumice
