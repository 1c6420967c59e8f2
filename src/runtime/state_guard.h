#pragma once

#include "runtime/gpu_program.h"

namespace pumice {

/// Keeps a call that fails from changing the state on the GPU, which kernels write in place.
///
/// Where every index follows from integer inputs and counters, as in a decoder's cache, the host
/// checks them before the call and nothing is copied. Otherwise the state is copied aside first.
class StateGuard {
 public:
  /// `states` are the present values, by position.
  StateGuard(const Blueprint& blueprint, const GpuProgram& gpu, const std::vector<Array>& states);

  /// `values` has the call's inputs. Throws Error for an index out of range.
  void begin(const Sizes& sizes, const cpu::Values& values);
  void commit();
  /// If not, a call that has begun must not be interrupted.
  bool can_roll_back() const { return needs_copy_; }
  void roll_back();

 private:
  struct Check {
    NodeId user;
    NodeId index;
    Expr extent;
    bool wraps_negative;
  };
  /// States that always hold the same value, which the host keeps up with.
  struct Counter {
    std::vector<NodeId> nodes;
    NodeId next;
    Array value;
  };

  std::vector<bool> find_host_nodes() const;
  std::vector<Check> find_checks() const;
  std::vector<NodeId> find_equal_nodes(const std::vector<bool>& needed,
                                       const std::vector<Array>& states) const;
  void verify(const Check& check, const Sizes& sizes) const;

  const SourceProgram& program_;
  std::shared_ptr<const Compilation> compilation_;
  const Graph& graph_;
  const GpuProgram& gpu_;
  bool needs_copy_ = false;
  std::unique_ptr<vulkan::Backup> backup_;
  std::vector<Check> checks_;
  std::vector<Counter> counters_;
  std::vector<NodeId> inputs_;
  std::vector<NodeId> targets_;
  cpu::Values constants_;
  cpu::Values values_;  // of the call in hand
};

}  // namespace pumice
