#include <map>

#include "compiler/passes/coded_weights.h"
#include "compiler/passes/passes.h"
#include "compiler/passes/premises.h"
#include "compiler/passes/rewrite.h"

namespace pumice::passes {
namespace {

// A product with constant weights, plus a bias. Its channels are axis 1, whether it is a
// convolution or a product of two matrices.
struct Layer {
  Value product;
  std::optional<Value> bias;
  Origin origin;

  Value result() const {
    product.graph->current_origin = origin;
    return bias ? product + along(*bias, 1, product.rank()) : product;
  }

  void scale_by(Value scale) {
    product.graph->current_origin = origin;
    const Value weights = product.input(1);
    const int axis = product.node().is<prim::Matmul>() ? 1 : 0;
    product = add_node(product.node().primitive, product.type(),
                       {product.input(0), weights * along(scale, axis, weights.rank())});
    if (bias) bias = *bias * scale;
  }
};

}  // namespace

Graph fold_batch_norms(const Graph& graph, const Settings& settings) {
  const auto consumers = graph.consumers();
  const auto only_reader = [&](NodeId id) {
    return consumers[id].size() == 1 ? consumers[id][0] : kNoNode;
  };
  // A scale with no shift after it is not a batch norm. It may be too small for half-precision
  // weights, and is free as an epilogue.
  const auto is_followed_by_shift = [&](NodeId id) {
    const NodeId reader = only_reader(id);
    return reader != kNoNode && graph[reader].is(MapOp::Add) &&
           graph[graph.base_of(graph[reader].inputs[1])].is_constant;
  };
  std::map<NodeId, Layer> layers;
  return rewrite(graph, [&](const Site& site) -> Value {
    const Node& node = site.node;
    if (!site.on_gpu() || !is_floating(node.type.dtype)) return site.unchanged();
    if (node.is<prim::Convolution>() || (node.is<prim::Matmul>() && node.type.rank() == 2)) {
      const Value product = site.unchanged();
      if (site.inputs[1].node().is_constant && !has_coded_weights(graph, node))
        layers[site.id] = {product, {}, node.origin};
      return product;
    }
    const bool scales = node.is(MapOp::Mul) && is_followed_by_shift(site.id);
    if (!(scales || node.is(MapOp::Add)) || !layers.contains(node.inputs[0]) ||
        only_reader(node.inputs[0]) != site.id) {
      return site.unchanged();
    }
    const std::optional<Value> channels = constant_along(site.inputs[1], 1);
    const bool has_half_weights = settings.half_precision || node.type.dtype == DType::Float16;
    if (!channels || (scales && has_half_weights &&
                      !are_moderate(site.graph, channels->id, site.graph.premises)))
      return site.unchanged();

    Layer& layer = layers[site.id] = layers.at(node.inputs[0]);
    layer.origin.include(node.origin);
    if (scales) {
      layer.scale_by(*channels);
    } else {
      layer.bias = layer.bias ? *layer.bias + *channels : *channels;
    }
    return layer.result();
  });
}

}  // namespace pumice::passes
