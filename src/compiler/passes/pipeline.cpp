#include "compiler/passes/pipeline.h"

#include "compiler/passes/half_precision.h"

namespace pumice::passes {
namespace {

struct Pass {
  std::string_view name;
  std::function<Graph(const Graph&)> run;
  bool applies = true;
};

Graph run_passes(Graph graph, const std::vector<Pass>& passes, const PassObserver& observe) {
  for (const Pass& pass : passes) {
    if (!pass.applies) continue;
    graph = pass.run(graph);
    if (observe) observe(pass.name, graph);
    verify(graph, pass.name);
  }
  return graph;
}

std::set<int> find_convolutions(const Graph& graph) {
  std::set<int> ops;
  for (NodeId id = 0; id < graph.size(); ++id) {
    if (graph[id].is<prim::Convolution>())
      ops.insert(graph[id].origin.ops.begin(), graph[id].origin.ops.end());
  }
  return ops;
}

bool has_half_weights(const Graph& graph) {
  for (NodeId id = 0; id < graph.size(); ++id) {
    if (graph[id].is_constant && is_half(graph[id].type.dtype)) return true;
  }
  return false;
}

}  // namespace

Graph with_rounded_weights(const Graph& lowered, const Settings& settings) {
  return settings.weight_bits == 0 ? lowered : quantize_weights(group_products(lowered), settings);
}

Graph optimize_for_gpu(Graph graph, const DeviceProfile& profile, Settings settings,
                       const PassObserver& observe) {
  using G = const Graph&;
  settings.convolution_ops = find_convolutions(graph);
  if (settings.half_precision) settings.float32_ops.merge(find_exact_products(graph));
  const bool quantizes = settings.weight_bits != 0;
  const bool has_codes = quantizes || may_have_coded_weights(graph);
  const auto on_bytes = [&](G g) { return use_integer_products(g, profile.features, settings); };
  const std::vector<Pass> passes{
      {"group_products", group_products},
      {"quantize_weights", [&](G g) { return quantize_weights(g, settings); }, quantizes},
      {"use_integer_products", on_bytes, has_codes},
      {"expose_coded_weights", expose_coded_weights, has_codes},
      {"compare_boxes", compare_boxes},
      {"share_duplicates", share_duplicates},
      {"recognize_attention", recognize_attention},
      {"drop_unread_rows", drop_unread_rows},
      {"pair_columns", pair_columns, profile.limits.has_many_bindings()},
      {"sink_views", sink_views},
      {"fold_batch_norms", [&](G g) { return fold_batch_norms(g, settings); }},
      {"merge_siblings", [&](G g) { return merge_siblings(g, settings); }},
      {"expand_convolutions", expand_convolutions},
      {"split_large_weights", [&](G g) { return split_large_weights(g, profile, settings); }},
      {"use_integer_products", on_bytes, has_codes},
      {"expose_coded_weights", expose_coded_weights, has_codes},
      {"expand_products", [&](G g) { return expand_products(g, profile); }},
      {"split_deep_products", [&](G g) { return split_deep_products(g, profile, settings); }},
      {"pad_empty_depths", pad_empty_depths},
      {"bound_attention", bound_attention},
      {"sink_views", sink_views},
      {"fold_norms", [&](G g) { return fold_norms(g, profile, settings); },
       settings.folds_norms && profile.features.cooperative_matrix},
      {"split_depth", [&](G g) { return split_depth(g, profile, settings); }},
      {"spread_scatters", [&](G g) { return spread_scatters(g, settings); }},
      {"split_long_sorts", [&](G g) { return split_long_sorts(g, settings); }},
      {"split_long_rows", [&](G g) { return split_long_rows(g, profile, settings); }},
      {"pack_weights", [&](G g) { return pack_weights(g, profile, settings); }},
      {"keep_weights_narrow", [&](G g) { return keep_weights_narrow(g, settings); },
       has_codes || has_half_weights(graph)},
      {"share_duplicates", share_duplicates},
      {"copy_viewed_inputs", copy_viewed_inputs},
      {"place_state", place_state},
      {"choose_half_storage", [&](G g) { return choose_half_storage(g, profile, settings); },
       settings.half_precision},
  };
  return run_passes(std::move(graph), passes, observe);
}

Graph optimize_for_cpu(Graph graph, const Settings& settings, const PassObserver& observe) {
  using G = const Graph&;
  const bool quantizes = settings.weight_bits != 0;
  const bool has_codes = quantizes || may_have_coded_weights(graph);
  const std::vector<Pass> passes{
      {"group_products", group_products},
      {"quantize_weights", [&](G g) { return quantize_weights(g, settings); }, quantizes},
      {"use_integer_products", [&](G g) { return use_integer_products(g, {}, settings); },
       has_codes},
      {"expose_coded_weights", expose_coded_weights, has_codes},
      {"drop_unread_rows", drop_unread_rows},
      {"keep_weights_narrow", [&](G g) { return keep_weights_narrow(g, settings); },
       has_codes || has_half_weights(graph)},
      {"bound_attention", bound_attention},
      {"stride_views", stride_views},
      {"share_duplicates", share_duplicates},
  };
  return run_passes(std::move(graph), passes, observe);
}

}  // namespace pumice::passes
