// Works from the results back, so that each node is decided knowing every place that reads it.
#include "compiler/schedule/fusion.h"

#include <algorithm>

#include "compiler/schedule/absorb_norms.h"
#include "compiler/schedule/absorb_scatters.h"

namespace pumice {
namespace {

// These bound a kernel's push constants, and the time that its shader takes to compile.
constexpr size_t kMostTensors = 20;
constexpr int kMostNodes = 256;
constexpr size_t kMostLoadedIndices = 24;
constexpr size_t kMostUses = 12;
constexpr size_t kMostRereads = 3;
constexpr int64_t kMostAtoms = 200;
constexpr int kCheapOps = 8;
constexpr int kMostGates = 4;
constexpr double kTolerableRecomputation = 1.25;
constexpr double kManyTimes = 1e30;

struct Use {
  NodeId root;
  Coordinates coordinates;
  /// Where the kernel's own loops do not say how often it is read, the number of reads.
  double reads = 0;
  bool guarded = false;

  bool is_plain() const { return reads == 0 && !guarded; }
  uint64_t indices() const {
    uint64_t mask = 0;
    for (const Expr& at : coordinates) mask |= at.indices();
    return mask;
  }
  bool operator==(const Use&) const = default;
};

bool is_anchor(const Node& node) {
  return node.is<prim::Matmul, prim::GroupedMatmul, prim::Attention, prim::Scan, prim::Search,
                 prim::Recurrence, prim::Linalg, prim::Suppress, prim::Regions>();
}

double size_of(const Node& node) { return static_cast<double>(node.type.size().hint()); }

class Fuser {
 public:
  Fuser(const Graph& graph, const std::set<NodeId>& required, const std::set<int>& unfused_ops,
        const std::vector<int>& stages)
      : graph_(graph),
        required_(required),
        unfused_ops_(unfused_ops),
        stages_(stages),
        consumers_(graph.consumers()),
        uses_(graph.size()),
        facts_(graph.size()) {}

  Fusion run() && {
    for (NodeId id = 0; id < graph_.size(); ++id) facts_[id] = facts_of(id);
    for (NodeId id = graph_.size() - 1; id >= 0; --id) {
      if (!uses_[id].empty() || required_.contains(id)) decide(id);
      uses_[id] = {};
    }
    for (auto& [root, group] : fusion_.groups) {
      if (!budgets_[root].reached_anchor) group.anchor = kNoNode;
    }
    return std::move(fusion_);
  }

 private:
  struct Facts {
    /// The anchor or reduction of which the node is the only continuation.
    NodeId producer = kNoNode;
    /// The last Matmul from which only maps and views lead to it.
    NodeId product = kNoNode;
    /// How many reductions in a row it follows from, with no anchor between, and the elements of
    /// each.
    int statistics = 0;
    double reduced = 0;
    int depth = 0;                   // in anchors and reductions
    int arithmetic = kCheapOps + 1;  // the ops that compute it, if it reads only constants
  };

  struct Budget {
    std::set<NodeId> tensors;
    int nodes = 0;
    size_t loaded_indices = 0;
    bool reached_anchor = false;  // The budget may run out on the way to an adopted one.
  };

  bool is_gpu_work(const Node& node) const {
    return node.computes() && node.origin.unit == Unit::Gpu;
  }

  Facts facts_of(NodeId id) const {
    const Node& node = graph_[id];
    Facts facts;
    if (node.is_constant || node.is<prim::Literal, prim::Iota>()) return {.arithmetic = 0};
    if (node.is<prim::Decode>()) return {.arithmetic = kCheapOps};  // It is never worth storing.
    if (node.is<prim::Map, prim::View>()) facts.arithmetic = node.is<prim::Map>() ? 1 : 0;
    const auto* view = node.as<prim::View>();
    const bool continues = view ? view->is_bijection() : node.is<prim::Map>() && is_gpu_work(node);
    for (const NodeId input : node.inputs) {
      const Facts& before = facts_[input];
      facts.depth = std::max(facts.depth, before.depth);
      if (view || node.is<prim::Map>()) facts.product = std::max(facts.product, before.product);
      facts.arithmetic = std::min(facts.arithmetic + before.arithmetic, kCheapOps + 1);
      if (!continues || before.producer == kNoNode || consumers_[input].size() != 1) continue;
      if (view && is_anchor(graph_[before.producer])) continue;
      // The deepest one, so that a shortcut's product can run beside the main branch.
      if (facts.producer == kNoNode ||
          facts_[before.producer].depth >= facts_[facts.producer].depth) {
        facts.producer = before.producer;
      }
    }
    if (is_gpu_work(node) && (is_anchor(node) || node.is<prim::Reduce>())) {
      facts.producer = id;
      ++facts.depth;
    }
    if (node.is<prim::Matmul>()) facts.product = id;
    count_statistics(id, facts);
    return facts;
  }

