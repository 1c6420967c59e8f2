#include "compiler/buckets.h"

#include <algorithm>
#include <cmath>

namespace pumice {
namespace {

// By the product of the dynamic sizes.
struct Bucket {
  double most;
  double typical;
};
constexpr auto kBuckets = std::to_array<Bucket>({{4, 1},
                                                 {48, 16},
                                                 {320, 128},
                                                 {1280, 512},
                                                 {2560, 2048},
                                                 {8192, 4096},
                                                 {1 << 17, 1 << 15},
                                                 {INFINITY, 1 << 19}});

double product_of(std::span<const int64_t> sizes) {
  return std::accumulate(sizes.begin(), sizes.end(), 1.0, std::multiplies<double>());
}

const Bucket& find_bucket(const Sizes& sizes) {
  return *std::ranges::lower_bound(kBuckets, product_of(sizes), {}, &Bucket::most);
}

// How far apart the values of one size must be, as where a guard has it divide into patches.
int64_t period_of(const Executable& executable, size_t symbol) {
  constexpr int64_t kLongestPeriod = 1 << 14;
  const Sizes example = executable.program->example_sizes();
  for (int64_t period = 1; period <= kLongestPeriod; ++period) {
    for (const int64_t step : {period, -period}) {
      Sizes sizes = example;
      sizes[symbol] += step;
      if (sizes[symbol] > 0 && !executable.graph.broken_requirement(sizes)) return period;
    }
  }
  return 1;
}

// The example's, and up to `count` more that are evenly spread in scale, whole periods from it.
std::set<int64_t> spread_over(const SizeSymbol& symbol, int64_t period, int count) {
  const auto least = static_cast<double>(std::max<int64_t>(symbol.min, 1));
  const double most =
      std::max(least, std::min(static_cast<double>(symbol.max), kBuckets.back().typical));
  std::set<int64_t> values{symbol.hint};
  for (int i = 0; i < count; ++i) {
    const int64_t value =
        std::llround(least * std::pow(most / least, i / std::max(count - 1.0, 1.0)));
    values.insert(symbol.hint + (value - symbol.hint) / period * period);
  }
  return values;
}

// A token of each of a few texts is not a few tokens of one, so among small sizes 1 stays 1.
Sizes bucket_of_inputs(const Executable& executable, const Sizes& sizes) {
  const Sizes example = executable.program->example_sizes();
  const bool keeps_ones = product_of(sizes) <= kBuckets[1].most;
  Sizes typical = example;
  std::vector<size_t> scaled;
  for (size_t i = 0; i < sizes.size(); ++i) {
    if (keeps_ones && sizes[i] == 1) {
      typical[i] = 1;
    } else {
      scaled.push_back(i);
    }
  }
  if (typical == example && &find_bucket(sizes) == &find_bucket(example)) return typical;
  // The example is scaled as a whole, so that a batch stays smaller than a length.
  size_t remaining = scaled.size();
  for (const size_t i : scaled) {
    const double lacking = find_bucket(sizes).typical / std::max(product_of(typical), 1.0);
    const double scale = std::pow(lacking, 1.0 / static_cast<double>(remaining--));
    const SizeSymbol& symbol = executable.program->symbols[i];
    typical[i] =
        std::clamp<int64_t>(std::max(std::llround(static_cast<double>(typical[i]) * scale), 1LL),
                            symbol.min, symbol.max);
  }
  return typical;
}

}  // namespace

// A size from data is unrelated to the others, so each has buckets of its own.
Sizes bucket_of(const Executable& executable, const Sizes& sizes) {
  const int given = executable.lowered->graph.first_measured_symbol;
  Sizes typical = bucket_of_inputs(executable, part(sizes, 0, given));
  for (const int64_t size : std::span(sizes).subspan(given)) {
    const int64_t likely = executable.graph.measured_sizes[typical.size() - given].likely;
    const Bucket& own = find_bucket({size});
    typical.push_back(&own == &find_bucket({likely}) ? likely : std::llround(own.typical));
  }
  return typical;
}

std::vector<Sizes> sizes_to_compile(const Executable& executable) {
  constexpr double kMostTried = 4096;
  constexpr double kMostForEach = 64;
  const std::vector<SizeSymbol>& symbols = executable.program->symbols;
  std::vector<Sizes> all{{}};
  for (size_t i = 0; i < symbols.size(); ++i) {
    const double share = std::pow(kMostTried / static_cast<double>(all.size()),
                                  1.0 / static_cast<double>(symbols.size() - i));
    const std::set<int64_t> values = spread_over(
        symbols[i], period_of(executable, i), static_cast<int>(std::min(share, kMostForEach)) - 1);
    for (const Sizes& start : std::exchange(all, {})) {
      for (const int64_t value : values) all.push_back(joined(start, Sizes{value}));
    }
  }
  std::ranges::stable_sort(all, {}, [](const Sizes& sizes) { return product_of(sizes); });

  std::set<std::pair<Sizes, std::vector<int>>> seen;
  std::vector<Sizes> chosen;
  for (const Sizes& given : all) {
    if (product_of(given) > 2 * kBuckets.back().typical) break;
    const Sizes sizes = executable.graph.with_measured(given);
    if (!executable.graph.broken_requirement(sizes) &&
        seen.emplace(bucket_of_inputs(executable, given), executable.schedule.running_order(sizes))
            .second)
      chosen.push_back(sizes);
  }
  return chosen;
}

}  // namespace pumice
