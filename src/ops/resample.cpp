// Interpolation and grid sampling: weighted sums of gathered elements.
#include <algorithm>
#include <cmath>

#include "ops/functions.h"
#include "ops/table.h"

namespace pumice::ops {
namespace {

enum class Filter : uint8_t { Nearest, NearestExact, Linear, Cubic, SmoothLinear, SmoothCubic };

// One of the positions that an output element reads along one axis.
struct Tap {
  Value position;  // a whole number, in a floating dtype
  Value weight;
  std::optional<Value> inside;  // where false, the element counts as zero
};
using Taps = std::vector<Tap>;

// Keys' kernel, for distances up to 1 and from 1 to 2.
Value cubic_near(Value d, double a) { return ((a + 2) * d - (a + 3)) * d * d + 1; }
Value cubic_far(Value d, double a) { return ((a * d - 5 * a) * d + 8 * a) * d - 4 * a; }

Taps taps_around(Value position, Filter filter) {
  constexpr double kSharpness = -0.75;
  const Value below = floor(position);
  const Value t = position - below;
  if (filter == Filter::Linear) return {{below, 1 - t}, {below + 1, t}};
  return {{below - 1, cubic_far(t + 1, kSharpness)},
          {below, cubic_near(t, kSharpness)},
          {below + 1, cubic_near(1 - t, kSharpness)},
          {below + 2, cubic_far(2 - t, kSharpness)}};
}

// The nearest position in range, even for NaN.
Value as_index(Value position, const Expr& length) {
  const Value last = size_like(position, length - 1);
  return cast(where(position > 0, minimum(position, last), 0), DType::Int32);
}

// Sums over every combination of one tap for each of the last axes of `x`.
Value weighted_sum(Value x, const Shape& shape, const std::vector<Taps>& taps,
                   const Values& indices = {}) {
  const int leading = x.rank() - static_cast<int>(taps.size());
  if (indices.size() == taps.size()) {
    const Coordinates own = axes_of(part(shape, 0, leading));
    IndirectMap source{{own.begin(), own.end()}};
    source.coordinates.resize(x.rank());
    return gather(x, shape, source, indices);
  }
  const Expr& length = x.shape(leading + static_cast<int>(indices.size()));
  std::optional<Value> total;
  for (const Tap& tap : taps[indices.size()]) {
    const Value index = as_index(tap.position, length);
    Value term = widen(weighted_sum(x, shape, taps, joined(indices, Values{index}))) * tap.weight;
    if (tap.inside) term = where(*tap.inside, term, 0);
    total = total ? *total + term : term;
  }
  if (!total) fail("internal error: an axis has no taps");
  return *total;
}

struct Resized {
  int axis;
  Expr length;
  std::optional<double> factor;
  Expr ignores_factor = 0;  // the condition on which PyTorch goes by the lengths all the same
};

Expr scaled_length(Graph& graph, const Expr& length, double factor) {
  constexpr int64_t kFinestStep = 1 << 10;
  if (!(factor > 0 && factor * static_cast<double>(length.hint()) < 0x1p31)) {
    fail("its scale factors must be positive, and give fewer than 2^31 elements");
  }
  if (length.is_constant())
    return static_cast<int64_t>(static_cast<double>(length.offset()) * factor);
  for (int64_t scale = 1; scale <= kFinestStep; scale *= 2) {
    if (factor * scale != std::floor(factor * scale)) continue;
    return length * static_cast<int64_t>(factor * scale) / scale;
  }
  // How the product rounds in float64 decides the length.
  const OnHost on_host(graph);
  return measure_integer(iota(graph, {}, length, DType::Float64) * factor,
                         static_cast<double>(length.hint()) * factor);
}

std::vector<Resized> resized_axes(const Call& call, int spatial) {
  const Value x = of_rank(call.tensor("input"), spatial + 2, "input");
  const auto* factors =
      call.given("scale_factors") ? call["scale_factors"].as<Bound::List>() : nullptr;
  const Shape sizes = call.given("output_size") ? call.sizes("output_size") : Shape();
  if ((factors ? std::ssize(*factors) : std::ssize(sizes)) != spatial) {
    fail("it needs {} sizes or scale factors", spatial);
  }
  std::vector<Resized> axes;
  for (int i = 0; i < spatial; ++i) {
    const std::string own_scale = fmt::format("scale{}", i);
    Resized resized{2 + i};
    if (factors) {
      const double factor =
          Call(call.graph, {{"scale factor", (*factors)[i]}}).real("scale factor");
      resized = {2 + i, scaled_length(call.graph, x.shape(2 + i), factor), factor};
    } else {
      resized.length = sizes[i];
      if (call.given(own_scale) && call.real(own_scale) > 0) resized.factor = call.real(own_scale);
    }
    call.graph.require(less(0, min(resized.length, x.shape(2 + i))), "sizes above zero");
    axes.push_back(resized);
  }
  return axes;
}

// How far the input moves for each step of the output. It is rounded as PyTorch rounds it, since
// that decides which element is nearest.
Value step_of(Value x, const Resized& to, bool align_corners, DType dtype) {
  dtype = promote(dtype, DType::Float32);
  const auto size = [&](const Expr& value) { return iota(*x.graph, {}, value, dtype); };
  const Expr& from = x.shape(to.axis);
  if (align_corners) return size((from - 1) * less(1, to.length)) / size(max(to.length - 1, 1));
  const Value ratio = size(from) / size(to.length);
  if (!to.factor || to.ignores_factor == 1) return ratio;
  const Value given = full(*x.graph, {}, 1 / *to.factor, dtype);
  if (to.ignores_factor == 0) return given;
  return where(iota(*x.graph, {}, to.ignores_factor, DType::Bool), ratio, given);
}

// The condition on which PyTorch's CPU copies whole pixels for the nearest modes. That kernel finds
// positions in float32, and for "nearest" ignores the factor of a length that stays or doubles.
Expr goes_by_pixels(const Call& call, const std::vector<Resized>& axes) {
  constexpr int64_t kFewChannels = 3;
  constexpr int64_t kSmallOutline = 128;
  if (axes.size() == 1) return 0;
  const Value x = call.tensor("input");
  const TracedTensor* traced = call["input"].traced;
  const bool channels_last = traced && std::ssize(traced->strides) == x.rank() &&
                             traced->strides[1] == 1 && traced->strides.back() == x.shape(1).hint();
  Expr has_many_channels = channels_last ? less(kFewChannels, x.shape(1)) : 0;
  if (axes.size() == 3) return has_many_channels;
  return max(has_many_channels, less(axes[0].length + axes[1].length, kSmallOutline + 1));
}

Value resize_nearest(Value x, const Resized& to, bool exact, const Expr& by_pixels) {
  // The reciprocals of these round up or not at all, so that integer division agrees.
  constexpr int64_t kLargestPlainFactor = 8;
  const Expr from = x.shape(to.axis);
  for (int64_t factor = 1; factor <= kLargestPlainFactor; ++factor) {
    const auto whole = static_cast<double>(factor);
    if (to.length == from * factor &&
        (to.ignores_factor == 1 || to.factor.value_or(whole) == whole)) {
      return remap_axis(x, to.axis, to.length, [&](const Expr& i) { return i / factor; });
    }
  }
  const auto positions = [&](DType dtype) {
    const Value step = step_of(x, to, false, dtype);
    const Value own = count_up(*x.graph, to.length, step.dtype());
    return cast((exact ? own + 0.5 : own) * step, DType::Float32);
  };
  Value position = positions(DType::Float32);
  if (x.dtype() == DType::Float64) {
    position =
        where(iota(*x.graph, {}, by_pixels, DType::Bool), position, positions(DType::Float64));
  }
  return take(x, to.axis, as_index(floor(position), from));
}

// With antialiasing the filter widens as the image shrinks, so the taps are an axis to sum over.
Value resize_smoothly(Value x, const Resized& to, bool cubic, bool align_corners) {
  constexpr double kSharpness = -0.5;
  const Expr from = x.shape(to.axis);
  if (from == to.length) return x;
  const int radius = cubic ? 2 : 1;
  const Expr count = 2 * radius * ceil_div(from, max(to.length - (align_corners ? 1 : 0), 1)) + 1;
  const Value step = step_of(x, to, align_corners, x.dtype());
  const Value width = maximum(step, 1);
  const Value centre = unsqueeze(count_up(*x.graph, to.length, x.dtype()) + 0.5, 1) * step;
  const Value position =
      maximum(floor(centre - radius * width + 0.5), 0) + count_up(*x.graph, count, x.dtype());
  const Value d = abs((position - centre + 0.5) / width);
  const Value inside = (d < radius) & (position < size_like(x, from));
  const Value curve =
      cubic ? where(d < 1, cubic_near(d, kSharpness), cubic_far(d, kSharpness)) : 1 - d;
  const Value weight = where(inside, curve, 0);
  const Value total = sum(weight, {1});
  const Shape shape = joined(weight.shape(), Shape(x.rank() - to.axis - 1, 1));
  const Value terms = take(x, to.axis, as_index(position, from)) *
                      reshape(where(equals(total, 0), 0, weight / total), shape);
  return squeeze(sum(where(reshape(inside, shape), terms, 0), {to.axis + 1}), {to.axis + 1});
}

Value interpolate(const Call& call, int spatial, Filter filter) {
  Value x = call.tensor("input");
  const DType dtype = x.dtype();
  std::vector<Resized> axes = resized_axes(call, spatial);
  const Expr by_pixels = goes_by_pixels(call, axes);
  for (Resized& to : axes) {
    const Expr& from = x.shape(to.axis);
    const Expr stays = equal(to.length, from);
    if (filter == Filter::Nearest) {
      to.ignores_factor = by_pixels * max(stays, equal(to.length, 2 * from));
    } else if (filter != Filter::NearestExact && filter != Filter::Cubic) {
      to.ignores_factor = stays;
    }
    if (to.factor && *to.factor == std::floor(*to.factor)) to.ignores_factor = 0;  // both agree
  }
  if (filter == Filter::Nearest || filter == Filter::NearestExact) {
    for (const Resized& to : axes)
      x = resize_nearest(x, to, filter == Filter::NearestExact, by_pixels);
    return x;
  }
  if (!is_floating(dtype)) fail("its input must be of a floating dtype, or its mode nearest");
  const bool align_corners = call.flag("align_corners");
  if (filter == Filter::SmoothLinear || filter == Filter::SmoothCubic) {
    x = widen(x);
    for (const Resized& to : axes) {
      x = resize_smoothly(x, to, filter == Filter::SmoothCubic, align_corners);
    }
    return cast(x, dtype);
  }
  Shape shape = x.shape();
  std::vector<Taps> taps;
  for (const Resized& to : axes) {
    shape[to.axis] = to.length;
    const Value step = step_of(x, to, align_corners, x.dtype());
    const Value own = along(count_up(call.graph, to.length, step.dtype()), to.axis, x.rank());
    if (filter == Filter::Linear && to.length == x.shape(to.axis)) {
      taps.push_back({{own, full_like(own, 1.0)}});
      continue;
    }
    const Value position = align_corners ? own * step : (own + 0.5) * step - 0.5;
    taps.push_back(taps_around(filter == Filter::Linear ? maximum(position, 0) : position, filter));
  }
  return cast(weighted_sum(x, shape, taps), dtype);
}

// The numbers are those of `grid_sampler`'s arguments.
enum class Sampling : uint8_t { Linear, Nearest, Cubic };
enum class Outside : uint8_t { Zeros, Border, Reflection };

Value bring_inside(Value position, const Expr& length, Outside outside, bool align_corners) {
  if (outside == Outside::Zeros) return position;
  if (outside == Outside::Reflection) {
    const double edge = align_corners ? 0 : -0.5;
    const Value span = size_like(position, max(length - (align_corners ? 1 : 0), 1));
    const Value phase = map(MapOp::Rem, abs(position - edge), 2 * span);
    position = where(phase < span, phase, 2 * span - phase) + edge;
  }
  return clamp(position, 0, size_like(position, length - 1));
}

Value grid_sample(const Call& call) {
  const Value x = call.tensor("input");
  const Value grid = widen(of_rank(call.tensor("grid"), x.rank(), "grid"));
  const int spatial = x.rank() - 2;
  if (spatial < 2 || spatial > 3 || grid.shape(-1) != spatial || !is_floating(x.dtype())) {
    fail("it needs a floating input of rank 4 or 5, and a grid of 2 or 3 coordinates to match");
  }
  for (const char* name : {"interpolation_mode", "padding_mode"}) {
    if (call.integer(name) < 0 || call.integer(name) > 2) fail("its {} must be 0, 1 or 2", name);
  }
  require_equal(call.graph, x.shape(0), grid.shape(0), "the batch sizes of its input and grid");
  const auto sampling = static_cast<Sampling>(call.integer("interpolation_mode"));
  const auto outside = static_cast<Outside>(call.integer("padding_mode"));
  const bool align_corners = call.flag("align_corners");

  std::vector<Taps> taps;
  for (int i = 0; i < spatial; ++i) {
    const Expr& length = x.shape(2 + i);
    call.graph.require(less(0, length), "an input that is not empty");
    const Value unit = cast(unsqueeze(select(grid, x.rank() - 1, spatial - 1 - i), 1),
                            promote(x.dtype(), DType::Float32)) +
                       1;
    Value position = align_corners ? unit * (0.5 * size_like(unit, length - 1))
                                   : unit * (0.5 * size_like(unit, length)) - 0.5;
    if (sampling != Sampling::Cubic)
      position = bring_inside(position, length, outside, align_corners);
    taps.push_back(
        sampling == Sampling::Nearest
            ? Taps{{map(MapOp::Round, position), full_like(position, 1.0)}}
            : taps_around(position, sampling == Sampling::Cubic ? Filter::Cubic : Filter::Linear));
    for (Tap& tap : taps.back()) {
      if (sampling == Sampling::Cubic) {
        tap.position = bring_inside(tap.position, length, outside, align_corners);
      }
      tap.inside = ~((tap.position < 0) | (tap.position >= size_like(unit, length)));
    }
  }
  const Shape shape = joined(part(x.shape(), 0, 2), part(grid.shape(), 1, x.rank() - 1));
  return cast(weighted_sum(x, shape, taps), x.dtype());
}

Value affine_grid(const Call& call) {
  const Value theta = widen(of_rank(call.tensor("theta"), 3, "theta"));
  const Shape size = call.sizes("size");
  const int spatial = static_cast<int>(size.size()) - 2;
  if (spatial < 2 || theta.shape(1) != spatial || theta.shape(2) != spatial + 1) {
    fail("its theta must be [N, 2, 3] for a size of 4 values, or [N, 3, 4] for 5");
  }
  const auto column = [&](int position) {
    return reshape(select(theta, 2, position),
                   joined(Shape{theta.shape(0)}, Shape(spatial, 1), Shape{spatial}));
  };
  Value grid = column(spatial);
  for (int i = 0; i < spatial; ++i) {
    const Expr& length = size[2 + i];
    const Expr span = call.flag("align_corners") ? max(length - 1, 1) : length;
    const Value centred =
        2 * count_up(call.graph, length, theta.dtype()) - size_like(theta, length - 1);
    grid = grid +
           along(centred / size_like(theta, span), 1 + i, spatial + 2) * column(spatial - 1 - i);
  }
  return cast(grid, call.tensor("theta").dtype());
}

}  // namespace

void define_resample(Table& table) {
  const auto define = [&](const std::string& name, int spatial, Filter filter) {
    const std::string leading = filter == Filter::Nearest || filter == Filter::NearestExact
                                    ? "input output_size"
                                    : "input output_size align_corners";
    const auto lower = [=](const Call& call) { return interpolate(call, spatial, filter); };
    table.define(name + ".vec", leading + " scale_factors", lower);
    table.define(name, leading + " scale0=None scale1=None scale2=None", lower);
  };
  for (int spatial = 1; spatial <= 3; ++spatial) {
    define(fmt::format("upsample_nearest{}d", spatial), spatial, Filter::Nearest);
    define(fmt::format("_upsample_nearest_exact{}d", spatial), spatial, Filter::NearestExact);
  }
  define("upsample_linear1d", 1, Filter::Linear);
  define("upsample_bilinear2d", 2, Filter::Linear);
  define("upsample_trilinear3d", 3, Filter::Linear);
  define("upsample_bicubic2d", 2, Filter::Cubic);
  define("_upsample_bilinear2d_aa", 2, Filter::SmoothLinear);
  define("_upsample_bicubic2d_aa", 2, Filter::SmoothCubic);

  table.define("grid_sampler grid_sampler_2d grid_sampler_3d",
               "input grid interpolation_mode padding_mode align_corners", grid_sample);
  table.define("affine_grid_generator", "theta size align_corners", affine_grid);
}

}  // namespace pumice::ops
