#pragma once

#include <cstddef>
#include <vector>

namespace pumice::perf {

/// Interpolates between neighbours. `values` must not be empty.
double quantile(std::vector<double> values, double fraction);
inline double median(const std::vector<double>& values) { return quantile(values, 0.5); }

/// A time, and how well it is known. It is held as a logarithm, since noise scales with time.
struct Estimate {
  double log_time = 0;
  double variance = 0;
  double degrees_of_freedom = 1;
  /// The least and the greatest of the times that it stands on.
  double fastest = 0;
  double slowest = 0;

  /// From one time for each of at least two processes.
  static Estimate of_processes(std::vector<double> times);
  static Estimate exactly(double time);
  double time() const;
};

/// The chance that noise alone puts two estimates this far apart, in a given direction.
double chance_by_noise(const Estimate& a, const Estimate& b);

/// A lasting shift in a series.
struct ChangePoint {
  size_t position;  // of the first value at the new level
  double before;
  double after;
};

/// The shifts that stand out from the noise of `times` and exceed `margin`, a fraction.
std::vector<ChangePoint> change_points(const std::vector<double>& times, double margin);

}  // namespace pumice::perf
