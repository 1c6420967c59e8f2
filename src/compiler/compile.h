// The compiler. It opens no file and no device, prints nothing and changes nothing that it is
// given. Of the weights it reads only single numbers and the scales that it may fold.
#pragma once

#include <optional>

#include "compiler/executable.h"

namespace pumice {

/// With no profile, everything is on the CPU. Weights and state go where `placed` has the same,
/// unless that would cost a slower kernel.
Executable compile(SourceProgram program, const std::optional<DeviceProfile>& profile,
                   CompileOptions options, const Layout& placed = {});

/// `other`, with the ops of `rejected` one step plainer: on the base tier, unfused, then on the
/// CPU. It has any further adjustments that `sizes` need.
Executable demote(const Executable& other, const KernelsRejected& rejected, const Sizes& sizes,
                  const Layout& placed);

/// `other`, with these source ops in float32, and no norm folded.
Executable promote(const Executable& other, std::set<int> float32_ops, const Layout& placed);
/// `other`, with these inputs stored as they are given.
Executable unround_inputs(const Executable& other, std::set<int> positions, const Layout& placed);

}  // namespace pumice
