// Asks the driver what each device is and can do.
#include "backends/vulkan/adapter.h"

#include <algorithm>
#include <bit>
#include <optional>
#include <set>
#include <span>

#include "base/fail.h"
#include "device/identify.h"

namespace pumice::vulkan {
namespace {

template <typename Struct>
Struct properties_of(VkPhysicalDevice device, bool available, VkStructureType type) {
  Struct answer{type};
  VkPhysicalDeviceProperties2 query{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PROPERTIES_2, &answer};
  if (available) vk().GetPhysicalDeviceProperties2(device, &query);
  return answer;
}

template <typename Struct>
Struct features_of(VkPhysicalDevice device, bool available, VkStructureType type) {
  Struct answer{type};
  VkPhysicalDeviceFeatures2 query{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_FEATURES_2, &answer};
  if (available) vk().GetPhysicalDeviceFeatures2(device, &query);
  return answer;
}

#define PUMICE_TYPE(name) VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_##name

const char* type_name(VkPhysicalDeviceType type) {
  switch (type) {
    case VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU: return "discrete";
    case VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU: return "integrated";
    case VK_PHYSICAL_DEVICE_TYPE_VIRTUAL_GPU: return "virtual";
    case VK_PHYSICAL_DEVICE_TYPE_CPU: return "software";
    default: return "other";
  }
}

class Prober {
 public:
  explicit Prober(VkPhysicalDevice device) : device_(device) {
    vk().GetPhysicalDeviceProperties(device, &basic_);
    for (const auto& extension : list_of<VkExtensionProperties>([&](auto... out) {
           vk().EnumerateDeviceExtensionProperties(device, nullptr, out...);
         })) {
      extensions_.emplace(extension.extensionName);
    }
  }

  std::optional<Adapter> adapter() {
    const auto families = list_of<VkQueueFamilyProperties>(
        [&](auto... out) { vk().GetPhysicalDeviceQueueFamilyProperties(device_, out...); });
    // A queue with no graphics leaves the display free, and has the cheaper barriers.
    const auto best =
        std::ranges::max_element(families, {}, [](const VkQueueFamilyProperties& family) {
          return std::tuple((family.queueFlags & VK_QUEUE_COMPUTE_BIT) != 0,
                            family.timestampValidBits != 0,
                            (family.queueFlags & VK_QUEUE_GRAPHICS_BIT) == 0);
        });
    if (!has_version(1) || best == families.end() || !(best->queueFlags & VK_QUEUE_COMPUTE_BIT))
      return std::nullopt;
    read_identity();
    read_limits();
    read_features();
    read_matrix_shapes();
    identify(report_, profile_);
    return Adapter{device_,
                   profile_,
                   static_cast<uint32_t>(best - families.begin()),
                   best->timestampValidBits,
                   basic_.limits.timestampPeriod,
                   extensions_.contains("VK_KHR_portability_subset")};
  }

 private:
  bool has_version(uint32_t minor) const {
    return basic_.apiVersion >= VK_MAKE_API_VERSION(0, 1, minor, 0);
  }

