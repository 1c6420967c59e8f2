#include "compiler/passes/passes.h"
#include "ir/value.h"

namespace pumice::passes {
namespace {

// The host copies runs of neighbours as fast as it could send them, and anything else far slower.
bool is_slow_on_host(const Graph& graph, NodeId id) {
  constexpr int64_t kFewElements = 1 << 14;
  const Node& node = graph[id];
  if (node.type.size().hint() < kFewElements) return false;
  const IndexMap map = graph.view_of_base(id);
  const Expr offset = graph[graph.base_of(id)].type.offset(map.coordinates);
  if (!IndexMap{{offset}, map.valid}.is_strided()) return true;
  int last = node.type.rank() - 1;
  while (node.type.shape[last] == 1) --last;
  const int64_t step = (offset.with_index(last, 1) - offset.with_index(last, 0)).hint();
  return step != 0 && step != 1;
}

}  // namespace

Graph copy_viewed_inputs(Graph graph) {
  for (NodeId& output : graph.outputs) {
    const Node& node = graph[output];
    if (!node.is<prim::View>() || !graph[graph.base_of(output)].is<prim::Input>() ||
        node.origin.unit != Unit::Gpu || node.type.dtype == DType::Float64 ||
        !is_slow_on_host(graph, output))
      continue;
    graph.current_origin = node.origin;
    output = copy({&graph, output}).id;
  }
  return graph;
}

}  // namespace pumice::passes