  void count_statistics(NodeId id, Facts& facts) const {
    const Node& node = graph_[id];
    if (!node.is<prim::Map, prim::View, prim::Reduce>() ||
        (facts.producer != kNoNode && is_anchor(graph_[facts.producer])))
      return;
    for (const NodeId input : node.inputs) {
      const Facts& before = facts_[input];
      if (before.statistics > facts.statistics)
        std::tie(facts.statistics, facts.reduced) = std::tie(before.statistics, before.reduced);
    }
    if (!node.is<prim::Reduce>()) return;
    const double reduced = size_of(graph_[node.inputs[0]]);
    facts.statistics = reduced == facts.reduced ? facts.statistics + 1 : 1;
    facts.reduced = reduced;
  }

  // A layer norm is one kernel. In the epilogue of a product, its mean and variance would be two.
  bool is_norm_for_epilogue(NodeId id) const {
    return facts_[id].statistics >= 2 && facts_[id].reduced == size_of(graph_[id]) &&
           std::ranges::any_of(uses_[id], [&](const Use& use) {
             const NodeId producer = facts_[use.root].producer;
             return producer != kNoNode && is_anchor(graph_[producer]);
           });
  }

  void decide(NodeId id) {
    const Node& node = graph_[id];
    if (!required_.contains(id) && can_inline(id)) {
      for (const Use& use : uses_[id]) expand(id, use);
      return;
    }
    for (const Use& use : uses_[id]) fusion_.readers[id].insert(use.root);
    const bool is_computed = node.is<prim::View>() ? !node.is_constant : is_gpu_work(node);
    if (!is_computed || adopt_as_byproduct(id)) return;
    Group& group = fusion_.groups[id] = {id};
    if (is_anchor(node) || node.is<prim::Sort, prim::Radix>()) group.anchor = id;
    if (node.is<prim::Reduce>()) group.columns = columns_of(graph_, node);
    expand(id, {id, axes_of(node.type.shape)});
  }

  bool can_inline(NodeId id) {
    const Node& node = graph_[id];
    const std::vector<Use>& uses = uses_[id];
    if (node.is<prim::Literal, prim::Iota>()) return true;
    if (!std::ranges::all_of(uses, [&](const Use& use) { return has_room(id, use); })) return false;
    if (node.is<prim::View>()) return true;
    if (!is_gpu_work(node) || node.is<prim::Scatter, prim::Sort, prim::Radix, prim::Missing>() ||
        ends_unfused_op(id)) {
      return false;
    }
    if (is_cheap(id) || picks_for_attention(id)) return true;
    if (const NodeId producer = facts_[id].producer; producer != kNoNode) {
      if (node.is<prim::Matmul>() && adopt_gates(id)) return true;
      // If the producer must be stored anyway, this node had better be its epilogue.
      if (uses.size() != 1 || !uses[0].is_plain()) return false;
      return is_anchor(graph_[producer]) ? adopt_anchor(producer, uses[0])
                                         : adopt_reduction(producer, uses[0]);
    }
    if (is_norm_for_epilogue(id)) return false;
    const auto reads_once = [&](const Use& use) {
      return reads_of(use) <= kTolerableRecomputation * size_of(node);
    };
    const auto reduces_runs = [&](const Use& use) { return is_partial_reduction(use.root); };
    // As in a norm whose rows are split: storing the centred values would only add traffic.
    if (uses.size() <= kMostRereads && std::ranges::all_of(uses, reads_once) &&
        std::ranges::any_of(uses, reduces_runs) && adjusts_shared_tensor(id))
      return true;
    double reads = 0;
    for (const Use& use : uses) reads += reads_of(use);
    return uses.size() <= kMostUses && reads <= kTolerableRecomputation * size_of(node);
  }

