#include <gtest/gtest.h>

#include "device/identify.h"

namespace pumice {
namespace {

DeviceProfile identified(const DriverReport& report, int least_subgroup = 32,
                         int most_subgroup = 64) {
  DeviceProfile profile{.type = "discrete",
                        .min_subgroup_size = least_subgroup,
                        .max_subgroup_size = most_subgroup,
                        .features = {true, true, true, true}};
  identify(report, profile);
  return profile;
}

TEST(Identify, ArchitecturesComeFromIdsAndFeatures) {
  EXPECT_EQ(identified({.vendor_id = 0x10de, .device_id = 0x2330}).architecture, "hopper");
  EXPECT_EQ(
      identified({.vendor_id = 0x10de, .device_id = 0x1e04, .waves_per_core = 32}).architecture,
      "turing");
  EXPECT_EQ(identified({.vendor_id = 0x1002}, 64).architecture, "gcn");
  EXPECT_EQ(identified({.vendor_id = 0x1002, .waves_per_core = 20}).architecture, "rdna1");
  EXPECT_EQ(identified({.vendor_id = 0x1002, .fast_mixed_int8_dot = true}).architecture, "rdna3");
  EXPECT_EQ(identified({.vendor_id = 0x8086}, 16, 32).architecture, "xe2");
  EXPECT_FALSE(identified({.vendor_id = 0x13b5}, 16, 16).tuning.fast_shared_memory);
  EXPECT_EQ(
      identified(
          {.vendor_id = 0x10de, .driver_id = 4, .driver_version = 580U << 22 | 178 << 14 | 4 << 6})
          .driver_version,
      "580.178.04");
}

TEST(Identify, QuirksTurnTiersOffAndSayWhy) {
  const DeviceProfile adreno = identified({.vendor_id = 0x5143}, 64, 128);
  EXPECT_FALSE(adreno.features.subgroups || adreno.features.cooperative_matrix);
  EXPECT_NE(adreno.notes.at(0).find("broken_shuffles"), std::string::npos);
  EXPECT_FALSE(identified({.vendor_id = 0x1002, .driver_id = 1}).features.cooperative_matrix);
  EXPECT_TRUE(identified({.vendor_id = 0x1002, .driver_id = 3}).features.cooperative_matrix);
}

TEST(Identify, AnUnknownDeviceGetsDefaults) {
  const DeviceProfile profile = identified({.vendor_id = 0x1234}, 4, 4);
  EXPECT_EQ(std::tuple(profile.vendor, profile.subgroup_size, profile.cores),
            std::tuple("unknown", 4, 32));
}

}  // namespace
}  // namespace pumice
