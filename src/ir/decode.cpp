#include "ir/decode.h"

namespace pumice {
namespace {

int low_bits(const WeightFormat& format) { return format.code_bits - format.high_bits(); }

Value shifted_down(Value words, const Expr& bits) {
  return map(MapOp::ShiftRight, words, iota(*words.graph, words.shape(), bits, DType::Int32));
}

// For each weight, the word that has its code.
Value words_of(const WeightFormat& format, const Values& planes, const Shape& shape) {
  constexpr int kEachByte = 0x01010101;
  const Expr position = axes_of(shape).back();
  const auto word_in = [&](Value plane, int bits) {
    Coordinates at = axes_of(shape);
    at.back() = position / (kWordBits / bits);
    return reindex(plane, shape, at);
  };
  const Value low = word_in(planes[0], low_bits(format));
  const int bits = format.high_bits();
  if (bits == 0) return low;
  const Expr half = position % kCodesInRun / 4 * 4;
  const Expr run = position / kCodesInRun % (4 / bits);
  const Value high =
      shifted_down(word_in(planes[1], bits), half + run * bits) & kEachByte * ((1 << bits) - 1);
  return (shifted_down(low, half) & kEachByte * 15) | map(MapOp::ShiftLeft, high, 4);
}

}  // namespace

bool is_possible(const WeightFormat& format) {
  return format.packing && format.code_bits >= 4 && format.code_bits <= 8 &&
         format.code_bits != 7 && format.group_size > 0 && format.group_size % kCodesInRun == 0;
}

std::vector<TensorType> coded_types(const WeightFormat& format, const Shape& shape) {
  const Expr groups = ceil_div(shape.back(), format.group_size);
  std::vector<TensorType> types;
  for (const int bits : {low_bits(format), format.high_bits()}) {
    if (bits > 0)
      types.push_back({DType::Int32, {ceil_div(groups * format.group_size * bits, kWordBits)}});
  }
  types = joined(types, format.packing->row_types(format, groups));
  const Shape leading(shape.begin(), shape.end() - 1);
  for (TensorType& type : types) type.shape = joined(leading, type.shape);
  return types;
}

Value decode(const prim::Decode& how, const Values& planes, const TensorType& type) {
  return add_node(how, type, planes);
}

Decoding define_decoding(const WeightFormat& format, const Shape& shape) {
  Decoding decoding{};
  Graph& graph = decoding.graph;
  Values planes;
  for (const TensorType& type : coded_types(format, shape)) {
    decoding.inputs.push_back(graph.add(prim::Input{static_cast<int>(planes.size())}, type, {}));
    planes.push_back({&graph, decoding.inputs.back()});
  }

  const Value word = words_of(format, planes, shape);
  decoding.word = word.id;
  decoding.field_bits = format.code_bits == 4 ? 4 : 8;
  decoding.shift = shift_of_field(axes_of(shape).back(), decoding.field_bits);
  const Value code =
      cast(shifted_down(word, decoding.shift) & ((1 << decoding.field_bits) - 1), DType::Float32);
  decoding.code = code.id;

  const Packing::Lines lines =
      format.packing->lines(format, {planes.begin() + format.code_planes(), planes.end()});
  Coordinates group = axes_of(shape);
  group.back() = group.back() / format.group_size;
  const Value step = reindex(lines.step, shape, group);
  const Value base = reindex(lines.base, shape, group);
  decoding.step = step.id;
  decoding.base = base.id;
  decoding.weight = (code * step + base).id;
  return decoding;
}

}  // namespace pumice
