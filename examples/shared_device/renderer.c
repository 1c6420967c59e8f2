#include "renderer.h"

#include <stdio.h>
#include <stdlib.h>

static void require(VkResult result) {
  if (result >= VK_SUCCESS) return;
  fprintf(stderr, "Vulkan error %d\n", result);
  exit(1);
}

static uint32_t find_compute_family(VkPhysicalDevice device) {
  VkQueueFamilyProperties families[16];
  uint32_t count = 16, family = 0;
  vkGetPhysicalDeviceQueueFamilyProperties(device, &count, families);
  while (family + 1 < count && !(families[family].queueFlags & VK_QUEUE_COMPUTE_BIT)) ++family;
  return family;
}

/* Pumice needs no feature, and runs faster with some: docs/c-api.md lists them. */
static void enable_features(Renderer* r) {
  VkPhysicalDeviceProperties properties;
  vkGetPhysicalDeviceProperties(r->physical_device, &properties);
  if (properties.apiVersion < VK_API_VERSION_1_3) return;
  r->features_11.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_1_FEATURES;
  r->features_12.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_FEATURES;
  r->features_13.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_3_FEATURES;
  r->features_11.pNext = &r->features_12;
  r->features_12.pNext = &r->features_13;
  VkPhysicalDeviceFeatures2 all = {.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_FEATURES_2,
                                   .pNext = &r->features_11};
  vkGetPhysicalDeviceFeatures2(r->physical_device, &all);
  r->device_info.pNext = &r->features_11;
}

static void make_buffer(const Renderer* r, VkMemoryPropertyFlags wanted, VkBuffer* buffer,
                        VkDeviceMemory* memory) {
  const VkBufferCreateInfo info = {
      .sType = VK_STRUCTURE_TYPE_BUFFER_CREATE_INFO,
      .size = FRAME_BYTES,
      .usage = VK_BUFFER_USAGE_TRANSFER_SRC_BIT | VK_BUFFER_USAGE_TRANSFER_DST_BIT};
  require(vkCreateBuffer(r->device, &info, NULL, buffer));
  VkMemoryRequirements needs;
  vkGetBufferMemoryRequirements(r->device, *buffer, &needs);
  VkPhysicalDeviceMemoryProperties offered;
  vkGetPhysicalDeviceMemoryProperties(r->physical_device, &offered);
  uint32_t type = 0;
  while (!(needs.memoryTypeBits >> type & 1) ||
         (offered.memoryTypes[type].propertyFlags & wanted) != wanted)
    ++type;
  const VkMemoryAllocateInfo allocation = {.sType = VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_INFO,
                                           .allocationSize = needs.size,
                                           .memoryTypeIndex = type};
  require(vkAllocateMemory(r->device, &allocation, NULL, memory));
  require(vkBindBufferMemory(r->device, *buffer, *memory, 0));
}

void open_renderer(Renderer* r) {
  *r = (Renderer){.api_version = VK_API_VERSION_1_3};
  const VkApplicationInfo application = {.sType = VK_STRUCTURE_TYPE_APPLICATION_INFO,
                                         .apiVersion = r->api_version};
  const VkInstanceCreateInfo instance = {.sType = VK_STRUCTURE_TYPE_INSTANCE_CREATE_INFO,
                                         .pApplicationInfo = &application};
  require(vkCreateInstance(&instance, NULL, &r->instance));
  uint32_t count = 1;
  require(vkEnumeratePhysicalDevices(r->instance, &count, &r->physical_device));
  if (count == 0) require(VK_ERROR_INITIALIZATION_FAILED);

  static const float priority = 1;
  r->queue_info =
      (VkDeviceQueueCreateInfo){.sType = VK_STRUCTURE_TYPE_DEVICE_QUEUE_CREATE_INFO,
                                .queueFamilyIndex = find_compute_family(r->physical_device),
                                .queueCount = 1,
                                .pQueuePriorities = &priority};
  r->device_info = (VkDeviceCreateInfo){.sType = VK_STRUCTURE_TYPE_DEVICE_CREATE_INFO,
                                        .queueCreateInfoCount = 1,
                                        .pQueueCreateInfos = &r->queue_info};
  enable_features(r);
  require(vkCreateDevice(r->physical_device, &r->device_info, NULL, &r->device));
  vkGetDeviceQueue(r->device, r->queue_info.queueFamilyIndex, 0, &r->queue);

  const VkCommandPoolCreateInfo pool = {.sType = VK_STRUCTURE_TYPE_COMMAND_POOL_CREATE_INFO,
                                        .queueFamilyIndex = r->queue_info.queueFamilyIndex};
  require(vkCreateCommandPool(r->device, &pool, NULL, &r->pool));
  make_buffer(r, VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT, &r->frame, &r->frame_memory);
  make_buffer(r, VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | VK_MEMORY_PROPERTY_HOST_COHERENT_BIT,
              &r->screen, &r->screen_memory);
}

