#pragma once

#include <deque>
#include <map>
#include <string>
#include <vector>

#include "base/fail.h"
#include "ir/primitives.h"

namespace pumice {

using NodeId = int;
constexpr NodeId kNoNode = -1;

/// Work on constants is done at load if it gives no more than this, or little more than it reads.
constexpr int64_t kAlwaysFoldedElements = int64_t{1} << 20;

enum class Unit : uint8_t { Gpu, Cpu };

/// Which of the user's ops a node does work for, and where they were placed.
struct Origin {
  std::vector<int> ops;  // positions in the source program's list of ops, ascending
  Unit unit = Unit::Gpu;

  void include(const Origin& other);
};

struct Node {
  Primitive primitive;
  TensorType type;
  std::vector<NodeId> inputs;
  Origin origin;
  /// The measured nodes that its sizes or positions depend on, directly or through views.
  std::vector<NodeId> measures;
  /// Known at load, so never computed during a call.
  bool is_constant = false;
  /// Held in half precision wherever the GPU stores it, although its type is float32.
  bool stored_as_half = false;
  /// Held in float32, and once more in half precision for the products that read it.
  bool has_half_copy = false;
  /// A float32 product that may round its operands to half precision.
  bool multiplies_halves = false;

  template <typename P>
  const P* as() const {
    return std::get_if<P>(&primitive);
  }
  template <typename... P>
  bool is() const {
    return (std::holds_alternative<P>(primitive) || ...);
  }
  bool is(MapOp op) const { return is<prim::Map>() && as<prim::Map>()->op == op; }
  bool multiplies_bytes() const { return is<prim::Matmul>() && as<prim::Matmul>()->widens; }
  bool normalizes() const { return is<prim::Matmul>() && as<prim::Matmul>()->norm; }
  /// Whether it does work during a call. Other nodes belong to no unit.
  bool computes() const {
    return !is_constant && !is<prim::Input, prim::State, prim::Literal, prim::Iota, prim::View>();
  }
};

/// Something that must hold of the sizes of a call.
struct Requirement {
  Expr condition;
  std::string description;
  /// The sizes from data that it speaks of, as positions in `Graph::measured`.
  std::vector<int> measured;
};

/// Something that must hold of the values of a call. If it does not, the call has no effect.
struct Assertion {
  NodeId holds;  // a bool of rank 0
  std::vector<int> ops;
  std::string failure;  // what to say if it is false
};

/// What is known beforehand of a size that depends on data.
struct MeasuredSize {
  int64_t least;
  int64_t most;
  /// What memory is first planned for, and what passes prepare for.
  int64_t likely;
  int64_t large;
};

struct StateSlot {
  StoredArray initial;
  NodeId next = kNoNode;  // its value once the call ends
  Unit unit = Unit::Cpu;  // where it stays between calls
};

class Graph;

/// What a rewrite took for granted of a constant. Other weights may need another rewrite.
struct Premise {
  /// Its one output is that constant.
  std::shared_ptr<const Graph> graph;
  /// The constant's one value. With none, it is a vector of moderate scales.
  std::optional<double> number;
};

/// A functional graph of primitives. Each node comes after its inputs.
class Graph {
 public:
  /// Adds a node with `current_origin`.
  NodeId add(Primitive primitive, TensorType type, std::vector<NodeId> inputs);
  void require(const Expr& condition, const std::string& description);

  const Node& operator[](NodeId id) const { return nodes_[id]; }
  Node& operator[](NodeId id) { return nodes_[id]; }
  int size() const { return static_cast<int>(nodes_.size()); }

  /// What the host reads of every call: the assertions, then the outputs.
  std::vector<NodeId> answers() const;
  /// Those, the next value of each state, and the measured nodes.
  std::vector<NodeId> results() const;
  /// Which nodes the results depend on.
  std::vector<bool> live() const;
  /// For each node, the distinct live nodes that read it. Being a result counts as `kNoNode`.
  std::vector<std::vector<NodeId>> consumers() const;
  /// The first node under `id` that is not a view.
  NodeId base_of(NodeId id) const;
  /// All the views between `id` and its base, as one.
  IndexMap view_of_base(NodeId id) const;
  /// Whether it is `stack[indices]` with a vector of indices, which leaves each matrix as it lies.
  bool picks_matrices(NodeId id) const;

  std::vector<NodeId> outputs;
  std::vector<StateSlot> states;
  std::vector<Requirement> requirements;
  std::vector<Assertion> assertions;
  std::vector<Premise> premises;
  /// For each node of the graph as first lowered, the node here with the same value, if any.
  std::vector<NodeId> descendants;
  /// Sizes that depend on data: symbol `first_measured_symbol + i` is the value of `measured[i]`,
  /// an int64 of rank 0 on the host. What uses it runs in a stage after that which counted.
  std::vector<NodeId> measured;
  std::vector<MeasuredSize> measured_sizes;
  int first_measured_symbol = 0;
  /// The measured symbols in `expr`, as positions in `measured`.
  std::vector<int> measured_in(const Expr& expr) const;
  /// Sizes that differ as expressions may be tied by a requirement, if they agree in the example.
  /// Those that depend on data have none.
  bool may_agree(const Expr& a, const Expr& b) const {
    return a.hint() == b.hint() || !measured_in(a - b).empty();
  }
  /// `sizes`, and `guess` for each measured one that they lack.
  Sizes with_measured(Sizes sizes, int64_t MeasuredSize::* guess = &MeasuredSize::likely) const;
  /// The first that these sizes break, if any. Those on measured sizes cannot be told yet.
  const Requirement* broken_requirement(const Sizes& sizes) const;

  /// The half precision that nodes' flags speak of.
  DType half_dtype = DType::Float16;

  Origin current_origin;
  /// While a branch is lowered, the bool of rank 0 that says whether it is taken.
  NodeId current_predicate = kNoNode;
  /// While lowering: the input that is the key of random numbers, and how many tensors it has
  /// given.
  NodeId random_key = kNoNode;
  int64_t draws = 0;
  /// While lowering: the positions that each mask selects, under each predicate.
  std::map<std::pair<NodeId, NodeId>, NodeId> selections;
  /// While lowering: conditions that a trace asserts, although eager PyTorch does not need them.
  std::vector<Expr> idle_conditions;

 private:
  std::deque<Node> nodes_;  // A deque, so that references survive `add`.
};

/// Fails if a node breaks the rules of its primitive, and blames `maker`.
void verify(const Graph& graph, std::string_view maker);
/// A line for each live node, in the form that docs/contributing.md describes.
std::string to_string(const Graph& graph);

}  // namespace pumice
