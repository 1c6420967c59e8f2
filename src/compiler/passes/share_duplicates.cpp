#include <algorithm>
#include <unordered_map>

#include "compiler/passes/passes.h"
#include "compiler/passes/rewrite.h"

namespace pumice::passes {
namespace {

size_t hash_of(const Site& site) {
  size_t hash = site.node.primitive.index();
  for (const Value input : site.inputs) hash = hash_combine(hash, input.id);
  for (const Expr& size : site.node.type.shape) hash = hash_combine(hash, size.hash());
  if (const auto* view = site.node.as<prim::View>()) {
    for (const Expr& at : view->source.coordinates) hash = hash_combine(hash, at.hash());
  } else if (const auto* weight = site.node.as<prim::Constant>()) {
    const auto [whole, offset] = weight->array.bytes.place();
    hash = hash_combine(hash, whole + offset);
  } else if (const auto* literal = site.node.as<prim::Literal>()) {
    hash = hash_combine(hash, std::hash<Number>()(literal->value));
  } else if (const auto* iota = site.node.as<prim::Iota>()) {
    hash = hash_combine(hash, iota->value.hash());
  }
  return hash;
}

bool is_same(const Site& site, const Node& other) {
  return other.primitive == site.node.primitive && other.type == site.node.type &&
         std::ranges::equal(other.inputs, site.inputs, {}, {}, &Value::id) &&
         (!other.computes() || other.origin.unit == site.node.origin.unit) &&
         !other.is<prim::Missing>();
}

}  // namespace

Graph share_duplicates(const Graph& graph) {
  std::unordered_multimap<size_t, NodeId> seen;
  return rewrite(graph, [&](const Site& site) -> Value {
    if (std::ranges::binary_search(graph.measured, site.id)) return site.unchanged();
    const size_t hash = hash_of(site);
    for (auto [twin, end] = seen.equal_range(hash); twin != end; ++twin) {
      Node& other = site.graph[twin->second];
      if (!is_same(site, other)) continue;
      if (other.computes()) other.origin.include(site.node.origin);
      return {&site.graph, twin->second};
    }
    const Value result = site.unchanged();
    seen.emplace(hash, result.id);
    return result;
  });
}

}  // namespace pumice::passes