  // As a batch does from the rows of a cache. A copy would also read what the mask hides.
  bool picks_for_attention(NodeId id) const {
    return graph_.picks_matrices(id) && std::ranges::all_of(uses_[id], [&](const Use& use) {
             return fusion_.groups.at(use.root).is_anchored_by<prim::Attention>(graph_);
           });
  }

  // Whether it is a reduction that another, or a scan, finishes.
  bool is_partial_reduction(NodeId id) const {
    if (!graph_[id].is<prim::Reduce>()) return false;
    while (consumers_[id].size() == 1 && consumers_[id][0] != kNoNode) {
      id = consumers_[id][0];
      if (!graph_[id].is<prim::View>()) return graph_[id].is<prim::Reduce, prim::Scan>();
    }
    return false;
  }

  // Whether it is a few steps on one tensor that others read too, with statistics of that tensor.
  bool adjusts_shared_tensor(NodeId id) const {
    bool has_statistics = false;
    for (int step = 0; step < kCheapOps && graph_[id].is<prim::Map>(); ++step) {
      std::set<NodeId> whole;
      for (const NodeId input : graph_[id].inputs) {
        const NodeId base = graph_.base_of(input);
        if (graph_[base].is<prim::Literal, prim::Iota>()) continue;
        if (size_of(graph_[base]) >= size_of(graph_[id])) {
          whole.insert(input);
        } else {
          has_statistics |= is_gpu_work(graph_[base]);
        }
      }
      if (whole.size() != 1) return false;
      id = *whole.begin();
      if (consumers_[id].size() > 1) return has_statistics;
    }
    return false;
  }

  bool has_room(NodeId id, const Use& use) {
    const Budget& budget = budgets_[use.root];
    int64_t atoms = 0;
    for (const Expr& at : use.coordinates) atoms += at.complexity();
    const size_t added = graph_[id].inputs.size();
    if (graph_[id].is<prim::Gather>() &&
        budget.loaded_indices + (added - 1) * uses_[id].size() > kMostLoadedIndices)
      return false;
    return budget.nodes < kMostNodes && atoms < kMostAtoms &&
           (added <= 1 || budget.tensors.size() + added <= kMostTensors);
  }

  bool ends_unfused_op(NodeId id) const {
    const std::vector<int>& ops = graph_[id].origin.ops;
    const auto is_unfused = [&](int op) { return unfused_ops_.contains(op); };
    const auto is_other_op = [&](NodeId reader) {
      return reader == kNoNode || graph_[reader].origin.ops != ops;
    };
    return std::ranges::any_of(ops, is_unfused) && std::ranges::any_of(consumers_[id], is_other_op);
  }

  bool is_cheap(NodeId id) const {
    const Node& node = graph_[id];
    if (facts_[id].arithmetic <= kCheapOps) return true;
    if (!node.is(MapOp::Cast)) return false;
    const Node& source = graph_[graph_.base_of(node.inputs[0])];
    return !is_gpu_work(source) ||
           (facts_[id].producer == kNoNode &&
            pumice::size_of(source.type.dtype) < pumice::size_of(node.type.dtype));
  }

  static uint64_t column_mask(const Group& group) {
    uint64_t mask = 0;
    for (const int id : group.column_ids()) mask |= uint64_t{1} << id;
    return mask;
  }

  double reads_of(const Use& use) const {
    if (use.reads > 0) return use.reads;
    const Group& group = fusion_.groups.at(use.root);
    const auto columns = static_cast<double>(product(group.columns).hint());
    const double rows = size_of(graph_[use.root]) / (group.column_axes.empty() ? 1 : columns);
    return (use.indices() & column_mask(group)) != 0 ? rows * columns : rows;
  }

  bool adopt_anchor(NodeId anchor, const Use& use) {
    Group& group = fusion_.groups.at(use.root);
    const Shape& shape = graph_[use.root].type.shape;
    if (graph_[anchor].type.shape != shape || use.coordinates != axes_of(shape)) return false;
    const NodeId preferred = facts_[use.root].producer;
    if (group.anchor == kNoNode && group.columns.empty() &&
        (preferred == kNoNode || preferred == anchor)) {
      group.anchor = anchor;
    }
    return group.anchor == anchor;
  }

