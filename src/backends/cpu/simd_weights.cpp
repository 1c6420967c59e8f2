// The loops that round weights, and those that read them as they are stored. Each lane has a row of
// its own, so none has to be summed with another.
#include "backends/cpu/simd.h"
#include "backends/cpu/simd_vectors.h"
#include "ir/fitted_scales.h"

// NOLINTBEGIN(modernize-avoid-c-arrays): a template of the standard library would be one function
// for all instruction sets.
namespace pumice::cpu {
namespace {

using fitted::kLeastStep, fitted::kLargestStep, fitted::kStepShift, fitted::kZeroBits;

constexpr int64_t kRows = Panel::kRows;
constexpr int kRun = 8;

template <auto Load>
void multiply_halves(const Panel& panel, const float* row, const float* /*group_sums*/,
                     float* out) {
  for (int lane = 0; lane < kRows; lane += kLanes) {
    const uint16_t* halves = static_cast<const uint16_t*>(panel.items) + lane;
    Floats sums[4] = {splat(0), splat(0), splat(0), splat(0)};
    int64_t k = 0;
    for (; k + 4 <= panel.length; k += 4) {
      prefetch(halves + k * kRows), prefetch(halves + (k + 2) * kRows);
      for (int i = 0; i < 4; ++i)
        sums[i] = times_plus(Load(halves + (k + i) * kRows), splat(row[k + i]), sums[i]);
    }
    for (; k < panel.length; ++k)
      sums[0] = times_plus(Load(halves + k * kRows), splat(row[k]), sums[0]);
    store(plus(plus(sums[0], sums[1]), plus(sums[2], sums[3])), out + lane);
  }
}

template <auto Load>
void expand_halves(const Panel& panel, float* out, int64_t stride) {
  for (int64_t k = 0; k < panel.length; ++k) {
    for (int lane = 0; lane < kRows; lane += kLanes)
      store(Load(static_cast<const uint16_t*>(panel.items) + k * kRows + lane),
            out + k * stride + lane);
  }
}

// A code is masked where it lies in its half of a word, and is so many bits too large.
template <int Bits>
constexpr int excess_bits(int64_t i) {
  return static_cast<int>(i % 2 * 8 + (Bits == 4 ? i % kRun / 4 * 4 : 0));
}

// Calls `use(i, code)` for the eight codes of one run, which decode.h lays out.
template <int Bits>
inline void for_each_code(const Panel& panel, uint64_t run, int lane, const auto& use) {
  constexpr int kHighBits = Bits % 4;
  const uint32_t* low = static_cast<const uint32_t*>(panel.items) + lane;
  prefetch(low + (Bits == 8 ? 2 * run : run) * kRows);
  if (Bits == 8) prefetch(low + (2 * run + 1) * kRows);
  Words words[2];
  for (int half = 0; half < 2; ++half)
    words[half] = load<Words>(low + (Bits == 8 ? 2 * run + half : run) * kRows);
  if constexpr (kHighBits > 0) {
    constexpr int kRuns = 4 / kHighBits;
    constexpr int kHigh = 0x10101010 * ((1 << kHighBits) - 1);
    prefetch(panel.high + run / kRuns * kRows);
    const Words high = down(load<Words>(panel.high + run / kRuns * kRows + lane),
                            static_cast<int>(run % kRuns) * kHighBits);
    words[0] = either(masked(words[0], 0x0f0f0f0f), masked(up(high, 4), kHigh));
    words[1] = either(masked(down(words[1], 4), 0x0f0f0f0f), masked(high, kHigh));
  }
  for (int i = 0; i < kRun; ++i) {
    const Words word = i % 4 < 2 ? words[i / 4] : down(words[i / 4], 16);
    use(i, to_floats(masked(word, (Bits == 4 ? 0xf : 0xff) << excess_bits<Bits>(i))));
  }
}

template <int Bits>
void prepare_for_codes(float* row, int64_t groups, int64_t group_size, float* group_sums) {
  for (int64_t group = 0; group < groups; ++group) {
    float sums[kRun] = {};
    for (int64_t k = 0; k < group_size; k += kRun, row += kRun) {
      for (int i = 0; i < kRun; ++i) {
        sums[i] += row[i];
        row[i] *= 1.F / static_cast<float>(1 << excess_bits<Bits>(i));
      }
    }
    group_sums[group] = 0;
    for (const float sum : sums) group_sums[group] += sum;
  }
}

// The step and the base are applied once, to the sum of a group.
template <int Bits>
void multiply_codes(const Panel& panel, const float* row, const float* group_sums, float* out) {
  const int64_t runs = panel.group_size / kRun;
  for (int lane = 0; lane < kRows; lane += kLanes) {
    Floats total = splat(0);
    for (int64_t group = 0; group * panel.group_size < panel.length; ++group) {
      Floats sums[4] = {splat(0), splat(0), splat(0), splat(0)};
      for (int64_t run = group * runs; run < (group + 1) * runs; ++run) {
        for_each_code<Bits>(panel, run, lane, [&](int i, Floats code) {
          sums[i % 4] = times_plus(code, splat(row[run * kRun + i]), sums[i % 4]);
        });
      }
      const float* lines = panel.lines + 2 * group * kRows + lane;
      prefetch(lines), prefetch(lines + kRows);
      total = times_plus(plus(plus(sums[0], sums[1]), plus(sums[2], sums[3])), load<Floats>(lines),
                         times_plus(splat(group_sums[group]), load<Floats>(lines + kRows), total));
    }
    store(total, out + lane);
  }
}

template <int Bits>
void expand_codes(const Panel& panel, float* out, int64_t stride) {
  const int64_t runs = panel.group_size / kRun;
  for (int64_t group = 0; group * panel.group_size < panel.length; ++group) {
    for (int lane = 0; lane < kRows; lane += kLanes) {
      const float* lines = panel.lines + 2 * group * kRows + lane;
      const auto step = load<Floats>(lines);
      const auto base = load<Floats>(lines + kRows);
      for (int64_t run = group * runs; run < (group + 1) * runs; ++run) {
        for_each_code<Bits>(panel, run, lane, [&](int i, Floats code) {
          const Floats unit = splat(1.F / static_cast<float>(1 << excess_bits<Bits>(i)));
          store(times_plus(times_plus(code, unit, splat(0)), step, base),
                out + (run * kRun + i) * stride + lane);
        });
      }
    }
  }
}

template <int Bits>
constexpr PanelLoops kCodeLoops{multiply_codes<Bits>, prepare_for_codes<Bits>, expand_codes<Bits>};

uint32_t bits_of(float x) { return load<uint32_t>(&x); }
float float_of(uint32_t bits) { return load<float>(&bits); }
float at_least(float x, float least) { return x > least ? x : least; }
float at_most(float x, float most) { return x < most ? x : most; }

// The nearest integer from 0 to `most`, with ties to the even one.
float nearest_code(float x, float most) {
  constexpr float kWithoutFraction = 0x1.8p23F;
  return (at_most(at_least(x, 0), most) + kWithoutFraction) - kWithoutFraction;
}

float as_bfloat16(float x) {
  const uint32_t bits = bits_of(x);
  return float_of((bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000);
}

struct Extremes {
  explicit Extremes(const Groups& groups) {
    for (int l = 0; l < kRows; ++l) low[l] = high[l] = groups.weights[l];
    for (int64_t i = 0; i < groups.size; ++i) {
      for (int l = 0; l < kRows; ++l) {
        const float x = groups.weights[i * kRows + l];
        low[l] = at_most(low[l], x);
        high[l] = at_least(high[l], x);
        squares[l] += x * x;
        poison[l] += x * 0;
      }
    }
  }

  float low[kRows];
  float high[kRows];
  float squares[kRows] = {};
  float poison[kRows] = {};  // NaN if a weight is not finite, and otherwise 0
};

void round_min_max(const Groups& groups) {
  constexpr uint32_t kNaN = 0x7fc00000;
  const auto most = static_cast<float>((1 << groups.code_bits) - 1);
  const Extremes extremes(groups);
  float base[kRows];
  float divisor[kRows];
  for (int l = 0; l < kRows; ++l) {
    base[l] = as_bfloat16(extremes.low[l]);
    const float range = extremes.high[l] - base[l];
    const float step = as_bfloat16(at_least(range, -range) / most);
    divisor[l] = at_least(step, 0x1p-126F);
    groups.scales[l] =
        extremes.poison[l] == 0 ? (bits_of(step) >> 16 & 0x7fff) | bits_of(base[l]) : kNaN;
  }
  for (int64_t i = 0; i < groups.size * kRows; i += kRows) {
    int codes[kRows];
    for (int l = 0; l < kRows; ++l)
      codes[l] =
          static_cast<int>(nearest_code((groups.weights[i + l] - base[l]) / divisor[l], most));
    for (int l = 0; l < kRows; ++l) groups.codes[i + l] = codes[l];
  }
}

// For each group: `weight = (code - zero) * step`.
struct Grids {
  float step[kRows];
  float zero[kRows];
};

// Searches for the grids with the least error. A weight counts by its square plus the mean square
// of its group: the large ones tend to meet large inputs, and must not be cut off.
class GridSearch {
 public:
  explicit GridSearch(const Groups& groups)
      : extremes(groups), groups_(groups), most_(static_cast<float>((1 << groups.code_bits) - 1)) {
    for (int l = 0; l < kRows; ++l) {
      low_[l] = at_most(extremes.low[l], 0);
      range_[l] = at_least(at_least(extremes.high[l], 0) - low_[l], float_of(kLeastStep));
      // Weights are taken over their range, so that no power of one overflows or vanishes.
      unit_[l] = 1 / range_[l];
      floor_[l] = at_least(
          extremes.squares[l] * unit_[l] * unit_[l] / static_cast<float>(groups.size), 1e-12F);
      least_error_[l] = 1e30F;
    }
    for_each_weight([&](int l, float x, float importance) {
      total_[l] += importance;
      mean_[l] += importance * x;
    });
    for (int l = 0; l < kRows; ++l) mean_[l] /= total_[l];
  }

  // Rounds to a grid with so many steps across the range, and fits the line to those codes.
  void try_steps(float steps) {
    float zero[kRows];
    float codes[kRows] = {};
    float squares[kRows] = {};
    float products[kRows] = {};
    for (int l = 0; l < kRows; ++l) zero[l] = (most_ - steps) / 2 - low_[l] * unit_[l] * steps;
    for_each_weight([&](int l, float x, float importance) {
      // Taken from the middle, so that the variance below keeps its digits.
      const float code = nearest_code(x * steps + zero[l], most_) - most_ / 2;
      codes[l] += importance * code;
      squares[l] += importance * code * code;
      products[l] += importance * code * (x - mean_[l]);
    });
    Grids grids;
    for (int l = 0; l < kRows; ++l) {
      const float mean_code = codes[l] / total_[l];
      const float spread = squares[l] - codes[l] * mean_code;
      const float slope = spread > total_[l] / 16 ? products[l] / spread : 1 / steps;
      const uint32_t bits = bits_of(
          at_most(at_least(slope * range_[l], float_of(kLeastStep)), float_of(kLargestStep)));
      grids.step[l] = float_of((bits + (1 << (kStepShift - 1))) >> kStepShift << kStepShift);
      const float exact_zero = mean_code + most_ / 2 - mean_[l] * range_[l] / grids.step[l];
      grids.zero[l] = nearest_code(exact_zero / zero_unit(), (1 << kZeroBits) - 1) * zero_unit();
    }
    keep_if_better(grids);
  }

  void store_best() const {
    float inverse[kRows];
    for (int l = 0; l < kRows; ++l) {
      inverse[l] = 1 / best_.step[l];
      groups_.scales[l] = (bits_of(best_.step[l]) - kLeastStep) >> (kStepShift - kZeroBits) |
                          static_cast<int>(best_.zero[l] / zero_unit());
    }
    for (int64_t i = 0; i < groups_.size * kRows; i += kRows) {
      int codes[kRows];
      for (int l = 0; l < kRows; ++l)
        codes[l] = static_cast<int>(
            nearest_code(groups_.weights[i + l] * inverse[l] + best_.zero[l], most_));
      for (int l = 0; l < kRows; ++l) groups_.codes[i + l] = codes[l];
    }
  }

  const Extremes extremes;

 private:
  float zero_unit() const { return (most_ + 1) / (1 << kZeroBits); }

  void for_each_weight(const auto& use) const {
    for (int64_t i = 0; i < groups_.size * kRows; i += kRows) {
      for (int l = 0; l < kRows; ++l) {
        const float x = groups_.weights[i + l] * unit_[l];
        use(l, x, x * x + floor_[l]);
      }
    }
  }

  void keep_if_better(const Grids& grids) {
    float steps[kRows];
    float errors[kRows] = {};
    for (int l = 0; l < kRows; ++l) steps[l] = range_[l] / grids.step[l];
    for_each_weight([&](int l, float x, float importance) {
      const float exact = x * steps[l] + grids.zero[l];
      const float miss = nearest_code(exact, most_) - exact;
      errors[l] += importance * miss * miss;
    });
    for (int l = 0; l < kRows; ++l) {
      const float error = errors[l] / (steps[l] * steps[l]);
      const bool is_better = error < least_error_[l];
      least_error_[l] = is_better ? error : least_error_[l];
      best_.step[l] = is_better ? grids.step[l] : best_.step[l];
      best_.zero[l] = is_better ? grids.zero[l] : best_.zero[l];
    }
  }

  Groups groups_;
  float most_;
  float low_[kRows];
  float range_[kRows];
  float unit_[kRows];
  float floor_[kRows];
  float total_[kRows] = {};
  float mean_[kRows] = {};
  float least_error_[kRows];
  Grids best_ = {};
};

bool round_fitted(const Groups& groups) {
  constexpr float kLargestWeight = 0x1p24F;
  GridSearch search(groups);
  const Extremes& extremes = search.extremes;
  for (int l = 0; l < kRows; ++l) {
    if (extremes.poison[l] != 0 || at_least(-extremes.low[l], extremes.high[l]) > kLargestWeight)
      return false;
  }
  const auto most = static_cast<float>((1 << groups.code_bits) - 1);
  const float apart = 0.116F * sqrtf(most);  // 3% of the range at 4 bits
  for (int i = -2; i <= 2; ++i) search.try_steps(most + apart * static_cast<float>(i));
  search.store_best();
  return true;
}

}  // namespace

extern const WeightLoops PUMICE_WEIGHT_LOOPS = {
    .float16 = {multiply_halves<load_float16>, nullptr, expand_halves<load_float16>},
    .bfloat16 = {multiply_halves<load_bfloat16>, nullptr, expand_halves<load_bfloat16>},
    .codes4 = kCodeLoops<4>,
    .codes5 = kCodeLoops<5>,
    .codes6 = kCodeLoops<6>,
    .codes8 = kCodeLoops<8>,
    .round_min_max = round_min_max,
    .round_fitted = round_fitted,
};

}  // namespace pumice::cpu
// NOLINTEND(modernize-avoid-c-arrays)
