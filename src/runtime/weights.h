#pragma once

#include <map>

#include "backends/cpu/blocks.h"
#include "backends/vulkan/device.h"
#include "compiler/executable.h"

namespace pumice {

/// A finite value was too large for the half precision that these source ops round it to. It is no
/// Error, since the call is made again.
struct HalfOverflow : std::exception {
  explicit HalfOverflow(std::set<int> products) : products(std::move(products)) {}
  std::set<int> products;
};

/// One allocation of weights or of state, which several executables may use.
struct Allocation {
  explicit Allocation(int64_t bytes) : bytes(bytes) {}

  const int64_t bytes;
  /// The rest is for weights, since each instance has memory of its own for state.
  const vulkan::Device* device = nullptr;
  vulkan::SharedMemory memory;
  /// The offsets of the weights that are there, each with whether it was within its dtype's range.
  std::map<int64_t, bool> loaded;
  /// Until it is first loaded: the one with the same weights, but for those at `replaced`.
  std::shared_ptr<Allocation> predecessor;
  std::set<int64_t> replaced;
};

/// To hold what `old` does, but for other weights at these offsets.
std::shared_ptr<Allocation> successor_of(const std::shared_ptr<Allocation>& old,
                                         std::set<int64_t> replaced);

/// Null for those that a schedule does not use.
using Allocations = std::vector<std::shared_ptr<Allocation>>;

/// Sends the weights that are not on `device` yet, and gives their memory. Throws HalfOverflow.
std::vector<vulkan::SharedMemory> load_weights(const std::shared_ptr<vulkan::Device>& device,
                                               const Executable& executable,
                                               const Allocations& allocations);

/// Fails now if `load_weights` would need a part of the file that has been overwritten, or could
/// not encode a weight.
void require_loadable(const Executable& executable, const Allocations& allocations);

/// Writes `value`, or a part of it, as `stored`. False if that rounds a float32 beyond the range of
/// half precision.
bool write_as(DType stored, const Array& value, std::byte* out, std::optional<cpu::Part> part = {});

}  // namespace pumice