  // A root that reads two or four neighbouring columns of a product, for each of its own.
  bool adopt_gates(NodeId anchor) {
    const std::vector<Use>& uses = uses_[anchor];
    Group& group = fusion_.groups.at(uses[0].root);
    Shape shape = graph_[group.root].type.shape;
    if (uses.size() < 2 || shape.empty() || group.anchor != kNoNode || !group.columns.empty())
      return false;
    const int gates = uses.size() == 2 ? 2 : kMostGates;
    std::vector reads(gates, Use{group.root, axes_of(shape)});
    for (int gate = 0; gate < gates; ++gate)
      reads[gate].coordinates.back() = reads[gate].coordinates.back() * gates + gate;
    shape.back() = shape.back() * gates;
    const auto is_gate = [&](const Use& use) { return std::ranges::count(reads, use) != 0; };
    if (graph_[anchor].type.shape != shape || !std::ranges::all_of(uses, is_gate)) return false;
    group.anchor = anchor;
    group.columns_per_result = gates;
    return true;
  }

  // Whether both are made from the gates of one product, as an LSTM's memory and output are.
  bool share_gates(NodeId id, NodeId root) const {
    const NodeId product = facts_[id].product;
    return product != kNoNode && product == facts_[root].product && graph_[root].is<prim::Map>() &&
           graph_[product].type.size() == kMostGates * graph_[id].type.size();
  }

  // Whether the root's kernel has the node at hand, once for each of its own results.
  bool passes_by(NodeId id, const Group& group) const {
    const Node& node = graph_[id];
    if (node.is<prim::Reduce>()) {
      return graph_[group.root].is<prim::Reduce>() && group.columns == columns_of(graph_, node);
    }
    const bool is_norm = group.column_axes == std::vector{graph_[group.root].type.rank() - 1};
    return node.is<prim::Map>() && facts_[id].producer == kNoNode &&
           (is_norm || (group.columns.empty() && share_gates(id, group.root)));
  }

  // A norm's kernel can store the residual sum that it reads, a recurrent step's its memory, and a
  // variance's its mean.
  bool adopt_as_byproduct(NodeId id) {
    const Node& node = graph_[id];
    const std::vector<Use>& uses = uses_[id];
    if (required_.contains(id) || ends_unfused_op(id)) return false;
    const Use first = *std::ranges::min_element(
        uses, {}, [&](const Use& use) { return std::pair{stages_[use.root], use.root}; });
    Group& group = fusion_.groups.at(first.root);
    const Shape& shape = graph_[first.root].type.shape;
    if (!passes_by(id, group) || !first.is_plain() || required_.contains(first.root) ||
        !has_room(id, first) || std::ranges::count(uses, first.root, &Use::root) != 1 ||
        product(shape) != node.type.size() ||
        flatten(first.coordinates, node.type.shape) != flatten(axes_of(shape), shape)) {
      return false;
    }
    group.byproducts[id] = first.coordinates;
    expand(id, first);
    return true;
  }

  bool adopt_reduction(NodeId reduce, const Use& use) {
    Group group = fusion_.groups.at(use.root);
    if (group.anchor != kNoNode) return false;
    const Shape wanted = columns_of(graph_, graph_[reduce]);
    if (group.columns.empty()) {
      const Shape& shape = graph_[use.root].type.shape;
      for (int axis = 0; axis < std::ssize(shape); ++axis) {
        if (shape[axis] == 1 || (use.indices() >> axis & 1) != 0) continue;
        group.column_axes.push_back(axis);
        group.columns.push_back(shape[axis]);
      }
      if (group.columns.empty()) group.columns = wanted;
    }
    if (product(group.columns) != product(wanted) || (use.indices() & column_mask(group)) != 0)
      return false;
    std::swap(group, fusion_.groups.at(use.root));
    if (reads_of(use) <= kTolerableRecomputation * size_of(graph_[reduce])) return true;
    std::swap(group, fusion_.groups.at(use.root));
    return false;
  }

  void add_use(NodeId id, Use use) {
    const NodeId base = graph_.base_of(id);
    if (!graph_[base].is<prim::Literal, prim::Iota>()) budgets_[use.root].tensors.insert(base);
    std::vector<Use>& uses = uses_[id];
    // Uses by one kernel tend to come together, so a value with thousands stays quick to add to.
    const auto recent = uses.end() - static_cast<std::ptrdiff_t>(std::min(uses.size(), kMostUses));
    if (std::find(recent, uses.end(), use) == uses.end()) uses.push_back(std::move(use));
  }

