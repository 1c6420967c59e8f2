#pragma once

#include <functional>
#include <map>
#include <unordered_map>

#include "kernels/group.h"
#include "kernels/kernel.h"

namespace pumice {

/// Gives the buffer of a node that kernels read from memory, and nothing for one they compute.
using BufferLookup = std::function<std::optional<BufferId>(NodeId)>;

/// Adds to a kernel the scalar expression for a node at given coordinates.
class Inliner {
 public:
  Inliner(const Graph& graph, const Group& group, const std::vector<Buffer>& buffers,
          BufferLookup lookup, Kernel& kernel);

  /// Memory is read only where `guard` holds.
  ScalarId value(NodeId id, const Coordinates& coordinates, const Expr& guard = 1);
  /// The same, but zero where `guard` fails.
  ScalarId value_or_zero(NodeId id, const Coordinates& coordinates, const Expr& guard);
  /// The root itself, with its anchor as the accumulator.
  ScalarId root(const Coordinates& coordinates);
  /// The store of one of the group's scatters, for the root at `coordinates`.
  Store scatter_from_root(NodeId scatter, BufferId target, const Coordinates& coordinates);
  ScalarId load(BufferId buffer, const Coordinates& coordinates, const Expr& guard = 1);
  ScalarId integer(const Expr& value, DType dtype);

  /// The position in `shape` that `map` gives at `coordinates`, reading the last inputs of `node`.
  Coordinates resolve(const IndirectMap& map, const Node& node, const Shape& shape,
                      const Coordinates& coordinates, const Expr& guard = 1);
  /// The Checked scalars for the loaded indices in a mask.
  std::vector<ScalarId> checked_in(uint64_t indices) const;

  /// The coordinates that reductions run over, in the order of the group's columns.
  Coordinates column;
  /// False in a norm that every workgroup repeats, where rounding would cost more than the rest.
  bool rounds_to_half = true;
  /// The value under the operand in hand, which is read from its half copy if it has one.
  NodeId multiplied = kNoNode;
  /// Which of the template's results the anchor is, at given coordinates.
  std::function<Expr(const Coordinates&)> result_number = [](const Coordinates&) { return 0; };

 private:
  /// Gives the scalar of a node's input, at coordinates and under a guard.
  using Reader = std::function<ScalarId(NodeId, const Coordinates&, const Expr&)>;

  ScalarId add(Scalar scalar);
  ScalarId compute(NodeId id, const Coordinates& coordinates, const Expr& guard);
  /// For a Literal, an Iota, a View or a Map, which may be of another graph than the kernel's.
  ScalarId elementwise(const Graph& graph, const Node& node, const Coordinates& coordinates,
                       const Expr& guard, const Reader& read);
  ScalarId decode(const Node& node, const Coordinates& coordinates, const Expr& guard);
  ScalarId select(const Expr& condition, ScalarId value, ScalarId otherwise);
  ScalarId literal(Number number, DType dtype);
  ScalarId concat(const Node& node, const Coordinates& coordinates, const Expr& guard);

  struct Visit {
    NodeId id;
    Coordinates coordinates;
    Expr guard;
    NodeId multiplied;
    ScalarId scalar;
  };

  const Graph& graph_;
  const Group& group_;
  const std::vector<Buffer>& buffers_;
  BufferLookup lookup_;
  Kernel& kernel_;
  Origin origin_;
  std::unordered_multimap<size_t, Visit> visits_;
  std::map<int, ScalarId> checked_;  // by index id
};

}  // namespace pumice
