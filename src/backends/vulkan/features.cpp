#include "backends/vulkan/features.h"

namespace pumice::vulkan {
namespace {

// A version's struct and an extension's give a feature the same name.
template <typename Struct>
void read_features(const VkBaseInStructure* link, VkStructureType type, DeviceFeatures& features) {
  if (link->sType != type) return;
  const Struct& given = *reinterpret_cast<const Struct*>(link);
  if constexpr (requires { given.storageBuffer16BitAccess; })
    features.storage_16_bit = given.storageBuffer16BitAccess;
  if constexpr (requires { given.storageBuffer8BitAccess; })
    features.storage_8_bit = given.storageBuffer8BitAccess;
  if constexpr (requires { given.shaderFloat16; }) features.float16 = given.shaderFloat16;
  if constexpr (requires { given.vulkanMemoryModel; })
    features.memory_model = given.vulkanMemoryModel && given.vulkanMemoryModelDeviceScope;
  if constexpr (requires { given.subgroupSizeControl; })
    features.full_subgroups_of_fixed_size = given.subgroupSizeControl && given.computeFullSubgroups;
  if constexpr (requires { given.bufferDeviceAddress; })
    features.device_addresses = given.bufferDeviceAddress;
  if constexpr (requires { given.pipelineExecutableInfo; })
    features.pipeline_statistics = given.pipelineExecutableInfo;
  if constexpr (requires { given.maintenance4; }) features.maintenance4 = given.maintenance4;
  if constexpr (requires { given.shaderIntegerDotProduct; })
    features.integer_dot = given.shaderIntegerDotProduct;
  if constexpr (requires { given.cooperativeMatrix; })
    features.cooperative_matrix = given.cooperativeMatrix;
  if constexpr (requires { given.shaderBFloat16Type; })
    features.bfloat16_matrices = given.shaderBFloat16Type && given.shaderBFloat16CooperativeMatrix;
}

}  // namespace

DeviceFeatures features_in(const void* chain) {
  DeviceFeatures features;
  for (const auto* link = static_cast<const VkBaseInStructure*>(chain); link; link = link->pNext) {
#define PUMICE_READ(name, type) \
  read_features<VkPhysicalDevice##name>(link, VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_##type, features)
    PUMICE_READ(Vulkan11Features, VULKAN_1_1_FEATURES);
    PUMICE_READ(Vulkan12Features, VULKAN_1_2_FEATURES);
    PUMICE_READ(Vulkan13Features, VULKAN_1_3_FEATURES);
    PUMICE_READ(16BitStorageFeatures, 16BIT_STORAGE_FEATURES);
    PUMICE_READ(8BitStorageFeatures, 8BIT_STORAGE_FEATURES);
    PUMICE_READ(ShaderFloat16Int8Features, SHADER_FLOAT16_INT8_FEATURES);
    PUMICE_READ(VulkanMemoryModelFeatures, VULKAN_MEMORY_MODEL_FEATURES);
    PUMICE_READ(SubgroupSizeControlFeatures, SUBGROUP_SIZE_CONTROL_FEATURES);
    PUMICE_READ(Maintenance4Features, MAINTENANCE_4_FEATURES);
    PUMICE_READ(ShaderIntegerDotProductFeatures, SHADER_INTEGER_DOT_PRODUCT_FEATURES);
    PUMICE_READ(BufferDeviceAddressFeatures, BUFFER_DEVICE_ADDRESS_FEATURES);
    PUMICE_READ(PipelineExecutablePropertiesFeaturesKHR,
                PIPELINE_EXECUTABLE_PROPERTIES_FEATURES_KHR);
#if PUMICE_COOPERATIVE_MATRIX
    PUMICE_READ(CooperativeMatrixFeaturesKHR, COOPERATIVE_MATRIX_FEATURES_KHR);
#endif
#if PUMICE_BFLOAT16_MATRICES
    PUMICE_READ(ShaderBfloat16FeaturesKHR, SHADER_BFLOAT16_FEATURES_KHR);
#endif
#undef PUMICE_READ
  }
  return features;
}

}  // namespace pumice::vulkan
