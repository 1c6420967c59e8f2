// Finds softmax(Q K^T, scaled and masked) V, as models and PyTorch's decompositions write it out.
#include <algorithm>
#include <cmath>
#include <map>

#include "compiler/passes/half_precision.h"
#include "compiler/passes/premises.h"
#include "compiler/passes/rewrite.h"

namespace pumice::passes {
namespace {

constexpr int kMostSteps = 8;

// One thing that is done to the scores between the product and the softmax.
struct Step {
  enum class Kind : uint8_t { Scale, Add, FillWhere, FillUnless };
  Kind kind;
  NodeId operand;
  double number;
};

struct Match {
  NodeId product = kNoNode;  // of queries and keys
  std::vector<Step> steps;
  bool zeroes_masked_rows = false;
  Origin origin;
};

std::optional<double> number_in(const Graph& graph, NodeId id, std::vector<Premise>& premises) {
  const NodeId base = graph.base_of(id);
  const Node& node = graph[base];
  if (graph.view_of_base(id).valid != 1) return std::nullopt;
  if (const auto* literal = node.as<prim::Literal>()) return as_double(literal->value);
  if (!node.is_constant) return std::nullopt;
  if (node.is(MapOp::Cast) && is_floating(node.type.dtype)) {
    const auto number = number_in(graph, node.inputs[0], premises);
    return number ? std::optional(as_double(convert(*number, node.type.dtype))) : std::nullopt;
  }
  if (node.type.size() != 1) return std::nullopt;
  return number_of(graph, base, premises);
}

// The operand of a product with a positive number, and that number.
std::optional<std::pair<NodeId, double>> as_scaled(const Graph& graph, const Node& node,
                                                   std::vector<Premise>& premises) {
  const bool divides = node.is(MapOp::Div);
  if (!divides && !node.is(MapOp::Mul)) return std::nullopt;
  for (const int side : {1, 0}) {
    const auto number =
        divides && side == 0 ? std::nullopt : number_in(graph, node.inputs[side], premises);
    if (number && *number > 0 && std::isfinite(*number))
      return std::pair{node.inputs[1 - side], divides ? 1 / *number : *number};
  }
  return std::nullopt;
}

class Matcher {
 public:
  Matcher(const Graph& graph, const std::vector<std::vector<NodeId>>& consumers,
          std::vector<Premise>& premises)
      : graph_(graph), consumers_(consumers), premises_(premises) {}

  std::optional<Match> match(NodeId weights) && {
    NodeId id = skip(weights);
    NodeId guard = kNoNode;
    if (graph_[id].is(MapOp::Where) && number_in(graph_, graph_[id].inputs[1], premises_) == 0.0) {
      guard = graph_[id].inputs[0];
      id = input(id, 2);
    }
    if (!graph_[id].is(MapOp::Div)) return std::nullopt;
    // If the weights are wanted for themselves too, nothing would be saved.
    if (std::ranges::any_of(visited_, [&](NodeId seen) { return consumers_[seen].size() != 1; }))
      return std::nullopt;
    const NodeId powers = input(id, 0);
    if (!graph_[powers].is(MapOp::Exp) || !reduces(input(id, 1), ReduceOp::Sum, powers))
      return std::nullopt;
    const NodeId shifted = input(powers, 0);
    if (!graph_[shifted].is(MapOp::Sub)) return std::nullopt;
    scores_ = input(shifted, 0);
    match_.zeroes_masked_rows = guard != kNoNode;
    if (!reduces(input(shifted, 1), ReduceOp::Max, scores_) ||
        (guard != kNoNode && meaning_of(guard, 0) != kRow + kMasked) || !find_product(scores_, 0) ||
        graph_[match_.product].type.size() != graph_[weights].type.size() ||
        graph_[match_.product].type.shape.end()[-2] != graph_[weights].type.shape.end()[-2]) {
      return std::nullopt;
    }
    for (const NodeId seen : visited_) {
      if (!graph_[seen].computes()) continue;
      if (graph_[seen].origin.unit != Unit::Gpu) return std::nullopt;
      match_.origin.include(graph_[seen].origin);
    }
    return match_;
  }

 private:
  enum Meaning : uint8_t { kVisible = 0, kMasked = 1, kRow = 2, kUnknown = 4 };

