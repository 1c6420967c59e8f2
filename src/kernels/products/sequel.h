// A product and the Rows kernel after it, in one dispatch. A tile has all the rows of the product,
// so whatever reads only its columns need not wait for other workgroups.
#pragma once

#include "kernels/template.h"

namespace pumice::templates {

/// Nothing unless the product is on the matrix units, and each column of `next` comes from the same
/// column of the product's one result, which nothing else may read. It does not ask whether a tile
/// fits, or whether it pays.
std::optional<Kernel> with_sequel(const Kernel& product, const Kernel& next,
                                  const std::vector<Buffer>& buffers);

struct SequelText {
  /// Without its sequel's stores, and with its own going to shared memory.
  Kernel product;
  /// That memory and `run_sequel`, which does nothing if there is no sequel.
  std::string text;
};
SequelText emit_sequel(const Kernel& kernel, const Tile& tile, const DeviceProfile& profile,
                       glsl::Memory& memory);

}  // namespace pumice::templates
