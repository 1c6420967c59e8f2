// Each group of a weight's row becomes unsigned codes, with a step and a base in bfloat16:
// weight = code * step + base. docs/llm.md describes the format.
#include <algorithm>
#include <cmath>
#include <limits>
#include <map>

#include "backends/cpu/blocks.h"
#include "compiler/passes/passes.h"
#include "compiler/passes/rewrite.h"

namespace pumice::passes {
namespace {

constexpr int kWordBits = 32;

// Both are constants, with the rows of the matrix that they stand for.
struct Encoded {
  Value words;  // [rows, words]: the first code is in the lowest bits
  Value lines;  // [rows, groups, 2]: step and base
};

Encoded encode_rows(Value matrix, const Settings& settings) {
  Graph& graph = *matrix.graph;
  const Expr rows = matrix.shape(0);
  const Expr length = matrix.shape(1);
  const Shape grouped{rows, ceil_div(length, settings.group_size), settings.group_size};
  const Coordinates at = axes_of(grouped);
  // A last group that is short repeats its last weight.
  const Value groups =
      cast(reindex(matrix, grouped, {at[0], min(at[1] * settings.group_size + at[2], length - 1)}),
           DType::Float32);
  const double largest_code = (1 << settings.weight_bits) - 1;
  const Value base = cast(reduce(ReduceOp::Min, groups, {2}), DType::BFloat16);
  const Value range = reduce(ReduceOp::Max, groups, {2}) - cast(base, DType::Float32);
  const Value step = cast(abs(range) / largest_code, DType::BFloat16);
  const Value divisor = maximum(cast(step, DType::Float32), std::numeric_limits<float>::min());
  const Value nearest = map(MapOp::Round, (groups - cast(base, DType::Float32)) / divisor);
  const Value codes = cast(minimum(maximum(nearest, 0), largest_code), DType::Int32);

  const int per_word = kWordBits / settings.weight_bits;
  const Value by_word =
      reshape(codes, {rows, grouped[1] * settings.group_size / per_word, per_word});
  Value words = select(by_word, 2, 0);
  for (int i = 1; i < per_word; ++i) {
    const Value shift = full(graph, {}, int64_t{i} * settings.weight_bits, DType::Int32);
    words = words | map(MapOp::ShiftLeft, select(by_word, 2, i), shift);
  }
  return {words, concat({step, base}, 2)};
}

// A few rows at a time, so that the float32 values in between take little memory.
Encoded encode(Value matrix, const Settings& settings) {
  constexpr int64_t kMostElements = int64_t{1} << 23;
  const int64_t rows = matrix.shape(0).offset();
  const int64_t step = ceil_div(rows, ceil_div(matrix.type().size().offset(), kMostElements));
  Values words;
  Values lines;
  for (int64_t start = 0; start < rows; start += step) {
    const Encoded part =
        encode_rows(slice(matrix, 0, start, std::min(step, rows - start)), settings);
    words.push_back(part.words);
    lines.push_back(part.lines);
  }
  return {concat(words, 0), concat(lines, 0)};
}

// As float32. With `in_kernels`, it is not folded at load, so that only the encoding is stored.
Value decode(const Encoded& encoded, const Shape& shape, const Settings& settings,
             bool in_kernels) {
  Graph& graph = *encoded.words.graph;
  const Coordinates at = axes_of(shape);
  const auto kept = [&](Value x) {
    graph[x.id].is_constant = !in_kernels;
    return x;
  };
  const auto line = [&](int which) {
    return kept(cast(reindex(encoded.lines, shape, {at[0], at[1] / settings.group_size, which}),
                     DType::Float32));
  };
  const int per_word = kWordBits / settings.weight_bits;
  const Value shifted =
      kept(map(MapOp::ShiftRight, reindex(encoded.words, shape, {at[0], at[1] / per_word}),
               iota(graph, shape, at[1] % per_word * settings.weight_bits, DType::Int32)));
  const Value codes = shifted & ((1 << settings.weight_bits) - 1);
  return cast(codes, DType::Float32) * line(0) + line(1);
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
    // Kernels compute in float32 whatever the dtype, so they are spared the rounding.
    Value decoded = decode(encoding_of(matrix), matrix.shape(), settings_, in_kernel);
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
    return known_.emplace(base, std::pair{matrix, encode(matrix, settings_)})->second.second;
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

double largest_low_bit_weight(const Array& lines, const Settings& settings) {
  const Array pairs = cpu::dense(lines, DType::Float32);
  const auto largest_code = static_cast<float>((1 << settings.weight_bits) - 1);
  float largest = 0;
  for (const float* at = pairs.as<float>(); at != pairs.as<float>() + pairs.size(); at += 2)
    largest = std::max({largest, std::abs(at[1]), std::abs(at[1] + at[0] * largest_code)});
  return largest;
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