  // A reshape of the leading axes, or a row's one value repeated along it.
  bool keeps_rows(const Node& node) const {
    const auto* view = node.as<prim::View>();
    if (!view || view->source.valid != 1) return false;
    const Shape& from = graph_[node.inputs[0]].type.shape;
    const Shape& to = node.type.shape;
    if (from.empty() || to.empty()) return false;
    const auto row_of = [](const Coordinates& at, const Shape& shape) {
      const int last = static_cast<int>(shape.size()) - 1;
      return flatten(part(at, 0, last), part(shape, 0, last));
    };
    const Coordinates axes = axes_of(to);
    return row_of(view->source.coordinates, from) == row_of(axes, to) &&
           node.type.size() * from.back() == product(from) * to.back() &&
           (from.back() == 1 ||
            (from.back() == to.back() && view->source.coordinates.back() == axes.back()));
  }

  NodeId skip(NodeId id) {
    for (;; id = graph_[id].inputs[0]) {
      const Node& node = graph_[id];
      visited_.push_back(id);
      const auto is_float_cast = [&] {
        const DType from = graph_[node.inputs[0]].type.dtype;
        return from == node.type.dtype || (is_floating(from) && is_floating(node.type.dtype));
      };
      if (!keeps_rows(node) && !(node.is(MapOp::Cast) && is_float_cast())) return id;
    }
  }

  NodeId input(NodeId id, int position) { return skip(graph_[id].inputs[position]); }

  bool is_row_reduction(NodeId id, ReduceOp op) const {
    const auto* reduction = graph_[id].as<prim::Reduce>();
    return reduction && *reduction == prim::Reduce{op, {graph_[id].type.rank() - 1}};
  }

  bool reduces(NodeId id, ReduceOp op, NodeId operand) {
    return is_row_reduction(id, op) && input(id, 0) == operand;
  }

  // What a boolean says of the scores: that one, or a whole row, is minus infinity or is not.
  int meaning_of(NodeId id, int depth) {
    id = skip(id);
    const Node& node = graph_[id];
    if (depth > kMostSteps) return kUnknown;
    if (node.is(MapOp::Not)) return meaning_of(node.inputs[0], depth + 1) ^ kMasked;
    if (node.is(MapOp::Equal) && number_in(graph_, node.inputs[1], premises_) == -INFINITY) {
      if (input(id, 0) == scores_) return kMasked;
      return reduces(input(id, 0), ReduceOp::Max, scores_) ? kRow + kMasked : kUnknown;
    }
    for (const auto& [op, of] : {std::pair{ReduceOp::Max, kVisible}, {ReduceOp::Min, kMasked}}) {
      if (is_row_reduction(id, op) && meaning_of(node.inputs[0], depth + 1) == of) return kRow + of;
    }
    return kUnknown;
  }

  bool find_product(NodeId id, int depth) {
    const size_t before = visited_.size();
    const Expr keys = graph_[id].type.shape.back();
    id = skip(id);
    const Node& node = graph_[id];
    const auto then = [&](NodeId scores, Step step) {
      if (!find_product(scores, depth + 1)) return false;
      match_.steps.push_back(step);
      return true;
    };
    const auto fills = [&](int fill, Step::Kind kind) {
      const auto number = number_in(graph_, node.inputs[fill], premises_);
      return number && then(node.inputs[3 - fill], {kind, node.inputs[0], *number});
    };
    bool found = false;
    if (depth > kMostSteps || !node.computes() || node.type.shape.back() != keys) {
      found = false;
    } else if (node.is<prim::Matmul>()) {
      match_.product = id;
      found = true;
    } else if (const auto scaled = as_scaled(graph_, node, premises_)) {
      found = then(scaled->first, {Step::Kind::Scale, kNoNode, scaled->second});
    } else if (node.is(MapOp::Add)) {
      found = then(node.inputs[0], {Step::Kind::Add, node.inputs[1]}) ||
              then(node.inputs[1], {Step::Kind::Add, node.inputs[0]});
    } else if (node.is(MapOp::Where)) {
      found = fills(1, Step::Kind::FillWhere) || fills(2, Step::Kind::FillUnless);
    }
    if (!found) visited_.resize(before);
    return found;
  }

  const Graph& graph_;
  const std::vector<std::vector<NodeId>>& consumers_;
  std::vector<Premise>& premises_;
  std::vector<NodeId> visited_;
  NodeId scores_ = kNoNode;
  Match match_;
};

// What the steps make of each score: the product, unless it is filled, plus a bias. Both are kept
// as small as broadcasting allows; `shape_` is what they stand for.
class Mask {
 public:
  explicit Mask(Shape shape) : shape_(std::move(shape)) {}

  void scale(double factor) {
    // The negations keep a driver from fusing this product with a sum. Only when it is rounded
    // first does a large mask absorb all that is added to it alike.
    if (bias_) bias_ = -(*bias_ * -factor);
  }

