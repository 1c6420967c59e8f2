#include <algorithm>

#include "backends/vulkan/device.h"
#include "base/fail.h"

namespace pumice::vulkan {
namespace {

// Reading uncached memory is a hundred times slower, but some devices have no other.
uint32_t choose_memory_type(const VkPhysicalDeviceMemoryProperties& memory, uint32_t allowed,
                            Memory::Place place) {
  const auto score = [&](uint32_t type) {
    const auto has = [&](VkMemoryPropertyFlags flag) {
      return (memory.memoryTypes[type].propertyFlags & flag) != 0;
    };
    const bool usable = (allowed >> type & 1) != 0 && !has(VK_MEMORY_PROPERTY_PROTECTED_BIT);
    if (place == Memory::Place::Device) {
      return std::tuple(usable, has(VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT),
                        !has(VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT), false);
    }
    if (place == Memory::Place::Mapped) {
      return std::tuple(usable && has(VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT),
                        has(VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT),
                        has(VK_MEMORY_PROPERTY_HOST_COHERENT_BIT), false);
    }
    return std::tuple(
        usable && has(VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT), has(VK_MEMORY_PROPERTY_HOST_CACHED_BIT),
        has(VK_MEMORY_PROPERTY_HOST_COHERENT_BIT), !has(VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT));
  };
  uint32_t best = 0;
  for (uint32_t type = 1; type < memory.memoryTypeCount; ++type)
    best = score(type) > score(best) ? type : best;
  return best;
}

}  // namespace

Memory::Memory(const Device& device, int64_t bytes, Place place) : device_(device), bytes_(bytes) {
  VkBufferCreateInfo info{.sType = VK_STRUCTURE_TYPE_BUFFER_CREATE_INFO,
                          .size = static_cast<VkDeviceSize>(std::max<int64_t>(bytes, 16)),
                          .usage = VK_BUFFER_USAGE_STORAGE_BUFFER_BIT |
                                   VK_BUFFER_USAGE_TRANSFER_SRC_BIT |
                                   VK_BUFFER_USAGE_TRANSFER_DST_BIT};
  const bool has_address = device.adapter().profile.features.device_addresses;
  if (has_address) info.usage |= VK_BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT;
  const VkMemoryAllocateFlagsInfo with_address{VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_FLAGS_INFO,
                                               nullptr, VK_MEMORY_ALLOCATE_DEVICE_ADDRESS_BIT};
  const VkMemoryPropertyFlags flags =
      allocate(info, has_address ? &with_address : nullptr, ~0U, place);
  if (has_address) {
    const VkBufferDeviceAddressInfo own{VK_STRUCTURE_TYPE_BUFFER_DEVICE_ADDRESS_INFO, nullptr,
                                        handle_};
    address_ = device.optional_function<PFN_vkGetBufferDeviceAddress>("vkGetBufferDeviceAddress")(
        *device, &own);
  }
  if (place == Place::Device) return;
  coherent_ = flags & VK_MEMORY_PROPERTY_HOST_COHERENT_BIT;
  check(device_.vk().MapMemory(*device_, *memory_, 0, VK_WHOLE_SIZE, 0,
                               reinterpret_cast<void**>(&data_)),
        "map memory");
}

Memory::Memory(const Device& device, std::span<std::byte> imported)
    : device_(device), bytes_(std::ssize(imported)), data_(imported.data()) {
  constexpr auto kKind = VK_EXTERNAL_MEMORY_HANDLE_TYPE_HOST_ALLOCATION_BIT_EXT;
  VkMemoryHostPointerPropertiesEXT allowed{VK_STRUCTURE_TYPE_MEMORY_HOST_POINTER_PROPERTIES_EXT};
  check(device.optional_function<PFN_vkGetMemoryHostPointerPropertiesEXT>(
            "vkGetMemoryHostPointerPropertiesEXT")(*device, kKind, data_, &allowed),
        "import memory");
  const VkExternalMemoryBufferCreateInfo external{
      VK_STRUCTURE_TYPE_EXTERNAL_MEMORY_BUFFER_CREATE_INFO, nullptr, kKind};
  const VkImportMemoryHostPointerInfoEXT pointer{
      VK_STRUCTURE_TYPE_IMPORT_MEMORY_HOST_POINTER_INFO_EXT, nullptr, kKind, data_};
  const VkMemoryPropertyFlags flags = allocate({.sType = VK_STRUCTURE_TYPE_BUFFER_CREATE_INFO,
                                                .pNext = &external,
                                                .size = imported.size(),
                                                .usage = VK_BUFFER_USAGE_TRANSFER_DST_BIT},
                                               &pointer, allowed.memoryTypeBits, Place::Host);
  if (!(flags & VK_MEMORY_PROPERTY_HOST_COHERENT_BIT))
    fail<DeviceError>("cannot import memory: the host would not see what is written to it");
}

uint64_t Memory::next_serial() {
  static std::atomic<uint64_t> count = 0;
  return ++count;
}

VkMemoryPropertyFlags Memory::allocate(const VkBufferCreateInfo& buffer, const void* extension,
                                       uint32_t allowed_types, Place place) {
  const std::string action = fmt::format("allocate {:.1f} MB", static_cast<double>(bytes_) / 1e6);
  if (bytes_ > device_.adapter().profile.limits.allocation_bytes)
    fail<DeviceError>("cannot {}: the device's largest allocation is smaller", action);
  const Api& vk = device_.vk();
  buffer_ = {*device_, vk.CreateBuffer, vk.DestroyBuffer, buffer, action.c_str()};
  handle_ = *buffer_;
  VkMemoryRequirements needs;
  vk.GetBufferMemoryRequirements(*device_, handle_, &needs);
  allowed_types &= needs.memoryTypeBits;
  if (allowed_types == 0 || (data_ && needs.size > buffer.size))
    fail<DeviceError>("cannot {}: no kind of memory suits it", action);
  VkPhysicalDeviceMemoryProperties memory;
  vk.GetPhysicalDeviceMemoryProperties(device_.adapter().handle, &memory);
  const VkMemoryAllocateInfo allocation{
      .sType = VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_INFO,
      .pNext = extension,
      .allocationSize = needs.size,
      .memoryTypeIndex = choose_memory_type(memory, allowed_types, place)};
  memory_ = {*device_, vk.AllocateMemory, vk.FreeMemory, allocation, action.c_str()};
  check(vk.BindBufferMemory(*device_, handle_, *memory_, 0), action.c_str());
  return memory.memoryTypes[allocation.memoryTypeIndex].propertyFlags;
}

void Memory::flush() const {
  const VkMappedMemoryRange all{VK_STRUCTURE_TYPE_MAPPED_MEMORY_RANGE, nullptr, *memory_, 0,
                                VK_WHOLE_SIZE};
  if (!coherent_) check(device_.vk().FlushMappedMemoryRanges(*device_, 1, &all), "flush memory");
}

void Memory::invalidate() const {
  const VkMappedMemoryRange all{VK_STRUCTURE_TYPE_MAPPED_MEMORY_RANGE, nullptr, *memory_, 0,
                                VK_WHOLE_SIZE};
  if (!coherent_)
    check(device_.vk().InvalidateMappedMemoryRanges(*device_, 1, &all), "read memory back");
}

}  // namespace pumice::vulkan
