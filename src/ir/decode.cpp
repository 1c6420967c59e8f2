#include "ir/decode.h"

namespace pumice {

std::array<TensorType, 2> coded_types(const WeightFormat& format, const Shape& shape) {
  const Shape leading(shape.begin(), shape.end() - 1);
  std::array<TensorType, 2> types = format.packing->row_types(format, shape.back());
  for (TensorType& type : types) type.shape = joined(leading, type.shape);
  return types;
}

Value decode(const prim::Decode& how, Value codes, Value scales, const Shape& shape) {
  return add_node(how, {DType::Float32, shape}, {codes, scales});
}

Decoding define_decoding(const WeightFormat& format, const Shape& shape) {
  Decoding decoding{};
  Graph& graph = decoding.graph;
  const std::array<TensorType, 2> types = coded_types(format, shape);
  for (const int i : {0, 1}) decoding.inputs[i] = graph.add(prim::Input{i}, types[i], {});

  const auto [word, shift] = format.packing->field(format, {&graph, decoding.inputs[0]}, shape);
  const Value shifted = map(MapOp::ShiftRight, word, iota(graph, shape, shift, DType::Int32));
  const Value code = cast(shifted & format.largest_code(), DType::Float32);
  decoding.word = word.id;
  decoding.shift = shift;
  decoding.code = code.id;

  const Packing::Lines lines = format.packing->lines(format, {&graph, decoding.inputs[1]});
  Coordinates group = axes_of(shape);
  group.back() = group.back() / format.group_size;
  const Value step = cast(reindex(lines.step, shape, group), DType::Float32);
  const Value base = cast(reindex(lines.base, shape, group), DType::Float32);
  decoding.step = step.id;
  decoding.base = base.id;
  decoding.weight = (code * step + base).id;
  return decoding;
}

}  // namespace pumice
