// Finds low-bit weights in the constants that products and lookups read.
#pragma once

#include <optional>

#include "ir/value.h"

namespace pumice::passes {

/// Which input of a product or a lookup is its weights, if it has any.
std::optional<int> weights_position(const Graph& graph, const Node& node);
/// The weights of a product with their depth last, or back again. A lookup's are as they are.
Value depth_last(const Node& node, Value weights);
/// The Decode that `id` is a view of, or null.
const prim::Decode* decode_under(const Graph& graph, NodeId id);
/// Whether `expose_coded_weights` has found low-bit weights for this product or lookup.
bool has_coded_weights(const Graph& graph, const Node& node);

struct CodedWeights {
  /// Views of one Decode.
  Value weights;
  /// What those are still to be multiplied by, in their shape.
  std::optional<Value> factors;
};

/// If only views, casts and joins of rows lie between `weights` and Decodes of one format.
std::optional<CodedWeights> find_decoded(Value weights);
/// `rows` as a Decode of its own, if it is a view of whole rows of one.
std::optional<Value> as_one_decode(Value rows);
/// `rows` as a Decode, if it is `(integers - zero) * scale`, with those shared by groups.
std::optional<Value> find_dequantized(Value rows);
/// The halves that `weights` of float32 are made of, laid out as those are.
std::optional<Value> find_halves(Value weights);

}  // namespace pumice::passes
