#include "backends/vulkan/device.h"

#include <algorithm>
#include <map>

#include "backends/vulkan/stream.h"
#include "base/fail.h"

namespace pumice::vulkan {
namespace {

VkAccessFlags access_of(VkPipelineStageFlags stages, bool with_reads) {
  VkAccessFlags access = 0;
  if (stages & kCompute)
    access |= VK_ACCESS_SHADER_WRITE_BIT | (with_reads ? VK_ACCESS_SHADER_READ_BIT : 0);
  if (stages & kTransfer)
    access |= VK_ACCESS_TRANSFER_WRITE_BIT | (with_reads ? VK_ACCESS_TRANSFER_READ_BIT : 0);
  if (stages & kAnyWork)
    access |= VK_ACCESS_MEMORY_WRITE_BIT | (with_reads ? VK_ACCESS_MEMORY_READ_BIT : 0);
  if (stages & kHost) access |= VK_ACCESS_HOST_READ_BIT;
  return access;
}

}  // namespace

std::shared_ptr<Device> Device::open(const Adapter& adapter) {
  if (adapter.borrowed) {
    if (adapter.borrowed->lost_)
      fail<DeviceError>("the device was lost. Make another, and load the model on that");
    return adapter.borrowed->shared_from_this();
  }
  // Never destroyed: by the time static destructors run, the driver may be gone.
  static auto& devices = *new std::map<VkPhysicalDevice, std::shared_ptr<Device>>;
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  std::shared_ptr<Device>& device = devices[adapter.handle];
  if (!device || device->lost_) device = std::make_shared<Device>(adapter);
  return device;
}

Device::Device(const Adapter& adapter) : adapter_(adapter) {
  const Features& features = adapter.profile.features;
  constexpr uint32_t kMostQueues = 8;
  const std::vector<float> priorities(std::min(adapter.queue_count, kMostQueues), 1);
  const VkDeviceQueueCreateInfo queue{.sType = VK_STRUCTURE_TYPE_DEVICE_QUEUE_CREATE_INFO,
                                      .queueFamilyIndex = adapter.queue_family,
                                      .queueCount = static_cast<uint32_t>(priorities.size()),
                                      .pQueuePriorities = priorities.data()};
  VkDeviceCreateInfo info{.sType = VK_STRUCTURE_TYPE_DEVICE_CREATE_INFO,
                          .queueCreateInfoCount = 1,
                          .pQueueCreateInfos = &queue};
  VkPhysicalDeviceVulkan11Features v11{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_1_FEATURES};
  VkPhysicalDeviceVulkan12Features v12{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_FEATURES};
  VkPhysicalDeviceVulkan13Features v13{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_3_FEATURES};
  v11.storageBuffer16BitAccess = v12.storageBuffer8BitAccess = features.narrow_storage;
  v12.shaderFloat16 = v12.vulkanMemoryModel = v12.vulkanMemoryModelDeviceScope = v13.maintenance4 =
      features.cooperative_matrix;
  v13.subgroupSizeControl = v13.computeFullSubgroups = features.subgroups;
  v13.shaderIntegerDotProduct = features.integer_dot;
  v12.bufferDeviceAddress = features.device_addresses;
  if (features.narrow_storage) chain(info, v11);
  if (features.narrow_storage || features.cooperative_matrix || features.device_addresses)
    chain(info, v12);
  if (features.subgroups || features.integer_dot) chain(info, v13);

  std::vector<const char*> extensions;
  if (adapter.is_portability_subset) extensions.push_back("VK_KHR_portability_subset");
  if (features.imported_memory) extensions.push_back(VK_EXT_EXTERNAL_MEMORY_HOST_EXTENSION_NAME);
  VkPhysicalDevicePipelineExecutablePropertiesFeaturesKHR statistics{
      .sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PIPELINE_EXECUTABLE_PROPERTIES_FEATURES_KHR,
      .pipelineExecutableInfo = VK_TRUE};
  if (adapter.has_pipeline_statistics) {
    chain(info, statistics);
    extensions.push_back(VK_KHR_PIPELINE_EXECUTABLE_PROPERTIES_EXTENSION_NAME);
  }
#if PUMICE_COOPERATIVE_MATRIX
  VkPhysicalDeviceCooperativeMatrixFeaturesKHR matrix{
      .sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_COOPERATIVE_MATRIX_FEATURES_KHR,
      .cooperativeMatrix = VK_TRUE};
  if (features.cooperative_matrix) {
    chain(info, matrix);
    extensions.push_back(VK_KHR_COOPERATIVE_MATRIX_EXTENSION_NAME);
  }
#endif
#if PUMICE_BFLOAT16_MATRICES
  VkPhysicalDeviceShaderBfloat16FeaturesKHR bfloat16{
      .sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SHADER_BFLOAT16_FEATURES_KHR,
      .shaderBFloat16Type = VK_TRUE,
      .shaderBFloat16CooperativeMatrix = VK_TRUE};
  if (features.bfloat16_matrices) {
    chain(info, bfloat16);
    extensions.push_back(VK_KHR_SHADER_BFLOAT16_EXTENSION_NAME);
  }
#endif
  info.enabledExtensionCount = static_cast<uint32_t>(extensions.size());
  info.ppEnabledExtensionNames = extensions.data();
  check(vk().CreateDevice(adapter.handle, &info, nullptr, &handle_), "open the device");
  for (uint32_t i = 0; i < queue.queueCount; ++i)
    vk().GetDeviceQueue(handle_, adapter.queue_family, i, &queues_.emplace_back().handle);
}

Device::Device(Adapter adapter, Loan loan)
    : adapter_(std::move(adapter)), handle_(loan.device), lock_queue_(std::move(loan.lock_queue)) {
  adapter_.borrowed = this;
  queues_.emplace_back().handle = loan.queue;
}

Device::~Device() {
  if (!is_borrowed() && !was_forked()) vk().DestroyDevice(handle_, nullptr);
}

Commands::Commands(Device& device)
    : device_(device),
      pool_(*device, vk().CreateCommandPool, vk().DestroyCommandPool,
            VkCommandPoolCreateInfo{.sType = VK_STRUCTURE_TYPE_COMMAND_POOL_CREATE_INFO,
                                    .queueFamilyIndex = device.adapter().queue_family},
            "create a command pool") {}

VkFence Commands::fence(size_t index) {
  while (fences_.size() <= index) {
    fences_.emplace_back(*device_, vk().CreateFence, vk().DestroyFence,
                         VkFenceCreateInfo{VK_STRUCTURE_TYPE_FENCE_CREATE_INFO}, "create a fence");
  }
  return *fences_[index];
}

void Commands::execute(int index) {
  Stream stream(device_);
  stream.submit({&buffers_[index], 1}, fence(0));
  stream.wait(fence(0));
}

VkCommandBuffer Commands::begin() {
  end();
  const VkCommandBufferAllocateInfo info{.sType = VK_STRUCTURE_TYPE_COMMAND_BUFFER_ALLOCATE_INFO,
                                         .commandPool = *pool_,
                                         .commandBufferCount = 1};
  if (size_ == std::ssize(buffers_)) {
    VkCommandBuffer buffer = VK_NULL_HANDLE;
    check(vk().AllocateCommandBuffers(*device_, &info, &buffer), "allocate commands");
    buffers_.push_back(buffer);
  }
  ++size_;
  const VkCommandBufferBeginInfo start{VK_STRUCTURE_TYPE_COMMAND_BUFFER_BEGIN_INFO};
  check(vk().BeginCommandBuffer(current(), &start), "record commands");
  recording_ = true;
  // The fence orders submissions, but does not make one's writes visible to the next.
  barrier(device_.is_borrowed() ? kAnyWork : kCompute | kTransfer, kCompute | kTransfer);
  return current();
}

void Commands::reset() {
  check(vk().ResetCommandPool(*device_, *pool_, 0), "reset commands");
  size_ = 0;
  recording_ = false;
}

void Commands::end() {
  if (!std::exchange(recording_, false)) return;
  // So that the lender needs no barrier of its own. Only copies touch its buffers.
  if (device_.is_borrowed()) barrier(kTransfer, kAnyWork | kHost);
  check(vk().EndCommandBuffer(current()), "record commands");
}

// Always a memory barrier: some Adreno drivers ignore one that only orders execution.
void Commands::barrier(VkPipelineStageFlags from, VkPipelineStageFlags to) const {
  const VkMemoryBarrier memory{VK_STRUCTURE_TYPE_MEMORY_BARRIER, nullptr, access_of(from, false),
                               access_of(to, true)};
  vk().CmdPipelineBarrier(current(), from, to, 0, 1, &memory, 0, nullptr, 0, nullptr);
}

void Commands::copy(const Memory& from, int64_t from_offset, const Memory& to, int64_t to_offset,
                    int64_t bytes) const {
  const VkBufferCopy region{VkDeviceSize(from_offset), VkDeviceSize(to_offset),
                            VkDeviceSize(bytes)};
  if (bytes > 0) vk().CmdCopyBuffer(current(), *from, *to, 1, &region);
}

}  // namespace pumice::vulkan
