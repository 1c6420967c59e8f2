// The kernels of the Rows template that the scheduler asks for by name, since no group describes
// them.
#pragma once

#include "kernels/template.h"

namespace pumice::templates {

/// Computes any node's value, on behalf of `root`, into `target`.
Kernel build_copy(const KernelBuilder& builder, NodeId root, NodeId source, BufferId target);
/// Writes the updates of a Scatter into a buffer that holds its base.
Kernel build_scatter(const KernelBuilder& builder, NodeId scatter, BufferId target);
/// Saves the elements of `state` that the Scatter would overwrite, and their int32 offsets.
Kernel build_undo_log(const KernelBuilder& builder, NodeId scatter, BufferId state, BufferId values,
                      BufferId positions);

const Template& rows_template();
Kernel build_rows(const KernelBuilder& builder, const Group& group,
                  const Destinations& destinations);

}  // namespace pumice::templates
