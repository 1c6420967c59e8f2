#pragma once

#include "compiler/schedule/fusion.h"
#include "compiler/schedule/schedule.h"
#include "kernels/building/builder.h"

namespace pumice {

/// Which buffer holds each stored value. It adds buffers to a schedule as kernels ask for them,
/// along with the uploads and downloads of those that cross. `place_buffers` says where they lie.
class BufferAssignment {
 public:
  BufferAssignment(const Graph& graph, const Partition& partition, const Fusion& fusion,
                   Schedule& schedule)
      : graph_(graph), partition_(partition), fusion_(fusion), schedule_(schedule) {}

  BufferId add(TensorType type, Arena arena, NodeId node = kNoNode);
  /// A buffer that suits the value of `id`, and does not hold it yet.
  BufferId add_for(NodeId id, Arena arena = Arena::Activations);
  /// The buffer of a State node.
  BufferId add_state(NodeId id);
  /// Where the host reads `target`, which is `root` or a view of it.
  Destination add_export(NodeId root, NodeId target);
  /// All that the group's kernel writes: for the host, for later kernels, and byproducts.
  Destinations add_results(const Group& group);

  /// From now on `buffer` holds `id`, in place of whatever it held.
  void assign(NodeId id, BufferId buffer);
  std::optional<BufferId> find(NodeId id) const;
  /// The same, but a weight or an upload gets its buffer when it is first read.
  std::optional<BufferId> to_read(NodeId id);
  BufferId of_state(int position) const { return states_.at(position); }
  NodeId latest_value_in(BufferId buffer) const { return latest_values_.at(buffer); }

 private:
  std::optional<BufferId> add_half_copy(BufferId original);

  const Graph& graph_;
  const Partition& partition_;
  const Fusion& fusion_;
  Schedule& schedule_;
  std::map<NodeId, BufferId> buffers_;
  std::map<BufferId, NodeId> latest_values_;
  std::map<int, BufferId> states_;  // by position
};

/// The type of the node's value in the GPU's memory.
TensorType stored_type_of(const Graph& graph, NodeId id);

}  // namespace pumice
