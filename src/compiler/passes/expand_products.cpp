#include <algorithm>

#include "compiler/passes/passes.h"
#include "compiler/passes/rewrite.h"

namespace pumice::passes {
namespace {

Value sum_of_products(Value a, Value b) {
  const int rank = a.rank();
  b = transpose(b, rank - 2, rank - 1);
  if (b.node().is_constant) b = packed(b);
  const Shape shape = joined(part(a.shape(), 0, rank - 1), part(b.shape(), rank - 2, rank));
  const Value products =
      broadcast_to(unsqueeze(a, rank - 1), shape) * broadcast_to(unsqueeze(b, rank - 2), shape);
  return squeeze(reduce(ReduceOp::Sum, products, {rank}), {rank});
}

// The attention template holds whole heads in shared memory: about this much for each element
// of a head, with its smallest tiles.
bool fits_attention_template(const Values& inputs, const DeviceProfile& profile) {
  constexpr int64_t kSharedBytesPerElement = 176;
  constexpr int64_t kWidestHead = 256;
  const int64_t widest =
      std::min(kWidestHead, profile.limits.shared_memory_bytes / kSharedBytesPerElement);
  return std::ranges::all_of(part(inputs, 1, 3), [&](Value x) {
    return x.shape(-1).is_constant() && x.shape(-1).offset() <= widest;
  });
}

Value written_out(const prim::Attention& attention, const Values& inputs) {
  const DType dtype = inputs[0].dtype();
  const int last = inputs[0].rank() - 1;
  Value scores = cast(matmul(inputs[0], transpose(inputs[1], last - 1, last)), DType::Float32) *
                 attention.scale;
  if (attention.has_fills) scores = where(inputs[4], full_like(scores, {}), scores);
  if (attention.has_bias) scores = scores + cast(inputs[3], DType::Float32);
  const Value masked = full_like(scores, lowest(DType::Float32));
  if (attention.causal) {
    const Coordinates axes = axes_of(scores.shape());
    scores =
        where(iota(*scores.graph, scores.shape(), less(axes[last - 1], axes[last]), DType::Bool),
              masked, scores);
  }
  const Value largest = reduce(ReduceOp::Max, scores, {last});
  const Value is_empty = equals(largest, as_double(lowest(DType::Float32)));
  const Value weights = exp(scores - largest);
  const Value normalized = weights / reduce(ReduceOp::Sum, weights, {last});
  return matmul(cast(where(is_empty, full_like(scores, {}), normalized), dtype), inputs[2]);
}

}  // namespace

Graph expand_products(const Graph& graph, const DeviceProfile& profile) {
  return rewrite(graph, [&](const Site& site) {
    if (!site.on_gpu() || site.node.multiplies_bytes()) return site.unchanged();
    const Values& in = site.inputs;
    // An outer product stays in float32, as the angles of a rotary embedding must.
    if (site.node.is<prim::Matmul>() && (!is_floating(in[0].dtype()) || in[0].shape(-1) == 1)) {
      return sum_of_products(in[0], in[1]);
    }
    if (site.node.is<prim::Attention>() && !fits_attention_template(in, profile)) {
      return written_out(*site.node.as<prim::Attention>(), in);
    }
    return site.unchanged();
  });
}

}  // namespace pumice::passes
