#include "tools/timing/statistics.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>

namespace pumice::perf {
namespace {

// A coarse clock can give zero.
double log_of(double time) { return std::log(std::max(time, 1e-9)); }

double square(double x) { return x * x; }

// With t = sqrt(freedom) tan(angle), Student's density is a power of the angle's cosine.
double student_tail(double t, double freedom) {
  constexpr int kSlices = 2000;
  const double from = std::atan(t / std::sqrt(freedom));
  const double width = (std::numbers::pi / 2 - from) / kSlices;
  double area = 0;
  for (int i = 0; i < kSlices; ++i)
    area += width * std::pow(std::cos(from + (i + 0.5) * width), freedom - 1);
  return area * std::exp(std::lgamma((freedom + 1) / 2) - std::lgamma(freedom / 2)) *
         std::numbers::inv_sqrtpi;
}

// Binary segmentation: cuts each stretch where the means of its two sides differ most surely.
std::vector<size_t> cuts_of(const std::vector<double>& values, double noise) {
  constexpr size_t kShortest = 2;
  constexpr double kDeviations = 5;
  std::vector<double> sums(values.size() + 1);
  std::partial_sum(values.begin(), values.end(), sums.begin() + 1);
  std::vector<size_t> cuts;
  for (std::vector<std::pair<size_t, size_t>> pending{{0, values.size()}}; !pending.empty();) {
    const auto [begin, end] = pending.back();
    pending.pop_back();
    std::pair<double, size_t> best{kDeviations * noise, 0};
    for (size_t cut = begin + kShortest; cut + kShortest <= end; ++cut) {
      const auto left = static_cast<double>(cut - begin);
      const auto right = static_cast<double>(end - cut);
      const double step = (sums[end] - sums[cut]) / right - (sums[cut] - sums[begin]) / left;
      best = std::max(best, {std::abs(step) / std::sqrt(1 / left + 1 / right), cut});
    }
    if (best.second == 0) continue;
    cuts.push_back(best.second);
    pending.insert(pending.end(), {{begin, best.second}, {best.second, end}});
  }
  std::ranges::sort(cuts);
  return cuts;
}

}  // namespace

double quantile(std::vector<double> values, double fraction) {
  std::ranges::sort(values);
  const double position = fraction * static_cast<double>(values.size() - 1);
  const auto below = static_cast<size_t>(position);
  return std::lerp(values.at(below), values[std::min(below + 1, values.size() - 1)],
                   position - static_cast<double>(below));
}

// Yuen's trimmed mean, cut at the slow end only: other work on a machine never makes a run faster.
Estimate Estimate::of_processes(std::vector<double> times) {
  std::ranges::transform(times, times.begin(), log_of);
  std::ranges::sort(times);
  const auto end = times.end() - std::ssize(times) / 5;
  const auto kept = static_cast<double>(end - times.begin());
  std::fill(end, times.end(), end[-1]);
  const double centre = std::reduce(times.begin(), times.end()) / static_cast<double>(times.size());
  double squares = 0;
  for (const double time : times) squares += square(time - centre);
  return {std::reduce(times.begin(), end) / kept, squares / (kept * (kept - 1)), kept - 1,
          std::exp(times.front()), std::exp(times.back())};
}

Estimate Estimate::exactly(double time) {
  return {.log_time = log_of(time), .fastest = time, .slowest = time};
}

double Estimate::time() const { return std::exp(log_time); }

// Welch's test, one-sided.
double chance_by_noise(const Estimate& a, const Estimate& b) {
  const double distance = std::abs(a.log_time - b.log_time);
  const double variance = a.variance + b.variance;
  if (variance < 1e-18) return distance < 1e-9 ? 0.5 : 0;
  const double freedom = square(variance) / (square(a.variance) / a.degrees_of_freedom +
                                             square(b.variance) / b.degrees_of_freedom);
  return student_tail(distance / std::sqrt(variance), freedom);
}

std::vector<ChangePoint> change_points(const std::vector<double>& times, double margin) {
  constexpr double kMedianStepOfUnitNoise = 0.954;
  constexpr double kLeastNoise = 1e-3;
  if (times.size() < 4) return {};
  std::vector<double> steps;
  std::vector<double> smooth;  // A lone slow run is no change.
  for (ptrdiff_t i = 0; i < std::ssize(times); ++i) {
    const auto around = times.begin() + std::clamp<ptrdiff_t>(i, 1, std::ssize(times) - 2);
    smooth.push_back(log_of(median({around - 1, around + 2})));
    if (i > 0) steps.push_back(std::abs(log_of(times[i]) - log_of(times[i - 1])));
  }
  std::vector<size_t> cuts =
      cuts_of(smooth, std::max(median(steps) / kMedianStepOfUnitNoise, kLeastNoise));
  cuts.insert(cuts.begin(), 0);
  cuts.push_back(times.size());

  const auto level = [&](size_t stretch) {
    return median({times.begin() + static_cast<ptrdiff_t>(cuts[stretch]),
                   times.begin() + static_cast<ptrdiff_t>(cuts[stretch + 1])});
  };
  std::vector<ChangePoint> points;
  double before = level(0);  // Held until a shift counts, so that small ones add up.
  for (size_t stretch = 1; stretch + 1 < cuts.size(); ++stretch) {
    const double after = level(stretch);
    if (std::max(before, after) <= (1 + margin) * std::min(before, after)) continue;
    points.push_back({cuts[stretch], before, after});
    before = after;
  }
  return points;
}

}  // namespace pumice::perf
