// A short transform is a product with a table. A long one is a few of those (Cooley and Tukey), and
// one whose length has no small factors, or is dynamic, is a convolution made of them (Bluestein).
#include "ops/fourier.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numbers>

#include "ops/complex.h"
#include "ops/functions.h"
#include "ops/table.h"

namespace pumice::ops {
namespace {

// Up to here a table costs less than another pass over the data. The second bounds any table.
constexpr int64_t kUsualRadix = 64;
constexpr int64_t kLargestRadix = 260;

// The cosine of `steps` of a turn that has `period`, a multiple of 4. Its zeros are exact.
Value cosine_of(Value steps, const Expr& period, DType dtype) {
  // What is computed at load may as well be exact.
  const bool is_folded =
      steps.node().is_constant && steps.type().size().hint() <= kAlwaysFoldedElements;
  const DType wide = is_folded ? DType::Float64 : dtype;
  const Value turn = size_like(steps, period);
  const Value place = abs(map(MapOp::Rem, steps, turn));
  const Value from_quarter =
      cast(size_like(steps, period / 4) - minimum(place, turn - place), wide);
  return cast(sin(from_quarter * (2 * std::numbers::pi) / cast(turn, wide)), dtype);
}

// e^(2 pi i steps / period).
Parts root_of_unity(Value steps, const Expr& period, DType dtype) {
  return {cosine_of(4 * steps, 4 * period, dtype),
          cosine_of(4 * steps - size_like(steps, period), 4 * period, dtype)};
}

Value times(Value x, const Parts& factors) {
  if (x.shape(-1) == 2) return pairs_of(parts_of(x) * factors);
  x = squeeze(x, {x.rank() - 1});
  return pairs_of({x * factors.real, x * factors.imaginary});
}

// The functions from here to `fourier_transform` take and give [rows, N, parts].

Value by_table(Value x, const Transform& how) {
  const Shape shape{x.shape(1), x.shape(2), how.kept, how.gives_real ? 1 : 2};
  const Coordinates at = axes_of(shape);
  // An imaginary part is a quarter turn ahead as an input, and behind as a result.
  const Value steps = iota(
      *x.graph, shape, 4 * how.sign * at[0] * at[2] + (at[1] - at[3]) * how.length, DType::Int64);
  const Shape sides{shape[0] * shape[1], shape[2] * shape[3]};
  const Value table = reshape(cosine_of(steps, 4 * how.length, x.dtype()), sides);
  return reshape(matmul(reshape(x, {x.shape(0), sides[0]}), table, {.is_exact = true}),
                 {x.shape(0), shape[2], shape[3]});
}

// The product of `radices` is the length.
Value in_stages(Value x, const Transform& how, const Shape& radices) {
  if (radices.size() == 1) return by_table(x, how);
  const Shape later = part(radices, 1, static_cast<int>(radices.size()));
  const Expr rows = x.shape(0);
  const Expr& first = radices[0];
  const Expr rest = product(later);
  const auto runs_in = [](const Expr& count, const Expr& run, const Expr& most) {
    return count.is_constant() && run.is_constant() ? ceil_div(count, run) : most;
  };
  const Expr filled = runs_in(x.shape(1), rest, first);
  x = reshape(pad(x, 1, 0, filled * rest - x.shape(1)), {rows, filled, rest, x.shape(2)});
  x = by_table(reshape(transpose(x, 1, 2), {rows * rest, filled, x.shape(3)}),
               {first, how.sign, first});
  const Shape plane{first, rest};
  const Value steps = iota(*x.graph, plane, how.sign * product(axes_of(plane)), DType::Int64);
  x = times(transpose(reshape(x, {rows, rest, first, 2}), 1, 2),
            root_of_unity(steps, how.length, x.dtype()));
  const Expr kept = runs_in(how.kept, first, rest);
  x = in_stages(reshape(x, {rows * first, rest, 2}), {rest, how.sign, kept, how.gives_real}, later);
  x = transpose(reshape(x, {rows, first, kept, x.shape(2)}), 1, 2);
  return slice(reshape(x, {rows, kept * first, x.shape(3)}), 1, 0, how.kept);
}

// As even as they can be. None if a prime factor is too large.
std::optional<Shape> radices_of(int64_t length) {
  Shape radices;
  while (length > kUsualRadix) {
    const auto size = static_cast<double>(length);
    const double ideal = std::log(size) / std::ceil(std::log(size) / std::log(kUsualRadix) - 1e-9);
    const auto distance = [&](int64_t radix) {
      return std::abs(std::log(static_cast<double>(radix)) - ideal);
    };
    int64_t best = 0;
    for (int64_t radix = 2; radix <= kLargestRadix; ++radix) {
      if (length % radix == 0 && (best == 0 || distance(radix) < distance(best))) best = radix;
    }
    if (best == 0) return std::nullopt;
    radices.emplace_back(best);
    length /= best;
  }
  if (length > 1 || radices.empty()) radices.emplace_back(length);
  return radices;
}

// Radices whose product is at least `length`. A dynamic one has a fixed number, which grow with it.
Shape radices_above(Graph& graph, const Expr& length) {
  if (length.is_constant()) {
    const auto eighth = static_cast<int64_t>(std::bit_ceil<uint64_t>(length.offset()) / 8);
    return radices_of(round_up(length.offset(), std::max<int64_t>(eighth, 1))).value();
  }
  const int stages = length.max() <= kUsualRadix * kUsualRadix * kUsualRadix ? 3 : 4;
  const auto radix_for = [&](int64_t size) {
    return static_cast<int64_t>(std::pow(
               static_cast<double>(std::min<int64_t>(size, INT32_MAX)) + 0.5, 1.0 / stages)) +
           1;
  };
  const OnHost on_host(graph);
  const Value root = power(iota(graph, {}, length, DType::Float64) + 0.5, 1.0 / stages);
  return Shape(stages, measure(cast(root, DType::Int64) + 1, 1, radix_for(length.max()),
                               radix_for(length.hint())));
}

// j k = (j^2 + k^2 - (k - j)^2) / 2, so the transform is a convolution with a chirp.
Value by_convolution(Value x, const Transform& how) {
  Graph& graph = *x.graph;
  const DType dtype = x.dtype();
  const auto chirp = [&](Value at, int sign) {
    return root_of_unity(at * at * sign, 2 * how.length, dtype);
  };
  const auto first = [&](const Expr& count) { return count_up(graph, count, DType::Int64); };
  const Shape radices = radices_above(graph, x.shape(1) + how.kept - 1);
  const Expr size = product(radices);
  const Transform forwards{size, -1, size};
  const Value own = first(size);
  const Value lags = where(own < size_like(own, how.kept), own, own - size_like(own, size));
  const Value filter = in_stages(unsqueeze(pairs_of(chirp(lags, -how.sign)), 0), forwards, radices);
  x = in_stages(times(x, chirp(first(x.shape(1)), how.sign)), forwards, radices);
  x = in_stages(times(x, parts_of(filter / size_like(filter, size))), {size, 1, how.kept}, radices);
  return slice(times(x, chirp(first(how.kept), how.sign)), 2, 0, how.gives_real ? 1 : 2);
}

// How PyTorch scales a transform of `size` points: not at all, by its root, or by all of it.
enum class Scaling : uint8_t { None, Root, Size };

struct Spectrum {
  enum class Kind : uint8_t { Whole, ToHalf, FromHalf };
  Kind kind;
  int sign;
};

// The last of `axes` is the one that has only half its spectrum.
Value transform_axes(Value x, std::vector<int> axes, Shape lengths, Spectrum what,
                     Scaling scaling) {
  const int last = x.rank() - 2;
  const auto along_axis = [&](size_t i, const std::function<Value(Value, const Expr&)>& transform) {
    x.graph->require(less(0, lengths[i]), "at least one point to transform");
    x = move_axis(transform(move_axis(x, axes[i], last), lengths[i]), last, axes[i]);
  };
  const size_t whole = axes.size() - (what.kind == Spectrum::Kind::Whole ? 0 : 1);
  if (what.kind == Spectrum::Kind::ToHalf)
    along_axis(whole, [&](Value own, const Expr& n) { return half_spectrum(own, n, what.sign); });
  for (size_t i = whole; i-- > 0;)
    along_axis(i,
               [&](Value own, const Expr& n) { return fourier_transform(own, {n, what.sign, n}); });
  if (what.kind == Spectrum::Kind::FromHalf) {
    along_axis(whole,
               [&](Value own, const Expr& n) { return from_half_spectrum(own, n, what.sign); });
    x = squeeze(x, {last + 1});
  } else if (x.shape(-1) == 1) {
    x = pad(x, last + 1, 0, 1);  // There was no axis to transform.
  }
  const Value size = size_like(x, product(lengths));
  if (scaling == Scaling::None) return axes.empty() ? copy(x) : x;
  return x * (1 / (scaling == Scaling::Root ? sqrt(size) : size));
}

// `dimensions` is 1, 2, or 0 for any number.
Value public_transform(const Call& call, Spectrum what, int dimensions, bool is_inverse) {
  const Value x = with_parts_axis(call, "self");
  const int rank = x.rank() - 1;
  Shape lengths = call.given("s") ? call.sizes("s") : Shape();
  const int count =
      call.given("s") ? static_cast<int>(lengths.size()) : (dimensions == 0 ? rank : dimensions);
  const std::vector<int> axes =
      call.given("dim") ? call.axes("dim", rank) : axis_range(rank - count, rank);
  if (count > rank || (call.given("s") && lengths.size() != axes.size()) ||
      (axes.empty() && what.kind != Spectrum::Kind::Whole))
    fail("its sizes and axes do not match its input");
  lengths.resize(axes.size(), -1);
  for (size_t i = 0; i < axes.size(); ++i) {
    if (lengths[i] != -1) continue;
    const bool is_half_now = what.kind == Spectrum::Kind::FromHalf && i + 1 == axes.size();
    lengths[i] = is_half_now ? 2 * (x.shape(axes[i]) - 1) : x.shape(axes[i]);
  }
  const std::string norm = call.given("norm") ? call.text("norm") : "backward";
  const bool scales = (norm == "backward") == is_inverse;
  return transform_axes(x, axes, lengths, what,
                        norm == "ortho" ? Scaling::Root : (scales ? Scaling::Size : Scaling::None));
}

Value private_transform(const Call& call, Spectrum what) {
  const Value x = with_parts_axis(call, "self");
  const std::vector<int> axes = call.axes("dim", x.rank() - 1);
  Shape lengths;
  for (const int axis : axes) lengths.push_back(x.shape(axis));
  if (axes.empty() && what.kind != Spectrum::Kind::Whole) fail("it needs an axis");
  if (what.kind == Spectrum::Kind::FromHalf) lengths.back() = call.size("last_dim_size");
  return transform_axes(x, axes, lengths, what,
                        static_cast<Scaling>(call.integer("normalization")));
}

Value frequencies(const Call& call, bool is_half_of_them) {
  const Expr n = call.size("n");
  const DType dtype = call.dtype("dtype", DType::Float32);
  const Expr count = is_half_of_them ? n / 2 + 1 : n;
  const Expr own = Expr::index(0, count);
  const Value cycles =
      widen(iota(call.graph, {count}, is_half_of_them ? own : own - less(n - 1, 2 * own) * n,
                 promote(dtype, DType::Float32)));
  return cast(cycles / (size_like(cycles, n) * call.operand("d", cycles.dtype())), dtype);
}

}  // namespace

Value fourier_transform(Value x, const Transform& how) {
  const int axis = x.rank() - 2;
  const Shape leading = part(x.shape(), 0, axis);
  x = slice(x, axis, 0, min(x.shape(axis), how.length));
  x = reshape(x, {product(leading), x.shape(-2), x.shape(-1)});
  // A real input or result halves a table, and half a spectrum halves it again.
  const double table = static_cast<double>(x.shape(1).max()) *
                       static_cast<double>(x.shape(2).max()) * static_cast<double>(how.kept.max()) *
                       (how.gives_real ? 1 : 2);
  std::optional<Shape> radices;
  if (how.length.is_constant()) radices = radices_of(how.length.offset());
  const double most = radices ? 2.0 * kLargestRadix * static_cast<double>(how.length.max())
                              : 4.0 * kLargestRadix * kLargestRadix;
  if (table <= most) radices = Shape{how.length};
  x = radices ? in_stages(x, how, *radices) : by_convolution(x, how);
  return reshape(x, joined(leading, Shape{how.kept, x.shape(2)}));
}

Value half_spectrum(Value x, const Expr& length, int sign) {
  const Value pairs = fourier_transform(x, {length, sign, length / 2 + 1});
  // The ends are real, and the sign of a rounding error there would decide an angle.
  const Coordinates at = axes_of(pairs.shape());
  const Expr is_end = max(equal(at.end()[-2], 0), equal(2 * at.end()[-2], length));
  return where(iota(*x.graph, pairs.shape(), is_end * at.back(), DType::Bool), 0, pairs);
}

// The other half is the conjugate of this, so it doubles the real part of all but the ends.
Value from_half_spectrum(Value x, const Expr& length, int sign) {
  const Expr count = min(x.shape(-2), length / 2 + 1);
  const Expr own = Expr::index(0, count);
  const Value weights =
      iota(*x.graph, {count, 1}, 2 - max(equal(own, 0), equal(2 * own, length)), x.dtype());
  return fourier_transform(slice(x, x.rank() - 2, 0, count) * weights,
                           {length, sign, length, true});
}

void define_fourier(Table& table) {
  using C = const Call&;
  using enum Spectrum::Kind;
  for (const auto& [name, what] : {std::pair{"fft", Spectrum{Whole, -1}},
                                   {"ifft", {Whole, 1}},
                                   {"rfft", {ToHalf, -1}},
                                   {"irfft", {FromHalf, 1}},
                                   {"hfft", {FromHalf, -1}},
                                   {"ihfft", {ToHalf, 1}}}) {
    for (const auto& [suffix, dimensions] : {std::pair{"", 1}, {"2", 2}, {"n", 0}}) {
      table.define_complex(fmt::format("fft_{}{}", name, suffix), "self s=None dim=None norm=None",
                           [what, dimensions](C call) {
                             return public_transform(call, what, dimensions, what.sign > 0);
                           });
    }
  }
  table.define_complex("_fft_c2c", "self dim normalization forward", [](C call) {
    return private_transform(call, {Whole, call.flag("forward") ? -1 : 1});
  });
  table.define_complex("_fft_r2c", "self dim normalization onesided", [](C call) {
    return private_transform(call, {call.flag("onesided") ? ToHalf : Whole, -1});
  });
  table.define_complex("_fft_c2r", "self dim normalization last_dim_size",
                       [](C call) { return private_transform(call, {FromHalf, 1}); });
  constexpr std::string_view kFrequencies =
      "n d=1.0 dtype=None layout=None device=None pin_memory=None";
  table.define("fft_fftfreq", kFrequencies, [](C call) { return frequencies(call, false); });
  table.define("fft_rfftfreq", kFrequencies, [](C call) { return frequencies(call, true); });
}

}  // namespace pumice::ops
