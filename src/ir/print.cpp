#include "ir/decode.h"
#include "ir/weight_formats.h"

namespace pumice {
namespace {

std::string text_of(const Number& number) {
  return std::visit([](auto value) { return fmt::format("{}", value); }, number);
}

// A coordinate that is read from an input is a question mark.
std::string text_of(const IndirectMap& map) {
  std::vector<std::string> coordinates;
  for (const std::optional<Expr>& at : map.coordinates)
    coordinates.push_back(at ? to_string(*at) : "?");
  return fmt::format("at [{}]{}", fmt::join(coordinates, ", "),
                     map.wraps_negative ? " wrapping" : "");
}

// What a primitive says beyond its name.
struct Attributes {
  std::string operator()(const prim::Input& p) const { return std::to_string(p.position); }
  std::string operator()(const prim::State& p) const { return std::to_string(p.position); }
  std::string operator()(const prim::Literal& p) const { return text_of(p.value); }
  std::string operator()(const prim::Iota& p) const { return to_string(p.value); }
  std::string operator()(const prim::Concat& p) const { return fmt::format("along {}", p.axis); }
  std::string operator()(const prim::Reduce& p) const {
    return fmt::format("{} over {}", name_of(p.op), p.axes);
  }
  std::string operator()(const prim::Gather& p) const { return text_of(p.source); }
  std::string operator()(const prim::Scan& p) const { return std::string(name_of(p.op)); }
  std::string operator()(const prim::Search& p) const { return p.right ? "right" : "left"; }
  std::string operator()(const prim::Sort& p) const {
    std::string text = p.descending ? "descending" : "ascending";
    if (p.span != prim::Sort::kAll) text += fmt::format(" spans of {}", p.span);
    if (p.kept != prim::Sort::kAll) text += fmt::format(" keeps {}", p.kept);
    return p.sorted_run == 1 ? text : fmt::format("{} from runs of {}", text, p.sorted_run);
  }
  std::string operator()(const prim::Radix& p) const {
    return fmt::format("{} by byte {}", p.descending ? "descending" : "ascending", p.byte);
  }
  std::string operator()(const prim::Loop& p) const { return fmt::format("result {}", p.result); }
  std::string operator()(const prim::View& p) const {
    const std::string place = "at " + to_string(p.source.coordinates);
    return p.source.valid == 1
               ? place
               : fmt::format("{} if {} else {}", place, to_string(p.source.valid), text_of(p.fill));
  }
  std::string operator()(const prim::Scatter& p) const {
    return text_of(p.target) + (p.combine ? fmt::format(" by {}", name_of(*p.combine)) : "");
  }
  std::string operator()(const prim::Convolution& p) const {
    return fmt::format("stride {} padding {} dilation {} groups {}", p.stride, p.padding,
                       p.dilation, p.groups);
  }
  std::string operator()(const prim::Matmul& p) const {
    if (!p.norm) return "";
    return fmt::format("over the root of {} and each row's {}", p.norm->epsilon,
                       p.norm->is_centred ? "variance" : "mean square");
  }
  std::string operator()(const prim::Attention& p) const {
    return fmt::format("scale {}{}{}{}{}", p.scale, p.causal ? " causal" : "",
                       p.has_bias ? " bias" : "", p.has_fills ? " fills" : "",
                       p.has_reach ? " reach" : "");
  }
  std::string operator()(const prim::Recurrence& p) const { return std::string(name_of(p.cell)); }
  std::string operator()(const prim::Linalg& p) const { return std::string(name_of(p.kind)); }
  std::string operator()(const prim::Suppress& p) const {
    return fmt::format("above {}", p.threshold);
  }
  std::string operator()(const prim::Regions& p) const {
    constexpr std::array kKinds{"samples", "sum", "max"};
    return fmt::format("{}{}", kKinds.at(static_cast<size_t>(p.kind)),
                       p.is_by_position ? " by position" : "");
  }
  std::string operator()(const prim::Decode& p) const {
    return to_string(p.format) + (p.stays_coded ? " stays coded" : "");
  }
  std::string operator()(const prim::Encode& p) const {
    constexpr std::array kKinds{"column scales", "round", "pack", "unblock", "plane", "bounded"};
    return fmt::format("{} from {}", kKinds.at(static_cast<size_t>(p.kind)), p.start);
  }
  std::string operator()(const prim::Panels& p) const {
    return fmt::format("{} of {}", p.kind == prim::Panels::Kind::Product ? "product" : "lookup",
                       p.format.packing ? to_string(p.format) : "halves");
  }
  std::string operator()(const auto& /*other*/) const { return {}; }
};

std::string references(const std::vector<NodeId>& ids) {
  std::string text;
  for (const NodeId id : ids) text += fmt::format(" %{}", id);
  return text;
}

std::string line_of(const Graph& graph, NodeId id) {
  const Node& node = graph[id];
  const std::string attributes = std::visit(Attributes(), node.primitive);
  std::string line =
      fmt::format("%{} = {}{}{}{} : {}", id, name_of(node.primitive), references(node.inputs),
                  attributes.empty() ? "" : " ", attributes, to_string(node.type));
  for (const auto& [holds, word] : {std::pair{node.is_constant && !node.inputs.empty(), "at load"},
                                    {node.computes() && node.origin.unit == Unit::Cpu, "cpu"},
                                    {node.stored_as_half, "stored as half"},
                                    {node.has_half_copy, "half copy"},
                                    {node.multiplies_halves, "multiplies halves"}}) {
    if (holds) line += fmt::format(", {}", word);
  }
  if (!node.origin.ops.empty()) line += fmt::format("  # op {}", fmt::join(node.origin.ops, ", "));
  return line + "\n";
}

}  // namespace

std::string to_string(const Graph& graph) {
  const std::vector<bool> live = graph.live();
  std::string text;
  for (NodeId id = 0; id < graph.size(); ++id) {
    if (live[id]) text += line_of(graph, id);
  }
  for (const Requirement& requirement : graph.requirements)
    text += fmt::format("require {}\n", to_string(requirement.condition));
  for (const NodeId id : graph.measured) text += fmt::format("measure %{}\n", id);
  for (const Assertion& assertion : graph.assertions)
    text += fmt::format("assert %{}\n", assertion.holds);
  for (size_t i = 0; i < graph.states.size(); ++i) {
    text += fmt::format("state {} = %{}, on the {}\n", i, graph.states[i].next,
                        graph.states[i].unit == Unit::Gpu ? "gpu" : "cpu");
  }
  return text + fmt::format("return{}\n", references(graph.outputs));
}

}  // namespace pumice
