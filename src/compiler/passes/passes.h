// Rewrites of the primitive graph, which pipeline.cpp puts in order. None moves work across units,
// and only quantising and half precision change a result.
#pragma once

#include <set>

#include "device/profile.h"
#include "ir/graph.h"

namespace pumice::passes {

/// What the user chose of how numbers are stored.
struct Settings {
  /// Whether float32 products round their operands to half precision, those of `float32_ops` aside.
  bool half_precision = false;
  DType half_dtype = DType::Float16;
  std::set<int> float32_ops;
  /// The positions of the inputs that lie on the device, where the host cannot round them.
  std::set<int> float32_inputs;
  /// The source ops whose matrices of weights are rounded, and those whose stacks of them are.
  std::set<int> quantized_ops;
  std::set<int> stack_ops;
  /// 4 or 8, or 0 if weights stay as they are.
  int weight_bits = 0;
  int weight_group_size = 0;
  /// The source ops that are convolutions. `expand_convolutions` makes plain sums of some.
  std::set<int> convolution_ops;
  /// Whether a product may read the input of a norm, in half precision, in place of its result.
  bool folds_norms = true;
  /// What the dynamic sizes are in the call that this is compiled for.
  Sizes sizes;

  /// For a product.
  bool rounds(const Node& node) const;
};

/// Equal nodes become one.
Graph share_duplicates(const Graph& graph);
/// A product with matrices that indices choose from a stack becomes a grouped one, of sorted rows.
Graph group_products(const Graph& graph);
/// Suppression gets its overlaps as bits, from a kernel of their own.
Graph compare_boxes(const Graph& graph);
/// A depth, or a number of keys, that may be 0 gains a zero in that case.
Graph pad_empty_depths(const Graph& graph);
/// Attention that is written out as two products and a softmax becomes the primitive.
Graph recognize_attention(const Graph& graph);
/// Products, and the work around them, compute only the rows that a later view selects.
Graph drop_unread_rows(const Graph& graph);
/// Puts the columns of a layer side by side that are mixed on their way into a state.
Graph pair_columns(const Graph& graph);
/// Moves reshapes and permutes after the elementwise work that follows them, so that this work
/// sits directly on its producer and can be its epilogue.
Graph sink_views(const Graph& graph);
/// Folds a scale and shift for each channel into the weights and bias before it.
Graph fold_batch_norms(const Graph& graph, const Settings& settings);
/// Matrix products of one input with several weights become one. Two that meet in elementwise work,
/// as in a gated unit, have their columns interleaved, so that this work can be the epilogue.
Graph merge_siblings(const Graph& graph, const Settings& settings);
/// Convolutions become matrix products of a view of patches, or, if depthwise, direct sums.
Graph expand_convolutions(const Graph& graph);
/// Cuts tables and weights that exceed the binding range into parts, by rows.
Graph split_large_weights(const Graph& graph, const DeviceProfile& profile,
                          const Settings& settings);
/// Products that suit no template (integers, outer products, very wide heads) become sums.
Graph expand_products(const Graph& graph, const DeviceProfile& profile);
/// Attention over a cache or a long mask gains a reach: which keys each query may see.
Graph bound_attention(const Graph& graph);
/// A product that is too deep for a plain sum, or deep with a tiny result, becomes a sum of shorter
/// ones.
Graph split_deep_products(const Graph& graph, const DeviceProfile& profile,
                          const Settings& settings);
/// A small product takes over the norm before it, whose kernel it then need not wait for.
Graph fold_norms(const Graph& graph, const DeviceProfile& profile, const Settings& settings);
/// Cuts the depth of a product that has too few results to keep every core busy.
Graph split_depth(const Graph& graph, const DeviceProfile& profile, const Settings& settings);
/// A scatter that combines many updates into few elements does so in several copies of those.
Graph spread_scatters(const Graph& graph, const Settings& settings);
/// Reductions and scans of a few long rows become ones of many runs, and of those runs' totals.
Graph split_long_rows(const Graph& graph, const DeviceProfile& profile, const Settings& settings);
/// A sort that is too long for one workgroup becomes sorts of short spans, and rounds of merging.
Graph split_long_sorts(const Graph& graph, const Settings& settings);
/// Lays constant operands out the way that kernels read them.
Graph pack_weights(const Graph& graph, const DeviceProfile& profile, const Settings& settings);
/// Rounds weights to few bits. Each becomes a constant that is made by a Decode.
Graph quantize_weights(const Graph& graph, const Settings& settings);
/// Low-bit weights of products and lookups become views of one Decode each, however the graph or an
/// earlier pass spells them. Their column scales move to the other operand.
Graph expose_coded_weights(const Graph& graph);
/// Products of bytes, and of values that are dequantised from bytes, multiply those as they are.
Graph use_integer_products(const Graph& graph, const Features& features, const Settings& settings);
/// False if those two would find nothing.
bool may_have_coded_weights(const Graph& graph);
/// Products and lookups read low-bit and half weights as those are stored, and not as floats.
Graph keep_weights_narrow(const Graph& graph, const Settings& settings);
/// For the CPU: chains of views become one, and heads that share keys read them where they lie.
Graph stride_views(const Graph& graph);
/// An output that only rearranges an input gets a kernel, where the host would be slow to make it.
Graph copy_viewed_inputs(Graph graph);
/// Decides where each state lives, and gives those on the GPU a node that writes them.
Graph place_state(Graph graph);

}  // namespace pumice::passes
