/* Stands in for a program that has a Vulkan device of its own. It knows nothing of Pumice. */
#ifndef RENDERER_H
#define RENDERER_H

#include <vulkan/vulkan.h>

enum { SCORES_OFFSET = 256, FRAME_BYTES = 512 };

typedef struct Renderer {
  uint32_t api_version;
  VkInstance instance;
  VkPhysicalDevice physical_device;
  VkPhysicalDeviceVulkan11Features features_11;
  VkPhysicalDeviceVulkan12Features features_12;
  VkPhysicalDeviceVulkan13Features features_13;
  VkDeviceQueueCreateInfo queue_info;
  VkDeviceCreateInfo device_info;
  VkDevice device;
  VkQueue queue;
  VkCommandPool pool;
  /* In the device's own memory: an 8 x 8 image, and then room for its scores. */
  VkBuffer frame;
  VkDeviceMemory frame_memory;
  VkBuffer screen;
  VkDeviceMemory screen_memory;
} Renderer;

void open_renderer(Renderer* renderer);
/* Submits the drawing of a 1, and does not wait for it. */
void draw(const Renderer* renderer);
/* Copies the frame to where the host can see it. */
const void* present(const Renderer* renderer);
void close_renderer(const Renderer* renderer);

#endif
