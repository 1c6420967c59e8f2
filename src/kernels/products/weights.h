// How a template reads weights in two halves: their bits first, and then what those mean.
#pragma once

#include "kernels/building/builder.h"
#include "kernels/glsl/emitter.h"

namespace pumice::templates {

/// The weights, if a template can work with their codes: those of the lanes fill their words in
/// order, and share a step and a base.
const DecodedWeight* codes_in_order(const Kernel& kernel);
/// An outline filled so that the matrix units take its low-bit weights as codes, `weight_lanes` to
/// a load. Nothing if they cannot.
std::optional<Kernel> with_codes(const Kernel& outline, int weight_lanes,
                                 const KernelBuilder& builder, const Group& group,
                                 const Destinations& destinations);

/// `load_weights` gives the `Weights` of WEIGHT_LANES of a column of B. `decode` turns those into
/// codes of CODE_BITS with their step and base if they are in order, or else into floats. Bytes
/// stay as they are.
std::string weight_functions(const Kernel& kernel, glsl::Memory& memory);

}  // namespace pumice::templates
