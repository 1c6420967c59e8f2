// Asks the driver what each device is and can do.
#include "backends/vulkan/adapter.h"

#include <algorithm>
#include <bit>
#include <optional>
#include <set>
#include <span>

#include "backends/vulkan/features.h"
#include "base/fail.h"
#include "device/identify.h"

namespace pumice::vulkan {
namespace {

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
  /// With no `creation`, the device is yet to be made, and may have all that the driver offers.
  Prober(std::shared_ptr<const Api> api, VkPhysicalDevice device, const Creation* creation)
      : api_(std::move(api)), device_(device), creation_(creation) {
    vk().GetPhysicalDeviceProperties(device, &basic_);
    if (creation) basic_.apiVersion = std::min(basic_.apiVersion, creation->api_version);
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
    auto best = std::ranges::max_element(families, {}, [](const VkQueueFamilyProperties& family) {
      return std::tuple((family.queueFlags & VK_QUEUE_COMPUTE_BIT) != 0,
                        family.timestampValidBits != 0,
                        (family.queueFlags & VK_QUEUE_GRAPHICS_BIT) == 0);
    });
    if (creation_)
      best = families.begin() + std::min<int64_t>(creation_->queue_family, std::ssize(families));
    if (!has_version(1) || best == families.end() || !(best->queueFlags & VK_QUEUE_COMPUTE_BIT))
      return std::nullopt;
    read_identity();
    read_limits();
    const DeviceFeatures features = creation_ ? enabled_features() : offered_features();
    read_tiers(features);
    read_memory_tiers();
    read_matrix_shapes(features);
    identify(report_, profile_);
    if (profile_.features.cooperative_matrix) {
      profile_.features.bfloat16_matrices =
          std::ranges::count(bfloat16_shapes_, profile_.matrix_shapes[0]) != 0;
      if (!profile_.features.bfloat16_matrices)
        profile_.notes.emplace_back(
            "bfloat16_matrices is off: it needs VK_KHR_shader_bfloat16, in the driver and in this "
            "build");
    }
    if (profile_.features.subgroups && takes_subgroup_size()) {
      const int64_t most =
          int64_t{vulkan13().maxComputeWorkgroupSubgroups} * profile_.subgroup_size;
      profile_.limits.workgroup_invocations =
          std::min(profile_.limits.workgroup_invocations, std::max<int64_t>(most, 128));
    }
    return Adapter{api_,
                   device_,
                   profile_,
                   static_cast<uint32_t>(best - families.begin()),
                   best->queueCount,
                   best->timestampValidBits,
                   basic_.limits.timestampPeriod,
                   extensions_.contains("VK_KHR_portability_subset"),
                   takes_subgroup_size(),
                   features.pipeline_statistics};
  }

 private:
  const Api& vk() const { return *api_; }

  template <typename Struct>
  Struct properties_of(bool available, VkStructureType type) const {
    Struct answer{type};
    VkPhysicalDeviceProperties2 query{PUMICE_TYPE(PROPERTIES_2), &answer};
    if (available) vk().GetPhysicalDeviceProperties2(device_, &query);
    return answer;
  }

  bool has_version(uint32_t minor) const {
    return basic_.apiVersion >= VK_MAKE_API_VERSION(0, 1, minor, 0);
  }

  // Of a device that is made already, whether it was enabled.
  bool has_extension(const std::string& name) const {
    if (!creation_) return extensions_.contains(name);
    const VkDeviceCreateInfo& info = creation_->info;
    return std::ranges::count(std::span(info.ppEnabledExtensionNames, info.enabledExtensionCount),
                              name) != 0;
  }

  void offer(bool Features::* feature, bool available, const char* otherwise) {
    profile_.features.*feature = available;
    if (!available) profile_.notes.emplace_back(otherwise);
  }

  VkPhysicalDeviceVulkan13Properties vulkan13() const {
    return properties_of<VkPhysicalDeviceVulkan13Properties>(has_version(3),
                                                             PUMICE_TYPE(VULKAN_1_3_PROPERTIES));
  }

  bool takes_subgroup_size() const {
    return (vulkan13().requiredSubgroupSizeStages & VK_SHADER_STAGE_COMPUTE_BIT) != 0;
  }