static VkCommandBuffer begin(const Renderer* r) {
  const VkCommandBufferAllocateInfo info = {.sType = VK_STRUCTURE_TYPE_COMMAND_BUFFER_ALLOCATE_INFO,
                                            .commandPool = r->pool,
                                            .commandBufferCount = 1};
  VkCommandBuffer commands;
  require(vkAllocateCommandBuffers(r->device, &info, &commands));
  const VkCommandBufferBeginInfo start = {.sType = VK_STRUCTURE_TYPE_COMMAND_BUFFER_BEGIN_INFO};
  require(vkBeginCommandBuffer(commands, &start));
  return commands;
}

static void submit(const Renderer* r, VkCommandBuffer commands) {
  require(vkEndCommandBuffer(commands));
  const VkSubmitInfo info = {.sType = VK_STRUCTURE_TYPE_SUBMIT_INFO,
                             .commandBufferCount = 1,
                             .pCommandBuffers = &commands};
  require(vkQueueSubmit(r->queue, 1, &info, VK_NULL_HANDLE));
}

void draw(const Renderer* r) {
  float image[8][8] = {{0}};
  for (int row = 0; row < 8; ++row) image[row][3] = image[row][4] = 1;
  VkCommandBuffer commands = begin(r);
  vkCmdUpdateBuffer(commands, r->frame, 0, sizeof image, image);
  submit(r, commands);
}

const void* present(const Renderer* r) {
  VkCommandBuffer commands = begin(r);
  const VkBufferCopy all = {.size = FRAME_BYTES};
  vkCmdCopyBuffer(commands, r->frame, r->screen, 1, &all);
  const VkMemoryBarrier to_host = {.sType = VK_STRUCTURE_TYPE_MEMORY_BARRIER,
                                   .srcAccessMask = VK_ACCESS_TRANSFER_WRITE_BIT,
                                   .dstAccessMask = VK_ACCESS_HOST_READ_BIT};
  vkCmdPipelineBarrier(commands, VK_PIPELINE_STAGE_TRANSFER_BIT, VK_PIPELINE_STAGE_HOST_BIT, 0, 1,
                       &to_host, 0, NULL, 0, NULL);
  submit(r, commands);
  require(vkQueueWaitIdle(r->queue));
  void* shown;
  require(vkMapMemory(r->device, r->screen_memory, 0, VK_WHOLE_SIZE, 0, &shown));
  return shown;
}

void close_renderer(const Renderer* r) {
  vkDestroyBuffer(r->device, r->screen, NULL);
  vkDestroyBuffer(r->device, r->frame, NULL);
  vkFreeMemory(r->device, r->screen_memory, NULL);
  vkFreeMemory(r->device, r->frame_memory, NULL);
  vkDestroyCommandPool(r->device, r->pool, NULL);
  vkDestroyDevice(r->device, NULL);
  vkDestroyInstance(r->instance, NULL);
}
