// What a back end is told to do. It is all numbers, so a back end knows no graph and no tile.
#pragma once

#include <compare>
#include <cstdint>
#include <optional>
#include <vector>

namespace pumice {

using BufferId = int;

/// Faults lie in the host's memory, so that a call with none pays nothing to clear or fetch them.
/// Inputs and Results have small activations that cross without a copy: the host writes the first
/// into the device's memory, and kernels write the second into the host's.
enum class Arena : uint8_t { Weights, Activations, State, Faults, Inputs, Results };

/// Bytes within one allocation of an arena.
struct Range {
  Arena arena;
  int allocation;
  int64_t offset;
  int64_t bytes;

  bool overlaps(const Range& other) const {
    return arena == other.arena && allocation == other.allocation &&
           offset < other.offset + other.bytes && other.offset < offset + bytes;
  }
};

/// What the sizes of a call decide about a kernel's shader.
struct Reach {
  /// Whether it must compute with sizes in 64 bits.
  bool is_wide = false;
  /// The buffers that it finds by addresses, which follow the other push constants.
  std::vector<BufferId> addressed;
  /// Whether those are all its buffers, and none too large for a binding. It then has no bindings.
  bool is_unbound = false;
  /// If there are any, it is only for these sizes, so that the driver can fold them.
  std::vector<int64_t> sizes;

  auto operator<=>(const Reach&) const = default;
};

/// The size of a push constant that holds an address.
constexpr int kAddressBytes = 8;

struct Dispatch {
  int kernel;
  std::vector<Range> bindings;
  std::vector<int32_t> push_constants;
  /// Whether it touches memory that dispatches since the last barrier conflict with.
  bool needs_barrier;
  Reach reach;
  /// Where each of `reach.addressed` starts.
  std::vector<Range> addresses;
  int64_t workgroups = 0;
  /// As many flops as take as long as all that it does, its loads and stores included.
  double work = 0;
};

/// How many flops take as long as moving one byte, on a GPU with slow memory.
constexpr double kWorkPerByte = 16;

/// A buffer that crosses between the host and the device, without its padding.
struct Transfer {
  BufferId buffer;
  int64_t bytes;
  /// How many of the stage's dispatches need not wait for an upload, or must precede a download.
  int after_dispatches = 0;
  /// It lies in Inputs or Results.
  bool is_in_place = false;
};

/// The elements of a state that a scatter overwrites, kept until the call is known to be good.
struct UndoLog {
  int kernel;  // which fills it
  BufferId state;
  BufferId values;
  BufferId positions;  // int32 offsets into the state
};

/// One partition of work on the device.
struct CommandStage {
  struct Undo : UndoLog {
    int64_t entries;
    int64_t element_bytes;
    int64_t state_elements;
  };

  std::vector<Transfer> uploads;
  /// Copied aside before the dispatches, each to its own offset.
  std::vector<BufferId> saved_states;
  /// Filled with zeros before the dispatches.
  std::optional<BufferId> cleared;
  std::vector<Dispatch> dispatches;
  std::vector<Undo> undos;
  std::vector<Transfer> downloads;
};

/// Where everything lies, what runs and where the barriers go, for the sizes of one call.
struct CommandList {
  std::vector<Range> buffers;
  std::vector<CommandStage> stages;
  /// The size of each allocation of the activations.
  std::vector<int64_t> activation_allocations;
  int64_t input_bytes = 0;
  int64_t result_bytes = 0;
  /// The most that is alive at once, which no arrangement can beat.
  int64_t live_bytes = 0;
};

}  // namespace pumice
