#pragma once

#include <optional>

#include "backends/vulkan/transfers.h"
#include "device/commands.h"

namespace pumice::vulkan {

/// The memory that command lists run in. Weights and state may be shared, and the rest is its own.
class Arenas {
 public:
  /// `saved_state_bytes` has a size for each of `states`.
  Arenas(std::shared_ptr<Device> device, std::vector<SharedMemory> states,
         const std::vector<int64_t>& saved_state_bytes, int64_t fault_bytes);

  void use_weights(std::vector<SharedMemory> weights) { weights_ = std::move(weights); }
  /// Grows its own allocations to what the plan and its staging need. If one that existed grew,
  /// older recordings are void.
  bool reserve(const CommandList& plan, const std::vector<int64_t>& staging);
  const Memory& memory_of(const Range& range) const;
  const Memory& staging(size_t allocation) const { return *staging_[allocation]; }
  /// After the host writes what crosses, and before it reads that.
  void flush() const { with_staging(inputs_.get(), &Memory::flush); }
  void invalidate() const { with_staging(results_.get(), &Memory::invalidate); }
  /// Where the states of an allocation are copied aside.
  const Memory& saved_states(int allocation) const { return *saved_states_[allocation]; }
  /// What kernels have reported since `clear_faults`.
  const std::byte* faults() const { return faults_.value().data(); }
  void clear_faults() const;
  void fetch_faults() const;
  Device& device() const { return *device_; }
  /// Weights, state with its saved copies, and activations.
  int64_t device_bytes() const;

 private:
  void with_staging(const Memory* in_place, void (Memory::*act)() const) const;

  std::shared_ptr<Device> device_;
  std::vector<SharedMemory> weights_;  // Each of these is null where it is not needed.
  std::vector<SharedMemory> states_;
  std::vector<SharedMemory> saved_states_;
  std::optional<Memory> faults_;
  std::vector<std::unique_ptr<Memory>> activations_;
  std::vector<std::unique_ptr<Memory>> staging_;
  std::unique_ptr<Memory> inputs_;
  std::unique_ptr<Memory> results_;
};

}  // namespace pumice::vulkan
