#include <gtest/gtest.h>

#include "device/identify.h"
#include "device/statistics.h"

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
  EXPECT_EQ(identified({.vendor_id = 0x1002, .fast_mixed_int8_dot = true, .has_float8 = true})
                .architecture,
            "rdna4");
  EXPECT_EQ(identified({.vendor_id = 0x10005, .driver_id = 26}).vendor, "Apple");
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
  EXPECT_TRUE(identified({.vendor_id = 0x5143, .driver_id = 18}, 64, 128).features.subgroups);
  EXPECT_TRUE(identified({.vendor_id = 0x1002, .device_id = 0x7550, .driver_id = 1})
                  .features.cooperative_matrix);
  EXPECT_FALSE(identified({.vendor_id = 0x1002, .driver_id = 1}).features.cooperative_matrix);
  EXPECT_TRUE(identified({.vendor_id = 0x1002, .driver_id = 3}).features.cooperative_matrix);
}

TEST(Identify, AnArchitectureBringsItsCoreSubgroupsAndCosts) {
  const DeviceProfile xe = identified({.vendor_id = 0x8086, .fast_int8_dot = true}, 8, 32);
  EXPECT_EQ(std::pair(xe.subgroup_size, xe.core.thread_registers), std::pair(8, 128));
  EXPECT_EQ(identified({.vendor_id = 0x10de, .device_id = 0x2330}).costs, default_costs());
  EXPECT_GT(identified({.vendor_id = 0x1002}, 64).costs.at("matmul.scalar.multiply"),
            2 * default_costs().at("matmul.scalar.multiply"));
}

TEST(Identify, PanfrostsShorterWatchdogGetsShorterSubmissions) {
  EXPECT_EQ(4 * identified({.vendor_id = 0x13b5, .driver_id = 20}).tuning.flops_per_submission,
            identified({.vendor_id = 0x13b5, .driver_id = 9}).tuning.flops_per_submission);
}

TEST(Profile, WhatAFileLeavesOutComesFromItsArchitecture) {
  const DeviceProfile profile =
      parse_profile(R"({"architecture": "rdna2", "limits": {}, "core": {"threads": 512}})");
  EXPECT_EQ(std::pair(profile.core.thread_registers, profile.core.threads), std::pair(256, 512));
  EXPECT_EQ(profile.costs, identified({.vendor_id = 0x1002}).costs);
  EXPECT_ANY_THROW(parse_profile(R"({"limits": {}, "core": {"registers": 0}})"));
}

TEST(Statistics, OnlySpillsToMemoryCount) {
  EXPECT_EQ(spills_in({{"Spilled SGPRs", 9}, {"Spilled VGPRs", 0}, {"Spills to reg", 2}}), 0);
  EXPECT_EQ(spills_in({{"Spilled VGPRs", 7}}), 7);
  EXPECT_EQ(spills_in({{"Local Memory Size", 0x1p36}}), 0);
  EXPECT_EQ(spills_in({{"Local Memory Size", 0x1p36 + 48}}), 48);
}

TEST(Identify, AnUnknownDeviceGetsDefaults) {
  const DeviceProfile profile = identified({.vendor_id = 0x1234}, 4, 4);
  EXPECT_EQ(std::tuple(profile.vendor, profile.subgroup_size, profile.cores),
            std::tuple("unknown", 4, 32));
}

}  // namespace
}  // namespace pumice
