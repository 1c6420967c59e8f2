#pragma once

#include "kernels/template.h"

namespace pumice::templates {

/// A template that gives each row of its anchor to one workgroup.
class WholeRows : public Template {
 protected:
  Kernel build(const KernelBuilder& builder, const Group& group,
               const Destinations& destinations) const override;
  std::vector<Tile> tiles(const Problem& problem, const DeviceProfile& profile) const override;
  Expr grid(const Kernel& kernel, const Tile& /*tile*/) const override { return kernel.rows; }
  std::string variant(const Kernel& /*kernel*/, const Tile& /*tile*/) const override {
    return std::string(name());
  }
  std::string rule(const Kernel& /*kernel*/, const DeviceProfile& /*profile*/) const override {
    return "a workgroup for each row";
  }

  /// Whether it works in its first destination, which is then its second operand.
  virtual bool works_in_place() const { return false; }
  /// The holes, and `ELEMENT` for the operand's type.
  static std::string row_holes(const Kernel& kernel, const Tile& tile, const DeviceProfile& profile,
                               glsl::Memory& memory);
};

}  // namespace pumice::templates
