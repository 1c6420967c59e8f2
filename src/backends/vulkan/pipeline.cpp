#include "backends/vulkan/pipeline.h"

#include "backends/vulkan/disk_cache.h"
#include "backends/vulkan/spirv.h"

namespace pumice::vulkan {
namespace {

double number_in(const VkPipelineExecutableStatisticKHR& statistic) {
  switch (statistic.format) {
    case VK_PIPELINE_EXECUTABLE_STATISTIC_FORMAT_BOOL32_KHR: return statistic.value.b32;
    case VK_PIPELINE_EXECUTABLE_STATISTIC_FORMAT_INT64_KHR:
      return static_cast<double>(statistic.value.i64);
    case VK_PIPELINE_EXECUTABLE_STATISTIC_FORMAT_UINT64_KHR:
      return static_cast<double>(statistic.value.u64);
    default: return statistic.value.f64;
  }
}

// They are only advice, so a driver that fails to give them has given none.
PipelineStatistics statistics_of(const Device& device, VkPipeline pipeline) {
  const auto count_parts = device.optional_function<PFN_vkGetPipelineExecutablePropertiesKHR>(
      "vkGetPipelineExecutablePropertiesKHR");
  const auto list = device.optional_function<PFN_vkGetPipelineExecutableStatisticsKHR>(
      "vkGetPipelineExecutableStatisticsKHR");
  const VkPipelineInfoKHR whole{VK_STRUCTURE_TYPE_PIPELINE_INFO_KHR, nullptr, pipeline};
  uint32_t parts = 0;
  if (count_parts(*device, &whole, &parts, nullptr) != VK_SUCCESS || parts == 0) return {};
  const VkPipelineExecutableInfoKHR first{VK_STRUCTURE_TYPE_PIPELINE_EXECUTABLE_INFO_KHR, nullptr,
                                          pipeline, 0};
  PipelineStatistics statistics;
  for (const auto& statistic : list_of<VkPipelineExecutableStatisticKHR>(
           [&](auto... out) { list(*device, &first, out...); },
           {VK_STRUCTURE_TYPE_PIPELINE_EXECUTABLE_STATISTIC_KHR}))
    statistics[statistic.name] = number_in(statistic);
  return statistics;
}

}  // namespace

Pipeline::Pipeline(const Device& device, const Shader& shader) {
  const Api& vk = device.vk();
  std::vector<VkDescriptorSetLayoutBinding> bindings;
  bindings.reserve(shader.bindings);
  for (int i = 0; i < shader.bindings; ++i) {
    bindings.push_back(
        {uint32_t(i), VK_DESCRIPTOR_TYPE_STORAGE_BUFFER, 1, VK_SHADER_STAGE_COMPUTE_BIT});
  }
  set_layout = {
      *device, vk.CreateDescriptorSetLayout, vk.DestroyDescriptorSetLayout,
      VkDescriptorSetLayoutCreateInfo{.sType = VK_STRUCTURE_TYPE_DESCRIPTOR_SET_LAYOUT_CREATE_INFO,
                                      .bindingCount = uint32_t(bindings.size()),
                                      .pBindings = bindings.data()},
      "create a descriptor layout"};
  const VkPushConstantRange push{VK_SHADER_STAGE_COMPUTE_BIT, 0,
                                 uint32_t(shader.push_constant_bytes)};
  layout = {*device, vk.CreatePipelineLayout, vk.DestroyPipelineLayout,
            VkPipelineLayoutCreateInfo{VK_STRUCTURE_TYPE_PIPELINE_LAYOUT_CREATE_INFO, nullptr, 0, 1,
                                       &*set_layout, 1, &push},
            "create a pipeline layout"};

  const DeviceProfile& profile = device.adapter().profile;
  const std::string key = fmt::format("{} {} {} {}\n{}", PUMICE_VERSION, profile.uuid,
                                      profile.driver, profile.driver_version, shader.source);
  const std::optional<CachedShader> cached = read_cached_shader(key);
  was_cached = cached.has_value();
  CachedShader compiled = cached ? *cached : CachedShader{compile_to_spirv(shader)};
  const Owned<VkShaderModule> module(
      *device, vk.CreateShaderModule, vk.DestroyShaderModule,
      VkShaderModuleCreateInfo{.sType = VK_STRUCTURE_TYPE_SHADER_MODULE_CREATE_INFO,
                               .codeSize = compiled.spirv.size() * sizeof(uint32_t),
                               .pCode = compiled.spirv.data()},
      "create a shader module");
  const Owned<VkPipelineCache> cache(
      *device, vk.CreatePipelineCache, vk.DestroyPipelineCache,
      VkPipelineCacheCreateInfo{.sType = VK_STRUCTURE_TYPE_PIPELINE_CACHE_CREATE_INFO,
                                .initialDataSize = compiled.pipeline.size(),
                                .pInitialData = compiled.pipeline.data()},
      "create a pipeline cache");

  VkComputePipelineCreateInfo info{
      .sType = VK_STRUCTURE_TYPE_COMPUTE_PIPELINE_CREATE_INFO,
      .stage = {.sType = VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_CREATE_INFO,
                .stage = VK_SHADER_STAGE_COMPUTE_BIT,
                .module = *module,
                .pName = "main"},
      .layout = *layout};
  VkPipelineShaderStageRequiredSubgroupSizeCreateInfo size{
      VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_REQUIRED_SUBGROUP_SIZE_CREATE_INFO, nullptr,
      uint32_t(shader.subgroup_size)};
  if (shader.subgroup_size != 0) {
    info.stage.flags = VK_PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT;
    if (device.adapter().takes_subgroup_size) chain(info.stage, size);
  }
  const bool has_statistics = device.adapter().has_pipeline_statistics;
  if (has_statistics) info.flags = VK_PIPELINE_CREATE_CAPTURE_STATISTICS_BIT_KHR;
  const auto create = [&](VkDevice owner, const auto* settings, auto allocator, VkPipeline* out) {
    return vk.CreateComputePipelines(owner, *cache, 1, settings, allocator, out);
  };
  handle = {*device, create, vk.DestroyPipeline, info, "create its pipeline"};
  if (has_statistics) statistics = statistics_of(device, *handle);

  if (was_cached) return;
  size_t bytes = 0;
  vk.GetPipelineCacheData(*device, *cache, &bytes, nullptr);
  compiled.pipeline.resize(bytes);
  if (vk.GetPipelineCacheData(*device, *cache, &bytes, compiled.pipeline.data()) == VK_SUCCESS) {
    compiled.pipeline.resize(bytes);
    write_cached_shader(key, compiled);
  }
}

}  // namespace pumice::vulkan
