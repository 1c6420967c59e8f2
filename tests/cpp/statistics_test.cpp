#include "tools/timing/statistics.h"

#include <gtest/gtest.h>

#include <cmath>
#include <random>

namespace pumice::perf {
namespace {

class Noise {
 public:
  std::vector<double> times(size_t count, double level, double spread) {
    std::vector<double> all(count);
    for (double& time : all) time = level * std::exp(spread * normal_(generator_));
    return all;
  }

 private:
  // NOLINTNEXTLINE(bugprone-random-generator-seed): the test is meant to repeat
  std::mt19937 generator_{1};
  std::normal_distribution<> normal_;
};

TEST(Statistics, TailsMatchStudentsTable) {
  for (const auto& [t, freedom, tail] : {std::tuple{6.314, 1.0, 0.05},
                                         {4.541, 3.0, 0.01},
                                         {2.228, 10.0, 0.025},
                                         {3.385, 30.0, 0.001}}) {
    EXPECT_NEAR(chance_by_noise({t, 1, freedom}, Estimate::exactly(1)), tail, tail / 100);
  }
}

TEST(Statistics, NoiseAloneIsSignificantAsOftenAsItShouldBe) {
  Noise noise;
  int alarms = 0;
  for (int trial = 0; trial < 4000; ++trial) {
    const Estimate before = Estimate::of_processes(noise.times(5, 1, 0.1));
    const Estimate after = Estimate::of_processes(noise.times(5, 1, 0.1));
    alarms += after.time() > before.time() && chance_by_noise(before, after) < 0.01;
  }
  EXPECT_GT(alarms, 10);
  EXPECT_LT(alarms, 55);
}

TEST(Statistics, OneDisturbedProcessHidesNoSlowdown) {
  const Estimate before = Estimate::of_processes({1.0, 1.01, 3.0, 0.99, 1.0});
  const Estimate after = Estimate::of_processes({1.1, 1.11, 1.09, 1.1, 2.0});
  EXPECT_NEAR(after.time() / before.time(), 1.1, 1e-3);
  EXPECT_LT(chance_by_noise(before, after), 1e-4);
}

TEST(Statistics, ChangePointsAreLastingShifts) {
  Noise noise;
  std::vector<double> times = noise.times(300, 1, 0.015);
  times[40] = times[299] = 3;
  EXPECT_TRUE(change_points(times, 0.05).empty());
  for (size_t i = 100; i < 130; ++i) times[i] *= 1.12;
  for (size_t i = 200; i < 300; ++i) times[i] *= 1.03;  // within the margin
  const std::vector<ChangePoint> points = change_points(times, 0.05);
  ASSERT_EQ(points.size(), 2);
  EXPECT_EQ(std::pair(points[0].position, points[1].position), std::pair(100UL, 130UL));
  EXPECT_NEAR(points[0].after / points[0].before, 1.12, 0.015);
  EXPECT_TRUE(change_points(noise.times(300, 1, 0.2), 0.05).empty());
}

}  // namespace
}  // namespace pumice::perf
