#include "ir/weight_formats.h"

#include "ir/decode.h"

namespace pumice {
namespace {

class MinMaxPacking final : public Packing {
  std::string_view name() const override { return "min-max"; }

  std::array<TensorType, 2> row_types(const WeightFormat& format,
                                      const Expr& length) const override {
    const Expr groups = ceil_div(length, format.group_size);
    return {TensorType{DType::Int32, {groups * format.group_size * format.code_bits / kWordBits}},
            TensorType{DType::BFloat16, {groups, 2}}};
  }

  Field field(const WeightFormat& format, Value codes, const Shape& shape) const override {
    const int per_word = kWordBits / format.code_bits;
    Coordinates at = axes_of(shape);
    const Expr position = at.back();
    at.back() = position / per_word;
    return {reindex(codes, shape, at), position % per_word * format.code_bits};
  }

  Lines lines(const WeightFormat& /*format*/, Value scales) const override {
    const Shape shape = part(scales.shape(), 0, scales.rank() - 1);
    const auto of_pair = [&](int which) {
      return reindex(scales, shape, joined(axes_of(shape), Coordinates{which}));
    };
    return {of_pair(0), of_pair(1)};
  }
};

}  // namespace

WeightFormat min_max_format(int code_bits, int group_size) {
  static const MinMaxPacking packing;
  return {&packing, code_bits, group_size};
}

}  // namespace pumice
