#include "ir/encode.h"

#include <bit>

#include "ir/decode.h"
#include "ir/weight_formats.h"

namespace pumice {
namespace {

Values planes_of(const prim::Encode& how, const Values& inputs,
                 const std::vector<TensorType>& types) {
  const Extents offsets = plane_offsets(types);
  const Value bytes = add_node(how, {DType::UInt8, {offsets.back()}}, inputs);
  Values planes;
  for (size_t i = 0; i < types.size(); ++i)
    planes.push_back(
        add_node(prim::Encode{prim::Encode::Kind::Plane, {}, offsets[i]}, types[i], {bytes}));
  return planes;
}

}  // namespace

Value column_scales(const Values& matrices, Value input_sizes) {
  return add_node(prim::Encode{prim::Encode::Kind::ColumnScales},
                  {DType::BFloat16, input_sizes.shape()}, joined(Values{input_sizes}, matrices));
}

Values round_weights(Value weights, const WeightFormat& format,
                     std::optional<Value> column_scales) {
  Values inputs{weights};
  if (column_scales) inputs.push_back(*column_scales);
  return planes_of({prim::Encode::Kind::Round, format}, inputs,
                   coded_types(format, weights.shape()));
}

Value restore_weights(Value rounded, std::optional<Value> column_scales, bool is_transposed) {
  if (column_scales) rounded = rounded * cast(*column_scales, rounded.dtype());
  return is_transposed ? transpose(rounded, rounded.rank() - 2, rounded.rank() - 1) : rounded;
}

Values pack_codes(Value integers, const WeightFormat& format, int64_t least) {
  return planes_of({prim::Encode::Kind::Pack, format, least}, {integers},
                   part(coded_types(format, integers.shape()), 0, format.code_planes()));
}

Value decode_blocks(Value bytes, const WeightFormat& format, DType dtype) {
  const BlockType& type = *block_type_of(format);
  Shape shape = bytes.shape();
  shape.back() = shape.back() / type.bytes * type.weights;
  return decode(
      {format},
      planes_of({prim::Encode::Kind::Unblock, format}, {bytes}, coded_types(format, shape)),
      {dtype, shape});
}

Value bounded(Value integers, int64_t least, int64_t most) {
  constexpr int64_t kMostCodes = 64;
  if (!integers.node().is_constant || size_of(integers.dtype()) != 1 || least < INT8_MIN ||
      most > UINT8_MAX || most < least || most - least >= kMostCodes)
    return integers;
  const int bits = std::max<int>(std::bit_width(static_cast<uint64_t>(most - least)), 4);
  return add_node(prim::Encode{prim::Encode::Kind::Bounded, {.code_bits = bits}, least},
                  integers.type(), {integers});
}

Extents plane_offsets(const std::vector<TensorType>& types) {
  constexpr int64_t kAlignment = 64;
  Extents offsets{0};
  for (const TensorType& type : types)
    offsets.push_back(offsets.back() + round_up(type.nbytes().offset(), kAlignment));
  return offsets;
}

}  // namespace pumice