  void add(Value addend) {
    reshape_to(addend.shape());
    const Value small = cast(without_repeats(addend), DType::Float32);
    bias_ = bias_ ? *bias_ + small : small;
  }

  void fill(Value condition, bool where_true, double number) {
    reshape_to(condition.shape());
    const Value here = where_true ? without_repeats(condition) : ~without_repeats(condition);
    const auto scalar = [&](double value) { return full(*here.graph, {}, value, DType::Float32); };
    bias_ = where(here, scalar(number), bias_ ? *bias_ : scalar(0));
    filled_ = filled_ ? *filled_ | here : here;
  }

  // The primitive's inputs after the values, for scores of `shape`.
  Values inputs(const Shape& shape) {
    reshape_to(shape);
    Values all;
    for (const auto& each : {bias_, filled_}) {
      if (each) all.push_back(broadcast_to(*each, shape));
    }
    return all;
  }

 private:
  void reshape_to(const Shape& shape) {
    for (std::optional<Value>* each : {&bias_, &filled_}) {
      if (*each) *each = without_repeats(reshape(broadcast_to(**each, shape_), shape));
    }
    shape_ = shape;
  }

  Shape shape_;
  std::optional<Value> bias_;
  std::optional<Value> filled_;
};

class Recognizer {
 public:
  explicit Recognizer(const Graph& graph)
      : old_(graph), consumers_(graph.consumers()), renamed_(graph.size()) {}

  Value operator()(const Site& site) {
    std::optional<Match> match;
    std::vector<Premise> premises;
    if (site.node.is<prim::Matmul>() && site.on_gpu() && is_floating(site.node.type.dtype))
      match = Matcher(old_, consumers_, premises).match(site.node.inputs[0]);
    const bool is_usable = match && old_[match->product].type.dtype == site.node.type.dtype;
    if (is_usable) site.graph.premises = joined(site.graph.premises, premises);
    return renamed_[site.id] = is_usable ? build(site, *match) : site.unchanged();
  }

 private:
  // Queries and keys are often scaled before their product, which would cost a kernel.
  Value unscaled(NodeId id, double& scale, Origin& origin) const {
    const Node& base = old_[old_.base_of(id)];
    const IndexMap map = old_.view_of_base(id);
    const bool is_ours = base.computes() && base.origin.unit == Unit::Gpu && map.valid == 1;
    const auto scaled =
        is_ours ? as_scaled(old_, base, renamed_[id].graph->premises) : std::nullopt;
    if (!scaled || !is_moderate(scaled->second)) return renamed_[id];
    scale *= scaled->second;
    origin.include(base.origin);
    return reindex(renamed_[scaled->first], old_[id].type.shape, map.coordinates);
  }

  Value build(const Site& site, const Match& match) const {
    site.graph.current_origin.include(match.origin);
    double scale = 1;
    const std::vector<NodeId>& operands = old_[match.product].inputs;
    const Value queries = unscaled(operands[0], scale, site.graph.current_origin);
    const Value keys = unscaled(operands[1], scale, site.graph.current_origin);

    Mask mask(old_[match.product].type.shape);
    for (const auto& [kind, id, number] : match.steps) {
      if (kind == Step::Kind::Scale) {
        scale *= number;
        mask.scale(number);
      } else if (kind == Step::Kind::Add) {
        mask.add(renamed_[id]);
      } else {
        mask.fill(renamed_[id], kind == Step::Kind::FillWhere, number);
      }
    }

    const Shape& scores = site.inputs[0].shape();
    const int last = site.node.type.rank() - 1;
    const auto batched = [&](Value x) {
      return reshape(x, joined(part(scores, 0, last - 1), Shape{x.shape(-2), x.shape(-1)}));
    };
    const Values inputs =
        joined(Values{batched(queries), transpose(batched(keys), last - 1, last), site.inputs[1]},
               mask.inputs(scores));
    const size_t masks = inputs.size() - prim::Attention::kFactors;
    const prim::Attention attention{.scale = scale, .has_bias = masks > 0, .has_fills = masks > 1};
    const Value result = add_node(attention, site.node.type, inputs);
    if (match.zeroes_masked_rows || !attention.has_bias) return result;
    // The primitive gives zeros for a row that is wholly masked, where a plain softmax gives NaN.
    const Value largest = reduce(ReduceOp::Max, without_repeats(inputs[3]), {last});
    return where(equals(largest, -INFINITY), full_like(result, double{NAN}), result);
  }

  const Graph& old_;
  const std::vector<std::vector<NodeId>> consumers_;
  Values renamed_;
};

}  // namespace

Graph recognize_attention(const Graph& graph) { return rewrite(graph, Recognizer(graph)); }

}  // namespace pumice::passes