  void read_identity() {
    const auto driver = properties_of<VkPhysicalDeviceDriverProperties>(
        device_, has_version(2) || extensions_.contains("VK_KHR_driver_properties"),
        PUMICE_TYPE(DRIVER_PROPERTIES));
    const auto ids =
        properties_of<VkPhysicalDeviceIDProperties>(device_, true, PUMICE_TYPE(ID_PROPERTIES));
    const auto dot = properties_of<VkPhysicalDeviceShaderIntegerDotProductProperties>(
        device_, has_version(3), PUMICE_TYPE(SHADER_INTEGER_DOT_PRODUCT_PROPERTIES));
    const auto nvidia = properties_of<VkPhysicalDeviceShaderSMBuiltinsPropertiesNV>(
        device_, extensions_.contains("VK_NV_shader_sm_builtins"),
        PUMICE_TYPE(SHADER_SM_BUILTINS_PROPERTIES_NV));
    const auto amd = properties_of<VkPhysicalDeviceShaderCorePropertiesAMD>(
        device_, extensions_.contains("VK_AMD_shader_core_properties"),
        PUMICE_TYPE(SHADER_CORE_PROPERTIES_AMD));
    const auto amd_active = properties_of<VkPhysicalDeviceShaderCoreProperties2AMD>(
        device_, extensions_.contains("VK_AMD_shader_core_properties2"),
        PUMICE_TYPE(SHADER_CORE_PROPERTIES_2_AMD));
    const auto arm = properties_of<VkPhysicalDeviceShaderCoreBuiltinsPropertiesARM>(
        device_, extensions_.contains("VK_ARM_shader_core_builtins"),
        PUMICE_TYPE(SHADER_CORE_BUILTINS_PROPERTIES_ARM));
    report_ = {
        .vendor_id = basic_.vendorID,
        .device_id = basic_.deviceID,
        .driver_id = static_cast<uint32_t>(driver.driverID),
        .driver_version = basic_.driverVersion,
        .cores = static_cast<int>(std::max(
            {nvidia.shaderSMCount, amd_active.activeComputeUnitCount, arm.shaderCoreCount})),
        .waves_per_core =
            static_cast<int>(std::max(nvidia.shaderWarpsPerSM, amd.wavefrontsPerSimd)),
        .fast_int8_dot = dot.integerDotProduct4x8BitPackedSignedAccelerated != 0,
        .fast_mixed_int8_dot = dot.integerDotProduct4x8BitPackedMixedSignednessAccelerated != 0};
    profile_.name = basic_.deviceName;
    profile_.type = type_name(basic_.deviceType);
    profile_.driver = driver.driverName;
    profile_.uuid = fmt::format("{:02x}", fmt::join(ids.deviceUUID, ""));
    profile_.vulkan_version = fmt::format("{}.{}", VK_API_VERSION_MAJOR(basic_.apiVersion),
                                          VK_API_VERSION_MINOR(basic_.apiVersion));
  }

  void read_limits() {
    const VkPhysicalDeviceLimits& limits = basic_.limits;
    const auto maintenance = properties_of<VkPhysicalDeviceMaintenance3Properties>(
        device_, true, PUMICE_TYPE(MAINTENANCE_3_PROPERTIES));
    profile_.limits = {
        .workgroup_invocations =
            std::min(limits.maxComputeWorkGroupInvocations, limits.maxComputeWorkGroupSize[0]),
        .workgroups_per_axis = limits.maxComputeWorkGroupCount[0],
        .shared_memory_bytes = limits.maxComputeSharedMemorySize,
        .storage_buffers = std::min(limits.maxPerStageDescriptorStorageBuffers,
                                    limits.maxDescriptorSetStorageBuffers),
        .binding_bytes = limits.maxStorageBufferRange,
        .allocation_bytes = static_cast<int64_t>(
            std::min<uint64_t>(maintenance.maxMemoryAllocationSize, uint64_t{1} << 40)),
        .push_constant_bytes = limits.maxPushConstantsSize,
        .binding_alignment = static_cast<int64_t>(limits.minStorageBufferOffsetAlignment)};
    VkPhysicalDeviceMemoryProperties memory;
    vk().GetPhysicalDeviceMemoryProperties(device_, &memory);
    for (const VkMemoryHeap& heap : std::span(memory.memoryHeaps, memory.memoryHeapCount)) {
      if (!(heap.flags & VK_MEMORY_HEAP_DEVICE_LOCAL_BIT)) continue;
      profile_.memory_bytes = std::max(profile_.memory_bytes, static_cast<int64_t>(heap.size));
    }
  }

