#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include "device/costs.h"

namespace pumice {

/// The most that a thread loads or stores at once.
constexpr int kVectorBytes = 16;
constexpr int kVectorHalves = kVectorBytes / 2;

/// The defaults are what every Vulkan 1.1 device guarantees.
struct Limits {
  int64_t workgroup_invocations = 128;
  int64_t workgroups_per_axis = 65535;
  int64_t shared_memory_bytes = 16384;
  int64_t storage_buffers = 4;
  int64_t binding_bytes = int64_t{1} << 27;
  int64_t allocation_bytes = int64_t{1} << 30;
  int64_t push_constant_bytes = 128;
  int64_t binding_alignment = 256;

  /// Whether tensors seldom have to share one.
  bool has_many_bindings() const { return storage_buffers >= 24; }
};

/// The optional tiers. A kernel uses one only if it is set here.
struct Features {
  /// Shuffles within subgroups whose size can be fixed.
  bool subgroups = false;
  /// 8- and 16-bit stores. Without them, such elements are written with atomics.
  bool narrow_storage = false;
  /// VK_KHR_cooperative_matrix, with half operands and float sums.
  bool cooperative_matrix = false;
  /// The driver can be told to keep infinities and NaN.
  bool float_controls = false;
  /// It is known which thread holds which element of a 16x8x16 cooperative matrix, so that operands
  /// need not pass through shared memory.
  bool matrix_registers = false;
  /// packHalf2x16 rounds to the nearest half, and gives infinity beyond their range.
  bool half_rounding = false;
  /// Shaders can reach memory by its address, and so a tensor that no binding can hold.
  bool device_addresses = false;
  /// The matrix units take bfloat16 operands too, in the first of their shapes.
  bool bfloat16_matrices = false;
  /// The last workgroup of a dispatch to finish can read what the others wrote.
  bool workgroup_handoff = false;
  /// An instruction sums the products of four pairs of bytes.
  bool integer_dot = false;
  /// The host can write to all of the device's memory.
  bool mapped_memory = false;
  /// The device can be given the host's ordinary memory, and so copy a result to where it stays.
  bool imported_memory = false;
};

constexpr std::array<std::pair<const char*, bool Features::*>, 12> kFeatureNames{
    {{"subgroups", &Features::subgroups},
     {"narrow_storage", &Features::narrow_storage},
     {"cooperative_matrix", &Features::cooperative_matrix},
     {"float_controls", &Features::float_controls},
     {"matrix_registers", &Features::matrix_registers},
     {"half_rounding", &Features::half_rounding},
     {"device_addresses", &Features::device_addresses},
     {"bfloat16_matrices", &Features::bfloat16_matrices},
     {"workgroup_handoff", &Features::workgroup_handoff},
     {"integer_dot", &Features::integer_dot},
     {"mapped_memory", &Features::mapped_memory},
     {"imported_memory", &Features::imported_memory}}};

struct MatrixShape {
  int m = 0;
  int n = 0;
  int k = 0;
  bool operator==(const MatrixShape&) const = default;
};

/// What the threads on one core share. A register is 32 bits of one thread.
struct Core {
  int registers = 32768;
  /// With more than this, a thread's values spill to memory, or the core holds too few threads.
  int thread_registers = 128;
  int threads = 1024;
  int shared_memory_bytes = 32768;
};

/// What kernels are fitted to, beyond hard limits.
struct Tuning {
  /// False where shared memory is ordinary memory, so that staging tiles in it only costs time.
  bool fast_shared_memory = true;
  /// True where compiling a kernel takes far longer than running it, so that short code wins.
  bool slow_compiler = false;
  /// True where a kernel starts sooner with addresses among its push constants than with bindings.
  bool prefers_addresses = false;
  /// The arithmetic that one submission may hold, to stay well inside the driver's watchdog.
  double flops_per_submission = 2e10;
  /// For tests: a target with this runs the matrix_registers kernels, slowly, on any device that
  /// has cooperative matrices.
  bool emulate_matrix_registers = false;
};

/// All that Pumice knows of a GPU. Everything up to GLSL works from this alone.
struct DeviceProfile {
  std::string name = "unknown";
  std::string vendor = "unknown";
  std::string architecture = "unknown";
  std::string type = "other";  // discrete, integrated, virtual, software or other
  std::string driver;
  std::string driver_version;
  std::string vulkan_version = "1.1";
  std::string uuid;
  int64_t memory_bytes = 0;
  int cores = 8;
  /// The size that kernels ask for, within [min_subgroup_size, max_subgroup_size].
  int subgroup_size = 1;
  int min_subgroup_size = 1;
  int max_subgroup_size = 1;
  std::vector<MatrixShape> matrix_shapes;  // best first
  Core core;
  Limits limits;
  Features features;
  Tuning tuning;
  Costs costs = default_costs();
  /// Why a tier is off, and which quirks apply.
  std::vector<std::string> notes;
};

/// `device`, kept within `target`: features intersect and limits take the stricter value.
/// So do a thread's registers. A target that is a profile of the same device also gives its costs.
DeviceProfile restrict_to(DeviceProfile device, const DeviceProfile& target);

/// The first profile in the text of a JSON file. Throws if it is not one.
DeviceProfile parse_profile(const std::string& json);
/// A built-in profile by name, or the profile in a JSON file.
DeviceProfile load_target(const std::string& name_or_path);
std::vector<std::string> built_in_target_names();

/// The document that `pumice devices --json` prints.
std::string devices_json(const std::vector<DeviceProfile>& devices);

}  // namespace pumice
