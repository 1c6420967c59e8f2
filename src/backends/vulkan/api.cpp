#include "backends/vulkan/api.h"

#include <algorithm>
#include <atomic>
#include <exception>

#include "backends/vulkan/libraries.h"
#include "base/fail.h"
#include "base/os/system.h"

namespace pumice::vulkan {
namespace {

std::string describe(VkResult result) {
  switch (result) {
    case VK_ERROR_OUT_OF_HOST_MEMORY: return "out of host memory";
    case VK_ERROR_OUT_OF_DEVICE_MEMORY: return "out of device memory";
    case VK_ERROR_DEVICE_LOST: return "the device was lost";
    case VK_ERROR_INCOMPATIBLE_DRIVER: return "no Vulkan driver is installed";
    case VK_ERROR_INITIALIZATION_FAILED: return "the driver could not start";
    case VK_TIMEOUT: return "the device stopped answering";
    default: return fmt::format("Vulkan error {}", static_cast<int>(result));
  }
}

constexpr int kNotStarted = -1;
std::atomic<int> starting_depth = kNotStarted;  // of the process that started Vulkan

void note_start() {
  require_no_fork();
  if (starting_depth == kNotStarted) starting_depth = os::fork_depth();
}

template <typename Function>
void find_function(const Api& api, Function& function, const char* name) {
  if (api.GetInstanceProcAddr)
    function = reinterpret_cast<Function>(api.GetInstanceProcAddr(api.instance, name));
  if (!function) fail<DeviceError>("the Vulkan loader lacks {}; Vulkan 1.1 is needed", name);
}

Api with_functions(Api api) {
#define PUMICE_FIND(name) find_function(api, api.name, "vk" #name);
  PUMICE_VULKAN_FUNCTIONS(PUMICE_FIND)
#undef PUMICE_FIND
  return api;
}

Api start_instance(void* library) {
  Api api;
  api.GetInstanceProcAddr = reinterpret_cast<PFN_vkGetInstanceProcAddr>(
      os::find_symbol(library, "vkGetInstanceProcAddr"));
  PFN_vkCreateInstance create = nullptr;
  PFN_vkEnumerateInstanceExtensionProperties list_extensions = nullptr;
  find_function(api, create, "vkCreateInstance");
  find_function(api, list_extensions, "vkEnumerateInstanceExtensionProperties");

  const VkApplicationInfo application{.sType = VK_STRUCTURE_TYPE_APPLICATION_INFO,
                                      .pEngineName = "Pumice",
                                      .apiVersion = VK_API_VERSION_1_3};
  VkInstanceCreateInfo info{.sType = VK_STRUCTURE_TYPE_INSTANCE_CREATE_INFO,
                            .pApplicationInfo = &application};
  const char* portability =
      VK_KHR_PORTABILITY_ENUMERATION_EXTENSION_NAME;  // MoltenVK hides without it
  for (const auto& extension :
       list_of<VkExtensionProperties>([&](auto... out) { list_extensions(nullptr, out...); })) {
    if (std::string_view(extension.extensionName) != portability) continue;
    info.flags = VK_INSTANCE_CREATE_ENUMERATE_PORTABILITY_BIT_KHR;
    info.enabledExtensionCount = 1;
    info.ppEnabledExtensionNames = &portability;
  }
  check(create(&info, nullptr, &api.instance), "start Vulkan");
  return with_functions(api);
}

}  // namespace

Api load_api(const std::vector<std::string>& libraries) {
  std::exception_ptr first_failure;
  for (const std::string& name : libraries) {
    try {
      if (void* library = os::open_library(name)) return start_instance(library);
    } catch (const DeviceError&) {
      // A loader that knows no driver may be followed by MoltenVK itself.
      if (!first_failure) first_failure = std::current_exception();
    }
  }
  if (first_failure) std::rethrow_exception(first_failure);
  fail<DeviceError>("the Vulkan loader, {}, is not installed{}", libraries.at(0),
                    os::kSystem == os::System::MacOs
                        ? ", nor is MoltenVK. `brew install molten-vk` gives that"
                        : "");
}

Api borrow_api(PFN_vkGetInstanceProcAddr find, VkInstance instance) {
  note_start();
  return with_functions({instance, find});
}

Api& vk() {
  note_start();
  static Api api = load_api(library_names());
  return api;
}

void require_no_fork() {
  if (!was_forked()) return;
  fail<DeviceError>(
      "this process was forked after Vulkan had started. Start workers with \"spawn\" or "
      "\"forkserver\" for them to use the GPU");
}

bool was_forked() { return starting_depth != kNotStarted && starting_depth != os::fork_depth(); }

void check(VkResult result, const char* action) {
  if (result != VK_SUCCESS) fail<DeviceError>("cannot {}: {}", action, describe(result));
}

}  // namespace pumice::vulkan