  // Passes a use of the node on to its inputs.
  void expand(NodeId id, const Use& use) {
    const Node& node = graph_[id];
    if (node.inputs.empty()) return;
    Budget& budget = budgets_[use.root];
    ++budget.nodes;
    budget.reached_anchor |= id == fusion_.groups.at(use.root).anchor;
    budget.tensors.erase(id);
    const auto read_whole = [&](NodeId input, double reads) {
      add_use(input, {use.root, axes_of(graph_[input].type.shape), reads});
    };
    if (const auto* view = node.as<prim::View>()) {
      const bool guarded = use.guarded || view->source.valid.at(use.coordinates) != 1;
      add_use(node.inputs[0],
              {use.root, at(view->source.coordinates, use.coordinates), use.reads, guarded});
    } else if (node.is<prim::Map>()) {
      for (const NodeId input : node.inputs) add_use(input, use);
    } else if (node.is<prim::Reduce>()) {
      const Group& group = fusion_.groups.at(use.root);
      Coordinates column;
      for (const int index : group.column_ids())
        column.push_back(Expr::index(index, group.columns[column.size()]));
      add_use(node.inputs[0], {use.root, reduced_coordinates(graph_, node, use.coordinates, column,
                                                             group.columns)});
    } else if (node.is<prim::Gather>()) {
      budget.loaded_indices += node.inputs.size() - 1;
      read_whole(node.inputs[0], kManyTimes);
      for (size_t i = 1; i < node.inputs.size(); ++i) add_use(node.inputs[i], use);
    } else if (node.is<prim::Concat>()) {
      // Every part is computed for every element, which is tolerable only with two.
      for (const NodeId input : node.inputs) {
        const double share = node.inputs.size() == 2 ? size_of(graph_[input]) / size_of(node) : 1;
        read_whole(input, reads_of(use) * share);
      }
    } else {
      for (size_t i = 0; i < node.inputs.size(); ++i) {
        const bool once =
            node.is<prim::Scan, prim::Scatter>() || (node.is<prim::Search>() && i == 1) ||
            (node.is<prim::Attention>() && (i == 0 || i >= prim::Attention::kFactors));
        read_whole(node.inputs[i], once ? size_of(graph_[node.inputs[i]]) : kManyTimes);
      }
    }
  }

  const Graph& graph_;
  const std::set<NodeId>& required_;
  const std::set<int>& unfused_ops_;
  const std::vector<int>& stages_;
  const std::vector<std::vector<NodeId>> consumers_;
  std::vector<std::vector<Use>> uses_;
  std::vector<Facts> facts_;
  std::map<NodeId, Budget> budgets_;
  Fusion fusion_;
};

// Where bindings are few they are shared, and two large tables do not fit in one.
bool needs_own_kernel(const Graph& graph, NodeId id, const Limits& limits) {
  const Node& node = graph[id];
  if (!node.is<prim::Gather>() || !lives_on_gpu(graph, id) || limits.has_many_bindings())
    return false;
  const Node& table = graph[node.inputs[0]];
  int64_t bytes = table.is_constant ? table.type.nbytes().hint() : 0;
  if (const Node& base = graph[graph.base_of(node.inputs[0])]; base.is<prim::Decode>()) {
    for (const NodeId plane : base.inputs) bytes += graph[plane].type.nbytes().hint();
  }
  return bytes > limits.binding_bytes / 4;
}

std::set<NodeId> values_to_store(const Graph& graph, const Partition& partition,
                                 const Limits& limits) {
  std::set<NodeId> required;
  for (const auto& [root, targets] : partition.exports) required.insert(root);
  for (const auto& [writer, position] : partition.state_writers) required.insert(writer);
  const std::vector<bool> live = graph.live();
  for (NodeId id = 0; id < graph.size(); ++id) {
    if (live[id] && needs_own_kernel(graph, id, limits)) required.insert(id);
  }
  return required;
}

}  // namespace

Fusion fuse(const Graph& graph, const Partition& partition, const Limits& limits,
            const std::set<int>& unfused_ops) {
  const std::set<NodeId> required = values_to_store(graph, partition, limits);
  Fusion fusion = Fuser(graph, required, unfused_ops, partition.stages).run();
  absorb_norms(fusion, graph, required, unfused_ops, partition.stages);
  if (limits.has_many_bindings()) absorb_scatters(fusion, graph, partition, unfused_ops);
  return fusion;
}

}  // namespace pumice
