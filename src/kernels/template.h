// A template is one way to run a group on the GPU. Each has a folder, and a line in templates.cpp.
#pragma once

#include <string>
#include <vector>

#include "kernels/building/builder.h"
#include "kernels/glsl/emitter.h"
#include "kernels/problem.h"
#include "kernels/tile.h"

namespace pumice {

/// What one thread does with a tile, as its template estimates that.
struct Footprint {
  double registers = 0;
  /// The multiplications that an element serves once it is loaded into a register. 0 if it is no
  /// product.
  double multiplies_per_load = 0;
};

class Template {
 public:
  virtual ~Template() = default;

  /// The first word of its problems' names. Tuning files hold it, so it never changes.
  virtual std::string_view name() const = 0;

  /// The condition on the sizes under which it can run the group: 0 for never, 1 for always.
  virtual Expr accepts(const Graph& graph, const Group& group) const = 0;
  /// Whether `build` may be given a group whose first operand holds a norm along the depth.
  virtual bool absorbs_norms() const { return false; }
  /// Whether its workgroups can go on to run a Sequel, and whether its kernels can be one.
  virtual bool takes_sequel() const { return false; }
  virtual bool can_be_sequel() const { return false; }
  /// Chooses extents and lanes, and fills the holes. Throws DoesNotFit.
  virtual Kernel build(const KernelBuilder& builder, const Group& group,
                       const Destinations& destinations) const = 0;

  /// Adds what `tiles` must know of the kernel, beyond its extents and lanes.
  virtual void describe(const Kernel& /*kernel*/, Problem& /*problem*/) const {}
  /// Every tile that is right for the problem and fits the device, best first. Throws DoesNotFit if
  /// there is none.
  virtual std::vector<Tile> tiles(const Problem& problem, const DeviceProfile& profile) const = 0;
  /// Where a driver spills registers, the next tile that needs fewer is tried.
  virtual Footprint footprint(const Problem& /*problem*/, const Tile& /*tile*/,
                              const DeviceProfile& /*profile*/) const {
    return {};
  }
  /// How many times it goes over its tensors.
  virtual double passes(const Kernel& /*kernel*/, const Sizes& /*sizes*/) const { return 1; }
  /// The number of workgroups, in terms of the sizes.
  virtual Expr grid(const Kernel& kernel, const Tile& tile) const = 0;

  /// Whether its shader needs subgroups of the profile's size.
  virtual bool uses_subgroups(const Kernel& /*kernel*/, const Tile& /*tile*/,
                              const DeviceProfile& /*profile*/) const {
    return false;
  }
  /// Its functions, its shared memory and `main`.
  virtual std::string emit(const Kernel& kernel, const Tile& tile, const DeviceProfile& profile,
                           glsl::Memory& memory) const = 0;

  /// For reports, such as "matmul cooperative 64x32x128".
  virtual std::string variant(const Kernel& kernel, const Tile& tile) const = 0;
  /// For reports: in words, how `tiles` finds the first.
  virtual std::string rule(const Kernel& kernel, const DeviceProfile& profile) const = 0;
};

struct TemplateChoice {
  const Template* kind;
  Expr condition;  // on the sizes
};

/// The templates that run a group. At any sizes, the condition of exactly one holds.
std::vector<TemplateChoice> choose_templates(const Graph& graph, const Group& group);
/// The one that can run it at all sizes.
const Template& general_template(const Graph& graph, const Group& group);

}  // namespace pumice
