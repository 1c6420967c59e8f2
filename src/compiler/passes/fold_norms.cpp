// ((x - mean) scale gain + shift) W is (x V) scale + shift W, where V is W times the gains, less
// the mean of each column. Only `scale` depends on a row's statistics, and the product finds that
// itself.
#include <algorithm>
#include <cmath>

#include "compiler/passes/coded_weights.h"
#include "compiler/passes/find_norm.h"
#include "compiler/passes/passes.h"
#include "compiler/passes/premises.h"
#include "compiler/passes/rewrite.h"
#include "kernels/products/few_rows.h"
#include "kernels/products/matrix_units.h"

namespace pumice::passes {
namespace {

// Each workgroup reads its rows once more, which must take less than the norm's own kernel would.
bool is_worth_folding(const Node& product, const Expr& depth, const DeviceProfile& profile) {
  if (!(product.type.size() * depth).is_constant() ||
      product.type.shape[0].offset() <= templates::kFewRows || depth.offset() % kVectorHalves != 0)
    return false;
  const double tile_side =
      std::sqrt(static_cast<double>(product.type.size().offset()) / profile.cores);
  return tile_side * static_cast<double>(depth.offset()) <=
         profile.costs.at("fold_norms.most_elements");
}

// Whether a kernel stores it anyway, as the epilogue of a product or of a depthwise convolution.
bool ends_a_kernel(const Graph& graph, NodeId id, int steps = 6) {
  const Node& node = graph[id];
  if (!node.computes() || node.origin.unit != Unit::Gpu) return false;
  return node.is<prim::Matmul, prim::Reduce>() ||
         (node.is<prim::Map>() && steps > 0 && std::ranges::any_of(node.inputs, [&](NodeId input) {
            const NodeId base = graph.base_of(input);
            return graph[base].type.size() == node.type.size() &&
                   ends_a_kernel(graph, base, steps - 1);
          }));
}

class Folder {
 public:
  Folder(const Graph& graph, const DeviceProfile& profile, const Settings& settings)
      : graph_(graph), profile_(profile), settings_(settings), consumers_(graph.consumers()) {}

  Value operator()(const Site& site) {
    if (site.node.is(MapOp::Add) && site.on_gpu() && shifted_.contains(site.node.inputs[0]) &&
        consumers_[site.node.inputs[0]].size() == 1) {
      const auto [product, shift] = shifted_.at(site.node.inputs[0]);
      if (const auto bias = constant_along(site.inputs[1], 1))
        return product + cast(shift + cast(*bias, DType::Float32), product.dtype());
    }
    const auto norm = may_fold(site) ? find_norm(site.graph, site.inputs[0].id) : std::nullopt;
    const auto keeps_float32 = [&](int op) { return settings_.float32_ops.contains(op); };
    if (!norm || !ends_a_kernel(site.graph, norm->input.id) ||
        std::ranges::any_of(norm->origin.ops, keeps_float32))
      return site.unchanged();
    return fold(site, *norm);
  }

 private:
  bool may_fold(const Site& site) const {
    const Node& node = site.node;
    if (!node.is<prim::Matmul>() || !site.on_gpu() || node.type.rank() != 2 ||
        !site.inputs[1].node().is_constant || has_coded_weights(graph_, node) ||
        !has_matrix_units_for(settings_.rounds(node) ? settings_.half_dtype : node.type.dtype,
                              profile_.features))
      return false;
    // Weights that something else reads would be stored twice.
    for (NodeId id = node.inputs[1];; id = graph_[id].inputs[0]) {
      if (consumers_[id].size() > 1) return false;
      if (!graph_[id].is<prim::View>() && !graph_[id].is(MapOp::Cast)) break;
    }
    return is_worth_folding(node, site.inputs[0].shape(1), profile_);
  }

  Value fold(const Site& site, const FoundNorm& norm) {
    const Shape& shape = site.inputs[0].shape();
    const auto count = static_cast<double>(shape[1].offset());
    const auto along_depth = [&](const Reading& constant) {
      return cast(reindex({&site.graph, constant.id}, {1, shape[1]}, constant.at), DType::Float32);
    };
    const Value weights = cast(transpose(site.inputs[1], 0, 1), DType::Float32);
    Value folded = weights;
    if (!norm.gains.empty()) {
      Value gain = along_depth(norm.gains[0]);
      for (const Reading& further : std::span(norm.gains).subspan(1))
        gain = gain * along_depth(further);
      const Value typical = sqrt(reduce(ReduceOp::Sum, gain * gain, {1}) / count);
      if (!are_moderate(site.graph, typical.id, site.graph.premises)) return site.unchanged();
      folded = weights * gain;
    }
    if (norm.how.is_centred) folded = folded - reduce(ReduceOp::Sum, folded, {1}) / count;

    site.graph.current_origin.include(norm.origin);
    const DType dtype = site.node.type.dtype;
    prim::Matmul how = *site.node.as<prim::Matmul>();
    how.norm = norm.how;
    const Value rows = cast(reindex({&site.graph, norm.input.id}, shape, norm.input.at), dtype);
    const Value product =
        add_node(how, site.node.type, {rows, transpose(cast(folded, dtype), 0, 1)});
    if (!norm.shift) return product;
    const Value shift =
        reshape(reduce(ReduceOp::Sum, weights * along_depth(*norm.shift), {1}), {product.shape(1)});
    shifted_[site.id] = {product, shift};
    return product + cast(shift, dtype);
  }

  const Graph& graph_;
  const DeviceProfile& profile_;
  const Settings& settings_;
  const std::vector<std::vector<NodeId>> consumers_;
  /// Each folded product that has a shift, which a bias can join.
  std::map<NodeId, std::pair<Value, Value>> shifted_;
};

}  // namespace

Graph fold_norms(const Graph& graph, const DeviceProfile& profile, const Settings& settings) {
  return rewrite(graph, Folder(graph, profile, settings));
}

}  // namespace pumice::passes
