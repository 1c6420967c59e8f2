#pragma once

#include <map>

#include "backends/vulkan/device.h"
#include "runtime/weights.h"

namespace pumice {

/// The state of one instance. Each tensor lies where the form that last used it wanted it, so forms
/// that agree on a place never move it.
class States {
 public:
  struct Place {
    vulkan::SharedMemory memory;  // null for the host
    int64_t offset = 0;
    bool operator==(const Place&) const = default;
  };
  struct Slot {
    StoredArray initial;  // which identifies it
    Place place;
    /// Its value, if it is on the host. Nothing, while that is still `initial`.
    std::optional<Array> value;
    /// Nothing else has the memory of `value`, so calls may write to that.
    bool is_private = false;
  };
  using Wanted = std::vector<std::pair<Slot*, Place>>;

  /// `device` is null for the CPU.
  explicit States(std::shared_ptr<vulkan::Device> device) : device_(std::move(device)) {}

  /// It lasts as long as this does.
  Slot& slot_for(const StoredArray& initial);
  /// This instance's memory for an allocation of state. Null for null.
  vulkan::SharedMemory memory_for(const std::shared_ptr<Allocation>& allocation);

  /// Moves each slot to its place. If that fails, each still has its value somewhere.
  void arrange(const Wanted& wanted);
  void move_to_host(Slot& slot);
  Array read(const Slot& slot) const;
  /// Overwrites slots that are on the device, where they lie.
  void write_in_place(const Wanted& slots, const std::vector<Array>& values) const;
  /// Every slot has its initial value again, and later ones lie on `device`.
  void reset(std::shared_ptr<vulkan::Device> device);

  /// The device failed while a call was being taken back. Only `reset` mends that.
  bool is_lost = false;
  void require_intact() const;

 private:
  std::shared_ptr<vulkan::Device> device_;
  std::multimap<Blob::Place, Slot> slots_;
  std::map<std::shared_ptr<Allocation>, std::weak_ptr<const vulkan::Memory>> memories_;
};

}  // namespace pumice