  void read_features() {
    const auto subgroup = properties_of<VkPhysicalDeviceSubgroupProperties>(
        device_, true, PUMICE_TYPE(SUBGROUP_PROPERTIES));
    const auto sizes = properties_of<VkPhysicalDeviceVulkan13Properties>(
        device_, has_version(3), PUMICE_TYPE(VULKAN_1_3_PROPERTIES));
    const auto floats = properties_of<VkPhysicalDeviceVulkan12Properties>(
        device_, has_version(2), PUMICE_TYPE(VULKAN_1_2_PROPERTIES));
    const auto v11 = features_of<VkPhysicalDeviceVulkan11Features>(
        device_, has_version(2), PUMICE_TYPE(VULKAN_1_1_FEATURES));
    const auto v12 = features_of<VkPhysicalDeviceVulkan12Features>(
        device_, has_version(2), PUMICE_TYPE(VULKAN_1_2_FEATURES));
    const auto v13 = features_of<VkPhysicalDeviceVulkan13Features>(
        device_, has_version(3), PUMICE_TYPE(VULKAN_1_3_FEATURES));
    // Some drivers report a size of 0.
    const auto valid_size = [&](uint32_t size) {
      return static_cast<int>(
          std::bit_floor(std::max(size != 0 ? size : subgroup.subgroupSize, 1U)));
    };
    profile_.min_subgroup_size = valid_size(sizes.minSubgroupSize);
    profile_.max_subgroup_size =
        std::max(valid_size(sizes.maxSubgroupSize), profile_.min_subgroup_size);

    const auto offer = [&](bool Features::* feature, bool available, const char* otherwise) {
      profile_.features.*feature = available;
      if (!available) profile_.notes.emplace_back(otherwise);
    };
    offer(&Features::subgroups,
          v13.subgroupSizeControl && v13.computeFullSubgroups &&
              (sizes.requiredSubgroupSizeStages & VK_SHADER_STAGE_COMPUTE_BIT) &&
              (subgroup.supportedOperations & VK_SUBGROUP_FEATURE_SHUFFLE_BIT),
          "subgroups is off: it needs Vulkan 1.3, shuffles and a subgroup size that can be fixed");
    offer(&Features::narrow_storage, v11.storageBuffer16BitAccess && v12.storageBuffer8BitAccess,
          "narrow_storage is off: it needs Vulkan 1.2 with 8- and 16-bit storage buffers");
    offer(&Features::float_controls, floats.shaderSignedZeroInfNanPreserveFloat32,
          "float_controls is off: it needs Vulkan 1.2 with infinities and NaN preserved");
    if (profile_.features.subgroups) {
      const int64_t most =
          int64_t{sizes.maxComputeWorkgroupSubgroups} * preferred_subgroup_size(profile_);
      profile_.limits.workgroup_invocations =
          std::min(profile_.limits.workgroup_invocations, std::max<int64_t>(most, 128));
    }
    can_use_half_matrices_ = v12.shaderFloat16 && v12.vulkanMemoryModel &&
                             v12.vulkanMemoryModelDeviceScope && v13.maintenance4;
  }

  void read_matrix_shapes() {
#if PUMICE_COOPERATIVE_MATRIX
    const auto matrix = features_of<VkPhysicalDeviceCooperativeMatrixFeaturesKHR>(
        device_, extensions_.contains("VK_KHR_cooperative_matrix"),
        PUMICE_TYPE(COOPERATIVE_MATRIX_FEATURES_KHR));
    const auto list_shapes =
        reinterpret_cast<PFN_vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR>(
            vk().GetInstanceProcAddr(vk().instance,
                                     "vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR"));
    if (matrix.cooperativeMatrix && can_use_half_matrices_ && list_shapes) {
      for (const auto& shape : list_of<VkCooperativeMatrixPropertiesKHR>(
               [&](auto... out) { list_shapes(device_, out...); },
               {VK_STRUCTURE_TYPE_COOPERATIVE_MATRIX_PROPERTIES_KHR})) {
        const auto is_usable = [](uint32_t size) { return size == 8 || size == 16 || size == 32; };
        if (shape.AType == VK_COMPONENT_TYPE_FLOAT16_KHR &&
            shape.BType == VK_COMPONENT_TYPE_FLOAT16_KHR &&
            shape.CType == VK_COMPONENT_TYPE_FLOAT32_KHR &&
            shape.ResultType == VK_COMPONENT_TYPE_FLOAT32_KHR &&
            shape.scope == VK_SCOPE_SUBGROUP_KHR && is_usable(shape.MSize) &&
            is_usable(shape.NSize) && is_usable(shape.KSize)) {
          profile_.matrix_shapes.push_back({int(shape.MSize), int(shape.NSize), int(shape.KSize)});
        }
      }
    }
    profile_.features.cooperative_matrix = !profile_.matrix_shapes.empty();
    if (profile_.features.cooperative_matrix) return;
    profile_.notes.emplace_back(
        "cooperative_matrix is off: the driver has none with half operands and float sums");
#else
    profile_.notes.emplace_back(
        "cooperative_matrix is off: this build's glslang or Vulkan headers predate it");
#endif
  }

  VkPhysicalDevice device_;
  VkPhysicalDeviceProperties basic_{};
  std::set<std::string> extensions_;
  DriverReport report_;
  DeviceProfile profile_;
  bool can_use_half_matrices_ = false;
};

}  // namespace

const std::vector<Adapter>& adapters() {
  static const std::vector<Adapter> all = [] {
    std::vector<Adapter> found;
    for (VkPhysicalDevice device : list_of<VkPhysicalDevice>(
             [](auto... out) { vk().EnumeratePhysicalDevices(vk().instance, out...); })) {
      if (auto adapter = Prober(device).adapter()) found.push_back(std::move(*adapter));
    }
    return found;
  }();
  return all;
}

}  // namespace pumice::vulkan
