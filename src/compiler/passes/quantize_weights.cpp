// Encodes weights in `min_max_format`. The encoding is itself primitives, which are folded at load.
#include <algorithm>
#include <limits>
#include <map>

#include "compiler/passes/passes.h"
#include "compiler/passes/rewrite.h"
#include "ir/decode.h"

namespace pumice::passes {
namespace {

// The inputs of a Decode.
struct Encoded {
  Value codes;
  Value scales;
};

Encoded encode_rows(Value matrix, const WeightFormat& format) {
  Graph& graph = *matrix.graph;
  const Expr rows = matrix.shape(0);
  const Expr length = matrix.shape(1);
  const Shape grouped{rows, ceil_div(length, format.group_size), format.group_size};
  const Coordinates at = axes_of(grouped);
  // A last group that is short repeats its last weight.
  const Value groups =
      cast(reindex(matrix, grouped, {at[0], min(at[1] * format.group_size + at[2], length - 1)}),
           DType::Float32);
  const double largest_code = format.largest_code();
  const Value base = cast(reduce(ReduceOp::Min, groups, {2}), DType::BFloat16);
  const Value range = reduce(ReduceOp::Max, groups, {2}) - cast(base, DType::Float32);
  const Value step = cast(abs(range) / largest_code, DType::BFloat16);
  const Value divisor = maximum(cast(step, DType::Float32), std::numeric_limits<float>::min());
  const Value nearest = map(MapOp::Round, (groups - cast(base, DType::Float32)) / divisor);
  const Value codes = cast(minimum(maximum(nearest, 0), largest_code), DType::Int32);

  const int per_word = kWordBits / format.code_bits;
  const Value by_word = reshape(codes, {rows, grouped[1] * format.group_size / per_word, per_word});
  Value words = select(by_word, 2, 0);
  for (int i = 1; i < per_word; ++i) {
    const Value shift = full(graph, {}, int64_t{i} * format.code_bits, DType::Int32);
    words = words | map(MapOp::ShiftLeft, select(by_word, 2, i), shift);
  }
  return {words, concat({step, base}, 2)};
}

// A few rows at a time, so that the float32 values in between take little memory, and are folded
// even where padding makes short rows many times as long.
Encoded encode(Value matrix, const WeightFormat& format) {
  constexpr int64_t kMostElements = int64_t{1} << 23;
  const int64_t stored = (*matrix.graph)[matrix.graph->base_of(matrix.id)].type.size().offset();
  const int64_t padded = round_up(matrix.shape(1).offset(), format.group_size);
  const int64_t most_rows = std::clamp(stored, kAlwaysFoldedElements, kMostElements) / padded;
  const int64_t rows = matrix.shape(0).offset();
  const int64_t step = ceil_div(rows, ceil_div(rows, std::max<int64_t>(most_rows, 1)));
  Values codes;
  Values scales;
  for (int64_t start = 0; start < rows; start += step) {
    const Encoded part = encode_rows(slice(matrix, 0, start, std::min(step, rows - start)), format);
    codes.push_back(part.codes);
    scales.push_back(part.scales);
  }
  return {concat(codes, 0), concat(scales, 0)};
}

class Quantizer {
 public:
  Quantizer(const Settings& settings, bool in_kernels)
      : settings_(settings), in_kernels_(in_kernels) {}

  Value operator()(const Site& site) {
    if (!settings_.quantizes(site.node)) return site.unchanged();
    const bool is_product = site.node.is<prim::Matmul>();
    const Value weights = site.inputs[is_product ? 1 : 0];
    if (!weights.node().is_constant || weights.rank() != 2) return site.unchanged();
    const Value matrix = is_product ? transpose(weights, 0, 1) : weights;
    const bool in_kernel = in_kernels_ && site.on_gpu();
    const auto [codes, scales] = encoding_of(matrix);
    Value decoded = decode({settings_.weight_format, in_kernel}, codes, scales, matrix.shape());
    // Kernels compute in float32 whatever the dtype, so they are spared the rounding.
    if (!in_kernel) decoded = cast(decoded, weights.dtype());
    Values inputs = site.inputs;
    inputs[is_product ? 1 : 0] = is_product ? transpose(decoded, 0, 1) : decoded;
    const DType dtype = site.node.type.dtype;
    return cast(add_node(site.node.primitive,
                         {is_product ? dtype : decoded.dtype(), site.node.type.shape}, inputs),
                dtype);
  }

 private:
  // A table that is also the last layer's weight is encoded once.
  Encoded encoding_of(Value matrix) {
    const NodeId base = matrix.graph->base_of(matrix.id);
    const IndexMap map = matrix.graph->view_of_base(matrix.id);
    for (auto [known, end] = known_.equal_range(base); known != end; ++known) {
      const auto& [other, encoded] = known->second;
      if (other.shape() == matrix.shape() && matrix.graph->view_of_base(other.id) == map)
        return encoded;
    }
    const Encoded encoded = encode(matrix, settings_.weight_format);
    known_.emplace(base, std::pair{matrix, encoded});
    return encoded;
  }

  const Settings& settings_;
  bool in_kernels_;
  std::multimap<NodeId, std::pair<Value, Encoded>> known_;
};

}  // namespace

bool Settings::quantizes(const Node& node) const {
  const auto is_chosen = [&](int op) { return quantized_ops.contains(op); };
  return node.is<prim::Matmul, prim::Gather>() && node.computes() && is_floating(node.type.dtype) &&
         node.type.dtype != DType::Float64 && std::ranges::any_of(node.origin.ops, is_chosen);
}

Graph quantize_weights(const Graph& graph, const Settings& settings, bool in_kernels) {
  return rewrite(graph, Quantizer(settings, in_kernels));
}

Graph quantize_outer_products(const Graph& graph, Settings settings) {
  std::set<int> ops;
  for (NodeId id = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    if (node.is<prim::Matmul>() && node.origin.unit == Unit::Gpu && settings.quantizes(node) &&
        graph[node.inputs[0]].type.shape.back() == 1)
      ops.insert(node.origin.ops.begin(), node.origin.ops.end());
  }
  if (ops.empty()) return graph;
  settings.quantized_ops = std::move(ops);
  return quantize_weights(graph, settings, false);
}

}  // namespace pumice::passes