  void read_identity() {
    const auto driver = properties_of<VkPhysicalDeviceDriverProperties>(
        has_version(2) || extensions_.contains("VK_KHR_driver_properties"),
        PUMICE_TYPE(DRIVER_PROPERTIES));
    const auto ids = properties_of<VkPhysicalDeviceIDProperties>(true, PUMICE_TYPE(ID_PROPERTIES));
    const auto dot = properties_of<VkPhysicalDeviceShaderIntegerDotProductProperties>(
        has_version(3), PUMICE_TYPE(SHADER_INTEGER_DOT_PRODUCT_PROPERTIES));
    const auto nvidia = properties_of<VkPhysicalDeviceShaderSMBuiltinsPropertiesNV>(
        extensions_.contains("VK_NV_shader_sm_builtins"),
        PUMICE_TYPE(SHADER_SM_BUILTINS_PROPERTIES_NV));
    const auto amd = properties_of<VkPhysicalDeviceShaderCorePropertiesAMD>(
        extensions_.contains("VK_AMD_shader_core_properties"),
        PUMICE_TYPE(SHADER_CORE_PROPERTIES_AMD));
    const auto amd_active = properties_of<VkPhysicalDeviceShaderCoreProperties2AMD>(
        extensions_.contains("VK_AMD_shader_core_properties2"),
        PUMICE_TYPE(SHADER_CORE_PROPERTIES_2_AMD));
    const auto arm = properties_of<VkPhysicalDeviceShaderCoreBuiltinsPropertiesARM>(
        extensions_.contains("VK_ARM_shader_core_builtins"),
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
        .fast_mixed_int8_dot = dot.integerDotProduct4x8BitPackedMixedSignednessAccelerated != 0,
        .has_float8 = extensions_.contains("VK_EXT_shader_float8")};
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
        true, PUMICE_TYPE(MAINTENANCE_3_PROPERTIES));
    // An allocation is one buffer, which has a limit of its own from Vulkan 1.3.
    constexpr uint64_t kNoLimit = uint64_t{1} << 40;
    const uint64_t buffer_bytes = has_version(3) ? vulkan13().maxBufferSize : kNoLimit;
    profile_.limits = {
        .workgroup_invocations =
            std::min(limits.maxComputeWorkGroupInvocations, limits.maxComputeWorkGroupSize[0]),
        .workgroups_per_axis = limits.maxComputeWorkGroupCount[0],
        .shared_memory_bytes = limits.maxComputeSharedMemorySize,
        .storage_buffers = std::min(limits.maxPerStageDescriptorStorageBuffers,
                                    limits.maxDescriptorSetStorageBuffers),
        .binding_bytes = limits.maxStorageBufferRange,
        .allocation_bytes = static_cast<int64_t>(
            std::min<uint64_t>({maintenance.maxMemoryAllocationSize, buffer_bytes, kNoLimit})),
        .push_constant_bytes = limits.maxPushConstantsSize,
        .binding_alignment = static_cast<int64_t>(limits.minStorageBufferOffsetAlignment)};
  }

  void read_memory_tiers() {
    VkPhysicalDeviceMemoryProperties memory;
    vk().GetPhysicalDeviceMemoryProperties(device_, &memory);
    const auto largest_heap_with = [&](VkMemoryPropertyFlags flags) {
      VkDeviceSize most = 0;
      for (const VkMemoryType& type : std::span(memory.memoryTypes, memory.memoryTypeCount)) {
        if ((type.propertyFlags & flags) == flags)
          most = std::max(most, memory.memoryHeaps[type.heapIndex].size);
      }
      return static_cast<int64_t>(most);
    };
    profile_.memory_bytes = largest_heap_with(VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT);
    // A small window on a card's memory is shared with every other program.
    offer(&Features::mapped_memory,
          largest_heap_with(VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT |
                            VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT) == profile_.memory_bytes,
          "mapped_memory is off: it needs unified memory or a resizable BAR");
    offer(&Features::imported_memory, imports_host_memory(),
          "imported_memory is off: it needs VK_EXT_external_memory_host");
  }

  bool imports_host_memory() const {
    if (!has_extension(VK_EXT_EXTERNAL_MEMORY_HOST_EXTENSION_NAME)) return false;
    const VkPhysicalDeviceExternalBufferInfo use{
        .sType = PUMICE_TYPE(EXTERNAL_BUFFER_INFO),
        .usage = VK_BUFFER_USAGE_TRANSFER_DST_BIT,
        .handleType = VK_EXTERNAL_MEMORY_HANDLE_TYPE_HOST_ALLOCATION_BIT_EXT};
    VkExternalBufferProperties buffers{VK_STRUCTURE_TYPE_EXTERNAL_BUFFER_PROPERTIES};
    vk().GetPhysicalDeviceExternalBufferProperties(device_, &use, &buffers);
    const auto pointers = properties_of<VkPhysicalDeviceExternalMemoryHostPropertiesEXT>(
        true, PUMICE_TYPE(EXTERNAL_MEMORY_HOST_PROPERTIES_EXT));
    return (buffers.externalMemoryProperties.externalMemoryFeatures &
            VK_EXTERNAL_MEMORY_FEATURE_IMPORTABLE_BIT) != 0 &&
           pointers.minImportedHostPointerAlignment <= kImportAlignment;
  }

