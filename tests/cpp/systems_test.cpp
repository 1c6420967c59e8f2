// What differs between operating systems and compilers, as far as this one can show it.
#include <dlfcn.h>
#include <fnmatch.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cstdlib>
#include <random>

#include "backends/vulkan/api.h"
#include "backends/vulkan/libraries.h"
#include "base/cache.h"
#include "base/glob.h"
#include "base/os/processor.h"
#include "base/overflow.h"
#include "pumice/c_api.h"
#include "pumice/error.h"

namespace pumice {
namespace {

/// Sets a variable, or with an empty value hides it, until the end of the scope.
class ScopedVariable {
 public:
  ScopedVariable(const char* name, const char* value)
      : name_(name), old_(os::environment_variable(name)) {
    setenv(name, value, 1);
  }
  ~ScopedVariable() { old_.empty() ? unsetenv(name_) : setenv(name_, old_.c_str(), 1); }

 private:
  const char* name_;
  std::string old_;
};

TEST(Systems, OverflowIsFoundWhereTheCompilerFindsIt) {
  std::vector<int64_t> numbers{INT64_MIN, INT64_MAX, 3037000499, 3037000500, -3037000500, 0};
  for (int bit = 0; bit < 63; ++bit) {
    for (const int64_t near : {-1, 0, 1})
      numbers.insert(numbers.end(), {(int64_t{1} << bit) + near, -(int64_t{1} << bit) + near});
  }
  for (const int64_t a : numbers) {
    for (const int64_t b : numbers) {
      int64_t sum = 0;
      int64_t product = 0;
      const bool has_sum = !__builtin_add_overflow(a, b, &sum);
      const bool has_product = !__builtin_mul_overflow(a, b, &product);
      ASSERT_EQ(exact_sum(a, b), has_sum ? std::optional(sum) : std::nullopt) << a << " " << b;
      ASSERT_EQ(exact_product(a, b), has_product ? std::optional(product) : std::nullopt)
          << a << " " << b;
    }
  }
}

TEST(Systems, GlobsMatchAsTheShellsDo) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  const auto made_of = [&](const std::vector<std::string>& parts) {
    std::string text;
    for (size_t left = 1 + random() % 6; left > 0; --left) text += parts[random() % parts.size()];
    return text;
  };
  const auto with_slashes = [](std::string text) {
    std::ranges::replace(text, '.', '/');
    return text;
  };
  int matches = 0;
  for (int i = 0; i < 50000; ++i) {
    const std::string glob =
        made_of({"a", "b", "1", ".", "*", "*", "?", "[ab]", "[!a]", "[^0-9]", "[]1-]", "\\*"});
    const std::string path = made_of({"a", "a", "b", "1", ".", "*", "]", "-"});
    const bool expected = fnmatch(with_slashes(glob).c_str(), with_slashes(path).c_str(),
                                  FNM_PATHNAME | FNM_LEADING_DIR) == 0;
    ASSERT_EQ(matches_glob(glob, path), expected) << glob << " " << path;
    matches += expected;
  }
  EXPECT_GT(matches, 1000);
  EXPECT_TRUE(matches_glob("?.[あ-ん]", "層.の"));
  EXPECT_FALSE(matches_glob("???", "層"));
  EXPECT_TRUE(matches_glob("a[", "a["));
}

#ifdef __x86_64__
TEST(Systems, TheVectorInstructionsAreThoseThatTheCompilerFinds) {
  using enum os::VectorInstructions;
  const bool has_avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl");
  const auto lesser = __builtin_cpu_supports("avx2") ? Avx2 : Baseline;
  EXPECT_EQ(os::vector_instructions(), has_avx512 ? Avx512 : lesser);
}
#endif

TEST(Systems, EachHasItsOwnCacheFolder) {
  const ScopedVariable own("PUMICE_CACHE_DIR", ""), shared("XDG_CACHE_HOME", "");
  const ScopedVariable home("HOME", "/home"), local("LOCALAPPDATA", "/local");
  EXPECT_EQ(cache_root(os::System::Linux), "/home/.cache/pumice");
  EXPECT_EQ(cache_root(os::System::MacOs), "/home/Library/Caches/pumice");
  EXPECT_EQ(cache_root(os::System::Windows), "/local/pumice");
}

TEST(Systems, AnAppWithNoHomeKeepsNothingUntilItGivesAFolder) {
  const ScopedVariable own("PUMICE_CACHE_DIR", ""), shared("XDG_CACHE_HOME", ""), home("HOME", "");
  EXPECT_THROW(prepare_cache_folder("shaders"), Error);
  const auto folder = std::filesystem::path(testing::TempDir()) / "pumice app cache";
  ASSERT_EQ(pumice_set_cache_folder(folder.c_str()), nullptr);
  EXPECT_EQ(prepare_cache_folder("shaders"), folder / "shaders");
  EXPECT_EQ(std::filesystem::remove_all(folder), 2);
  ASSERT_EQ(pumice_set_cache_folder(nullptr), nullptr);
  EXPECT_THROW(prepare_cache_folder("shaders"), Error);
}

TEST(Systems, EachHasItsOwnVulkanLibraries) {
  EXPECT_EQ(vulkan::library_names(os::System::Android).at(0), "libvulkan.so");
  EXPECT_EQ(vulkan::library_names(os::System::Windows).at(0), "vulkan-1.dll");
}

// The files of the Vulkan SDK for macOS, as links to this system's libraries.
TEST(Systems, MoltenVkIsUsedWhereNoLoaderWorks) {
  namespace fs = std::filesystem;
  const fs::path sdk = fs::path(testing::TempDir()) / "pumice vulkan sdk";
  fs::remove_all(sdk);
  fs::create_directories(sdk / "lib");
  const ScopedVariable variable("VULKAN_SDK", sdk.c_str());
  const auto start = [] { return vulkan::load_api(vulkan::library_names(os::System::MacOs)); };
  const auto file_of = [](const void* function) {
    Dl_info place{};
    dladdr(function, &place);
    return fs::absolute(place.dli_fname);
  };
  EXPECT_THROW(start(), DeviceError);
  fs::create_symlink(file_of(os::find_symbol(os::open_library("libm.so.6"), "cos")),
                     sdk / "lib/libvulkan.1.dylib");
  EXPECT_THROW(start(), DeviceError);
  fs::create_symlink(file_of(reinterpret_cast<const void*>(vulkan::vk().GetInstanceProcAddr)),
                     sdk / "lib/libMoltenVK.dylib");
  const vulkan::Api api = start();
  uint32_t devices = 0;
  api.EnumeratePhysicalDevices(api.instance, &devices, nullptr);
  EXPECT_GT(devices, 0);
  reinterpret_cast<PFN_vkDestroyInstance>(
      api.GetInstanceProcAddr(api.instance, "vkDestroyInstance"))(api.instance, nullptr);
  fs::remove_all(sdk);
}

}  // namespace
}  // namespace pumice
