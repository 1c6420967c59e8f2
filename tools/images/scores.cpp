#include "tools/images/scores.h"

#include <algorithm>

namespace pumice::cli {
namespace {

// Follows each node's meaning from those of its inputs. None is for what no input of the model
// changes, such as a bias, which takes the meaning of whatever it meets.
class Reader {
 public:
  explicit Reader(const Executable& executable)
      : program_(*executable.program), graph_(executable.lowered->graph) {
    for (NodeId id = 0; id < graph_.size(); ++id) meanings_.push_back(meaning_of(graph_[id]));
  }

  Scores output(size_t position) const {
    return meanings_[graph_.outputs.at(position)].value_or(Scores::Unknown);
  }

 private:
  std::optional<Scores> meaning_of(const Node& node) const {
    if (node.is<prim::Input, prim::State>()) return Scores::Unknown;
    std::vector<Scores> given;
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      const bool selects = (node.is(MapOp::Where) && i == 0) || (node.is<prim::Gather>() && i > 0);
      if (meanings_[node.inputs[i]] && !selects) given.push_back(*meanings_[node.inputs[i]]);
    }
    const auto varies = [&](NodeId id) { return meanings_[id].has_value(); };
    if (std::ranges::none_of(node.inputs, varies)) return std::nullopt;
    if (given.empty() || !is_floating(node.type.dtype)) return Scores::Unknown;

    if (is_from(node, {"log_softmax", "log_sigmoid", "log_sigmoid_forward"}))
      return Scores::LogProbabilities;
    if (is_from(node, {"softmax", "safe_softmax", "sigmoid", "expit", "hardsigmoid"}))
      return Scores::Probabilities;
    if (is_from(node, {"linalg_vector_norm", "norm"})) return Scores::Lengths;
    if (node.is(MapOp::Div) && meanings_[node.inputs[1]] == Scores::Lengths)
      return Scores::UnitVectors;
    if (node.is<prim::Matmul, prim::Convolution>()) {
      if (std::ranges::count(given, Scores::UnitVectors) > 0) return Scores::Cosines;
      // Nothing tells the scale of a product of two computed tensors.
      return given.size() == 1 ? Scores::Logits : Scores::Unknown;
    }

    const Scores first = given[0];
    if (std::ranges::count(given, first) != std::ssize(given)) return Scores::Unknown;
    if (keeps_scale(node)) return first;
    if (first == Scores::Lengths && node.is(MapOp::Max)) return first;  // against dividing by 0
    if ((first == Scores::Logits || first == Scores::Cosines) && is_linear(node))
      return Scores::Logits;
    if (first == Scores::Probabilities && node.is(MapOp::Log)) return Scores::LogProbabilities;
    if (first == Scores::LogProbabilities && node.is(MapOp::Exp)) return Scores::Probabilities;
    return Scores::Unknown;
  }

  // Whether it moves, picks or averages values.
  bool keeps_scale(const Node& node) const {
    const auto* reduce = node.as<prim::Reduce>();
    return node.is<prim::View, prim::Concat, prim::Gather>() || node.is(MapOp::Cast) ||
           node.is(MapOp::Where) || (reduce && reduce->op == ReduceOp::Max) ||
           is_from(node, {"mean", "avg_pool2d", "adaptive_avg_pool2d", "relu"});
  }

  bool is_linear(const Node& node) const {
    const auto is_fixed = [&](size_t operand) { return !meanings_[node.inputs[operand]]; };
    const auto* reduce = node.as<prim::Reduce>();
    return node.is(MapOp::Add) || node.is(MapOp::Sub) || (reduce && reduce->op == ReduceOp::Sum) ||
           (node.is(MapOp::Mul) && (is_fixed(0) || is_fixed(1))) ||
           (node.is(MapOp::Div) && is_fixed(1));
  }

  // "softmax" stands for aten.softmax.int, aten._softmax, aten.special_softmax and so on.
  bool is_from(const Node& node, std::initializer_list<std::string_view> names) const {
    if (node.origin.ops.empty()) return false;
    std::string_view name = program_.ops[node.origin.ops[0]].target;
    for (const std::string_view prefix : {"aten.", "special_", "_"}) {
      if (name.starts_with(prefix)) name.remove_prefix(prefix.size());
    }
    name = name.substr(0, name.find('.'));
    if (name.ends_with('_')) name.remove_suffix(1);
    return std::ranges::count(names, name) > 0;
  }

  const SourceProgram& program_;
  const Graph& graph_;
  std::vector<std::optional<Scores>> meanings_;
};

}  // namespace

Scores scores_of(const Executable& executable, size_t output) {
  return Reader(executable).output(output);
}

}  // namespace pumice::cli
