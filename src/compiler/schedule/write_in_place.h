// The kernels that overwrite a buffer where that is safe: scatters, and the writes of state.
#pragma once

#include "compiler/schedule/draft.h"

namespace pumice {

/// Whether the node is a scatter that changes so little of a state that a log of what it overwrites
/// is cheaper than a copy.
bool suits_undo_log(const Graph& graph, NodeId id);

/// Adds the kernel that saves what the scatter will overwrite in `target`, if it suits one, and
/// says whether it did.
bool add_undo_log(Draft& draft, NodeId scatter, BufferId target);

/// In place if the base is not needed again, which is how a cache is updated without a copy.
void add_scatter(Draft& draft, NodeId scatter);

/// Straight into `state` if each thread reads only what it then writes. Otherwise it gives false,
/// and the root has a buffer of its own, to be copied once nothing reads the state any more.
bool add_state_write(Draft& draft, const Group& group, BufferId state);

}  // namespace pumice
