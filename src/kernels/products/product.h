// What the templates for matrix products and for attention have in common.
#pragma once

#include <algorithm>
#include <cmath>

#include "kernels/template.h"

namespace pumice::templates {

constexpr double real(auto value) { return static_cast<double>(value); }

/// How many registers each of a workgroup's threads can have before the driver spills some.
inline int most_registers(const Core& core, int threads) {
  return std::min(core.thread_registers, core.registers / threads);
}

/// How many workgroups share a core at once.
inline double resident_groups(const Core& core, int threads, double registers,
                              int64_t shared_bytes) {
  constexpr int64_t kReservedBytes = 1024;
  return std::max(
      1.0, std::floor(std::min({core.registers / (registers * threads),
                                core.shared_memory_bytes / real(shared_bytes + kReservedBytes),
                                real(core.threads) / threads})));
}

/// A problem, and the units that work on it.
struct Product : Problem {
  Product(const Problem& problem, const DeviceProfile& profile)
      : Problem(problem),
        fragment(fragment_of(uses_matrix_units, operand_lanes, profile)),
        unit_threads(uses_matrix_units ? profile.subgroup_size : 1) {}

  /// The shared memory that a norm and a sequel take.
  int64_t extra_bytes(const Tile& tile) const {
    constexpr int kPartialBytes = kVectorHalves * sizeof(float);
    return (normalizes ? tile.rows * int64_t{sizeof(float)} : 0) +
           (kept_bytes != 0
                ? rows * tile.columns * kept_bytes + int64_t{tile.threads} * kPartialBytes
                : 0);
  }
  /// Few columns leave a sequel as many workgroups as it can have.
  bool suits_sequel(const Tile& tile) const {
    return kept_bytes == 0 || (tile.rows >= rows && tile.columns <= 32);
  }

  MatrixShape fragment;
  int unit_threads;
};

/// Orders tiles by estimated time or, where compiling is what takes time, by length of code. Those
/// that lack registers come last: they are right, and tuning may find that one does not spill.
class Ranking {
 public:
  explicit Ranking(const DeviceProfile& profile)
      : prefers_short_code_(profile.tuning.slow_compiler) {}

  void add(const Tile& tile, double time, double code_length, double lacking_registers = 0) {
    entries_.emplace_back(std::max(lacking_registers, 0.0), prefers_short_code_ ? code_length : 0,
                          time, tile);
  }

  bool empty() const { return entries_.empty(); }

  std::vector<Tile> best_first() && {
    if (entries_.empty()) fail<DoesNotFit>("no tile fits the device's shared memory");
    std::ranges::sort(entries_);
    std::vector<Tile> tiles;
    for (const auto& entry : entries_) tiles.push_back(std::get<Tile>(entry));
    return tiles;
  }

 private:
  bool prefers_short_code_;
  std::vector<std::tuple<double, double, double, Tile>> entries_;
};

/// A template that multiplies tiles, on the matrix units if it may.
class TiledProduct : public Template {
 protected:
  bool uses_subgroups(const Kernel& kernel, const Tile& tile,
                      const DeviceProfile& profile) const override {
    return kernel.uses_matrix_units &&
           !(tile.in_fragments && profile.tuning.emulate_matrix_registers);
  }
  std::string rule(const Kernel& kernel, const DeviceProfile& profile) const override {
    const bool lacks_units = kernel.scalars[kernel.operands[0]].dtype == DType::BFloat16 &&
                             !profile.features.bfloat16_matrices;
    return fmt::format("the least estimated time on {} cores{}", profile.cores,
                       lacks_units ? ", in float32 for lack of bfloat16_matrices" : "");
  }
  /// For a variant's name.
  static const char* tier_of(const Kernel& kernel, const Tile& tile) {
    return kernel.uses_matrix_units ? "cooperative" : (tile.depth == 0 ? "registers" : "shared");
  }
  static const char* path_of(const Tile& tile) {
    if (tile.shares_operands) return " in registers via shared";
    return tile.in_fragments ? " in registers" : "";
  }
};

/// A kernel of `kind` with the extents of the group's anchor, and nothing in its holes.
Kernel outline_product(const Template& kind, const KernelBuilder& builder, const Group& group,
                       bool may_use_matrix_units);
/// Fills the holes of an outline. Its stores have at most `most_lanes`.
void fill_product(Kernel& kernel, const KernelBuilder& builder, const Group& group,
                  const Destinations& destinations, int most_lanes);
/// A workgroup for each tile of the result.
Expr product_grid(const Kernel& kernel, const Tile& tile);

/// For a variant's name.
inline const char* integers_of(const Kernel& kernel) {
  if (kernel.operand_dtype != DType::Int8) return "";
  return kernel.features.integer_dot ? " int8 dot" : " int8";
}

inline bool is_grouped(const Kernel& kernel) {
  return std::holds_alternative<prim::GroupedMatmul>(kernel.primitive);
}
/// `GROUPED`, and what says which rows a tile has. It comes after the holes.
std::string row_definitions(const Kernel& kernel, glsl::Memory& memory);

/// Whether `id` is stored weights, or low-bit ones that are decoded as they are read.
bool is_weight(const Graph& graph, NodeId id);
/// Whether it is low-bit weights, whose range the host checks as it loads their scales.
bool is_checked_at_load(const Graph& graph, NodeId id);

}  // namespace pumice::templates
