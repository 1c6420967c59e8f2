#include "backends/vulkan/libraries.h"

namespace pumice::vulkan {
namespace {

// macOS has no Vulkan of its own, and searches none of the folders where it gets installed.
std::vector<std::string> names_on_macos() {
  std::vector<std::string> folders{""};
  if (const std::string sdk = os::environment_variable("VULKAN_SDK"); !sdk.empty())
    folders.push_back(sdk + "/lib/");
  // Beside Pumice, in an app, Homebrew, the SDK's global install, and MacPorts.
  folders.insert(folders.end(), {"@loader_path/", "@executable_path/../Frameworks/",
                                 "/opt/homebrew/lib/", "/usr/local/lib/", "/opt/local/lib/"});
  std::vector<std::string> names;
  // MoltenVK also works with no loader, but then there are no layers and no other drivers.
  for (const char* library : {"libvulkan.1.dylib", "libMoltenVK.dylib"}) {
    for (const std::string& folder : folders) names.push_back(folder + library);
  }
  return names;
}

}  // namespace

std::vector<std::string> library_names(os::System system) {
  if (system == os::System::Windows) return {"vulkan-1.dll"};
  if (system == os::System::MacOs) return names_on_macos();
  if (system == os::System::Android) return {"libvulkan.so"};
  // A wheel brings one, for containers that have a driver and no loader.
  return {"libvulkan.so.1", "pumice-libvulkan.so.1"};
}

}  // namespace pumice::vulkan