  DeviceFeatures offered_features() const {
    VkPhysicalDeviceFeatures2 all{PUMICE_TYPE(FEATURES_2)};
    VkPhysicalDeviceVulkan11Features v11{PUMICE_TYPE(VULKAN_1_1_FEATURES)};
    VkPhysicalDeviceVulkan12Features v12{PUMICE_TYPE(VULKAN_1_2_FEATURES)};
    VkPhysicalDeviceVulkan13Features v13{PUMICE_TYPE(VULKAN_1_3_FEATURES)};
    if (has_version(2)) chain(all, v11);
    if (has_version(2)) chain(all, v12);
    if (has_version(3)) chain(all, v13);
    VkPhysicalDevicePipelineExecutablePropertiesFeaturesKHR statistics{
        PUMICE_TYPE(PIPELINE_EXECUTABLE_PROPERTIES_FEATURES_KHR)};
    if (extensions_.contains(VK_KHR_PIPELINE_EXECUTABLE_PROPERTIES_EXTENSION_NAME))
      chain(all, statistics);
#if PUMICE_COOPERATIVE_MATRIX
    VkPhysicalDeviceCooperativeMatrixFeaturesKHR matrix{
        PUMICE_TYPE(COOPERATIVE_MATRIX_FEATURES_KHR)};
    if (extensions_.contains("VK_KHR_cooperative_matrix")) chain(all, matrix);
#endif
#if PUMICE_BFLOAT16_MATRICES
    VkPhysicalDeviceShaderBfloat16FeaturesKHR bfloat16{PUMICE_TYPE(SHADER_BFLOAT16_FEATURES_KHR)};
    if (extensions_.contains(VK_KHR_SHADER_BFLOAT16_EXTENSION_NAME)) chain(all, bfloat16);
#endif
    vk().GetPhysicalDeviceFeatures2(device_, &all);
    return features_in(all.pNext);
  }

  // The shaders of a tier need its version of Vulkan, whatever extensions an older one has.
  DeviceFeatures enabled_features() const {
    DeviceFeatures features = features_in(creation_->info.pNext);
    features.storage_8_bit &= has_version(2);
    features.full_subgroups_of_fixed_size &= has_version(3);
    features.integer_dot &= has_version(3);
    features.device_addresses &= has_version(2);
    features.cooperative_matrix &= has_version(3) && has_extension("VK_KHR_cooperative_matrix");
    features.bfloat16_matrices &= has_extension("VK_KHR_shader_bfloat16");
    features.pipeline_statistics &=
        has_extension(VK_KHR_PIPELINE_EXECUTABLE_PROPERTIES_EXTENSION_NAME);
    return features;
  }

  void read_tiers(const DeviceFeatures& features) {
    const auto subgroup =
        properties_of<VkPhysicalDeviceSubgroupProperties>(true, PUMICE_TYPE(SUBGROUP_PROPERTIES));
    const VkPhysicalDeviceVulkan13Properties sizes = vulkan13();
    const auto floats = properties_of<VkPhysicalDeviceVulkan12Properties>(
        has_version(2), PUMICE_TYPE(VULKAN_1_2_PROPERTIES));
    // Some drivers report a size of 0.
    const auto valid_size = [&](uint32_t size) {
      return static_cast<int>(
          std::bit_floor(std::max(size != 0 ? size : subgroup.subgroupSize, 1U)));
    };
    profile_.min_subgroup_size = valid_size(sizes.minSubgroupSize);
    profile_.max_subgroup_size =
        std::max(valid_size(sizes.maxSubgroupSize), profile_.min_subgroup_size);

    offer(&Features::subgroups,
          features.full_subgroups_of_fixed_size &&
              (takes_subgroup_size() || profile_.min_subgroup_size == profile_.max_subgroup_size) &&
              (subgroup.supportedOperations & VK_SUBGROUP_FEATURE_SHUFFLE_BIT),
          "subgroups is off: it needs Vulkan 1.3, shuffles and a subgroup size that can be fixed");
    offer(&Features::narrow_storage, features.storage_16_bit && features.storage_8_bit,
          "narrow_storage is off: it needs Vulkan 1.2 with 8- and 16-bit storage buffers");
    offer(&Features::float_controls, floats.shaderSignedZeroInfNanPreserveFloat32,
          "float_controls is off: it needs Vulkan 1.2 with infinities and NaN preserved");
    offer(&Features::device_addresses, features.device_addresses,
          "device_addresses is off: it needs Vulkan 1.2 with buffer device addresses");
    offer(&Features::integer_dot, features.integer_dot,
          "integer_dot is off: it needs Vulkan 1.3 with integer dot products");
    // Vulkan promises it of every device, but only the memory model's conformance tests try it.
    offer(&Features::workgroup_handoff,
          features.memory_model && !extensions_.contains("VK_KHR_portability_subset"),
          "workgroup_handoff is off: it needs a native driver with Vulkan's memory model");
  }

