#pragma once

#include "kernels/template.h"

namespace pumice::templates {

/// A template whose anchor works along its last axis. Its columns are those of the result, and its
/// depth is the length of the first operand.
class AlongRows : public Template {
 protected:
  Kernel build(const KernelBuilder& builder, const Group& group,
               const Destinations& destinations) const override;
  /// Threads that work alone need no shape.
  std::vector<Tile> tiles(const Problem& /*problem*/,
                          const DeviceProfile& /*profile*/) const override {
    return {Tile{}};
  }
  std::string variant(const Kernel& /*kernel*/, const Tile& /*tile*/) const override {
    return std::string(name());
  }

  virtual int most_lanes() const { return 1; }
  /// The holes, and `ELEMENT` for the first operand's type. With `most_lanes`, `load_0` gives
  /// lanes.
  std::string row_holes(const Kernel& kernel, const Tile& tile, const DeviceProfile& profile,
                        glsl::Memory& memory) const;
};

/// What the templates of a Sort share: its fields, and `comes_before`.
std::string sort_holes(const prim::Sort& sort);

}  // namespace pumice::templates