  void read_matrix_shapes([[maybe_unused]] const DeviceFeatures& features) {
#if PUMICE_COOPERATIVE_MATRIX
    const auto list_shapes =
        reinterpret_cast<PFN_vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR>(
            vk().GetInstanceProcAddr(vk().instance,
                                     "vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR"));
    if (features.cooperative_matrix && features.float16 && features.memory_model &&
        features.maintenance4 && list_shapes) {
      for (const auto& shape : list_of<VkCooperativeMatrixPropertiesKHR>(
               [&](auto... out) { list_shapes(device_, out...); },
               {VK_STRUCTURE_TYPE_COOPERATIVE_MATRIX_PROPERTIES_KHR})) {
        const auto is_usable = [](uint32_t size) { return size == 8 || size == 16 || size == 32; };
        if (shape.AType != shape.BType || shape.CType != VK_COMPONENT_TYPE_FLOAT32_KHR ||
            shape.ResultType != VK_COMPONENT_TYPE_FLOAT32_KHR ||
            shape.scope != VK_SCOPE_SUBGROUP_KHR || !is_usable(shape.MSize) ||
            !is_usable(shape.NSize) || !is_usable(shape.KSize))
          continue;
        const MatrixShape sizes{int(shape.MSize), int(shape.NSize), int(shape.KSize)};
        if (shape.AType == VK_COMPONENT_TYPE_FLOAT16_KHR) profile_.matrix_shapes.push_back(sizes);
#if PUMICE_BFLOAT16_MATRICES
        if (shape.AType == VK_COMPONENT_TYPE_BFLOAT16_KHR && features.bfloat16_matrices)
          bfloat16_shapes_.push_back(sizes);
#endif
      }
    }
    profile_.features.cooperative_matrix = !profile_.matrix_shapes.empty();
    if (profile_.features.cooperative_matrix) return;
    profile_.notes.push_back(
        fmt::format("cooperative_matrix is off: the {} has none with half operands and float sums",
                    creation_ ? "device, as it was made," : "driver"));
#else
    profile_.notes.emplace_back(
        "cooperative_matrix is off: this build's glslang or Vulkan headers predate it");
#endif
  }

  std::shared_ptr<const Api> api_;
  VkPhysicalDevice device_;
  const Creation* creation_;
  VkPhysicalDeviceProperties basic_{};
  std::set<std::string> extensions_;
  std::vector<MatrixShape> bfloat16_shapes_;
  DriverReport report_;
  DeviceProfile profile_;
};

}  // namespace

const std::vector<Adapter>& adapters() {
  static const std::vector<Adapter> all = [] {
    const std::shared_ptr<const Api> own(std::shared_ptr<void>(), &vk());
    std::vector<Adapter> found;
    for (VkPhysicalDevice device : list_of<VkPhysicalDevice>(
             [](auto... out) { vk().EnumeratePhysicalDevices(vk().instance, out...); })) {
      if (auto adapter = Prober(own, device, nullptr).adapter())
        found.push_back(std::move(*adapter));
    }
    return found;
  }();
  return all;
}

Adapter adapter_within(const Api& api, VkPhysicalDevice handle, const Creation& creation) {
  std::optional<Adapter> adapter = Prober(std::make_shared<Api>(api), handle, &creation).adapter();
  if (!adapter) fail<DeviceError>("the device must have Vulkan 1.1, and its queue must compute");
  return std::move(*adapter);
}

}  // namespace pumice::vulkan
