// torchvision's operators.
#include <cmath>

#include "ops/functions.h"
#include "ops/table.h"

namespace pumice::ops {
namespace {

Value suppress_overlaps(const Call& call) {
  const Value boxes = widen(of_rank(call.tensor("dets"), 2, "boxes"));
  const Value scores = of_rank(call.tensor("scores"), 1, "scores");
  require_equal(call.graph, boxes.shape(1), 4, "the corners of a box");
  require_equal(call.graph, boxes.shape(0), scores.shape(0), "the numbers of boxes and of scores");
  // The largest float that is not above it gives a float the same answers.
  double threshold = call.real("iou_threshold");
  if (const auto near = static_cast<float>(threshold); boxes.dtype() == DType::Float32)
    threshold = near > threshold ? std::nextafter(near, -INFINITY) : near;
  const Value order = argsort(scores, 0, true);
  const Value is_kept =
      add_node(prim::Suppress{threshold}, {DType::Bool, scores.shape()}, {take(boxes, 0, order)});
  const Value kept = set_positions(is_kept);
  // torchvision tells the tracer that at least two boxes remain.
  if (!kept.shape(0).is_constant()) call.graph.idle_conditions.push_back(less(1, kept.shape(0)));
  return take(order, 0, kept);
}

// A number that the data decide and that is at least 1, as a size.
Expr most_of(Value counts) {
  constexpr int64_t kMost = 1 << 15;
  const Value most =
      reshape(reduce(ReduceOp::Max, where(is_nan(counts), 0, counts), all_axes(counts)), {});
  return measure(cast(clamp(most, 1, 2 * kMost), DType::Int32), 1, kMost);
}

// The pixels along one axis that each bin of each region reads, [regions, bins, taps], and their
// weights.
struct RegionTaps {
  Value pixels;
  Value weights;
};

struct Regions {
  explicit Regions(const Call& call)
      : call(call),
        input(of_rank(call.tensor("input"), 4, "input")),
        rois(widen(of_rank(call.tensor("rois"), 2, "rois"))) {
    require_equal(call.graph, rois.shape(1), 5,
                  "the columns of a region: its image and four corners");
  }

  // `axis` is 0 for rows and 1 for columns. These have the shape [regions, 1, 1] or [bins, 1].
  Value corner(int axis, int which) const {
    return along(select(rois, 1, 2 - axis + 2 * which), 0, 3) * call.real("spatial_scale");
  }
  Expr bins(int axis) const { return call.size(axis == 0 ? "pooled_height" : "pooled_width"); }
  Value bin_numbers(int axis) const {
    return unsqueeze(count_up(call.graph, bins(axis), rois.dtype()), 1);
  }
  Value number(const Expr& size) const { return size_like(rois, size); }

  // [regions, rows, columns, channels, row taps, column taps]. Channels follow pixels in a
  // convolution's result, so they come before the taps.
  Value spread(Value x, int axis) const {
    return reshape(x, axis == 0 ? Shape{x.shape(0), x.shape(1), 1, 1, x.shape(2), 1}
                                : Shape{x.shape(0), 1, x.shape(1), 1, 1, x.shape(2)});
  }
  // If `is_by_position`, each bin has channels of its own.
  Value read(const RegionTaps& rows, const RegionTaps& columns, bool is_by_position) const {
    const Expr channels = is_by_position ? input.shape(1) / (bins(0) * bins(1)) : input.shape(1);
    const Shape shape{rois.shape(0),          bins(0), bins(1), channels, rows.pixels.shape(2),
                      columns.pixels.shape(2)};
    const Coordinates at = axes_of(shape);
    const Expr channel = is_by_position ? (at[3] * bins(0) + at[1]) * bins(1) + at[2] : at[3];
    const Value images = along(cast(select(rois, 1, 0), DType::Int32), 0, 6);
    return widen(gather(input, shape, {{std::nullopt, channel, std::nullopt, std::nullopt}},
                        {images, spread(cast(rows.pixels, DType::Int32), 0),
                         spread(cast(columns.pixels, DType::Int32), 1)}));
  }
  Value finish(Value pooled) const {
    return permute(cast(squeeze(pooled, {4, 5}), input.dtype()), {0, 3, 1, 2});
  }

  const Call& call;
  Value input;
  Value rois;
};

// Each sample lies between two pixels, which are two taps.
RegionTaps sample_taps(const Regions& regions, int axis, bool is_aligned) {
  const Call& call = regions.call;
  const Value start = regions.corner(axis, 0) - (is_aligned ? 0.5 : 0);
  const Value side = regions.corner(axis, 1) - (is_aligned ? 0.5 : 0) - start;
  const Value bin = (is_aligned ? side : maximum(side, 1)) / regions.number(regions.bins(axis));
  const int64_t ratio = call.integer("sampling_ratio");
  const Value samples = ratio > 0 ? regions.number(ratio) : -floor(-bin);
  const Expr taps = 2 * (ratio > 0 ? ratio : most_of(samples));
  const Value sample = iota(call.graph, {taps}, Expr::index(0, taps) / 2, bin.dtype());
  const Value is_upper = iota(call.graph, {taps}, Expr::index(0, taps) % 2, DType::Bool);
  const Value last = regions.number(regions.input.shape(2 + axis) - 1);
  const Value place = start + regions.bin_numbers(axis) * bin + (sample + 0.5) * bin / samples;
  const Value counts = (sample < samples) & (place >= -1) & (place <= last + 1);
  const Value inside = where(counts, clamp(place, 0, last), 0);
  const Value rest = inside - floor(inside);
  return {where(is_upper, minimum(floor(inside) + 1, last), floor(inside)),
          where(counts, where(is_upper, rest, 1 - rest) / samples, 0)};
}

Value align_regions(const Call& call, bool is_by_position) {
  const Regions regions(call);
  const bool is_aligned = is_by_position || call.flag("aligned");
  const RegionTaps rows = sample_taps(regions, 0, is_aligned);
  const RegionTaps columns = sample_taps(regions, 1, is_aligned);
  const Value weights = regions.spread(rows.weights, 0) * regions.spread(columns.weights, 1);
  return regions.finish(sum(regions.read(rows, columns, is_by_position) * weights, {4, 5}));
}

// A tap past the end of its bin reads the last pixel again, and has a weight of 0.
RegionTaps pixel_taps(const Regions& regions, int axis, bool is_by_position) {
  const auto nearest = [](Value x) { return copy_sign(floor(abs(x) + 0.5), x); };
  const Value start = nearest(regions.corner(axis, 0));
  const Value side =
      maximum(nearest(regions.corner(axis, 1)) - start + (is_by_position ? 0 : 1), 1);
  const Value bin = side / regions.number(regions.bins(axis));
  const Value size = regions.number(regions.input.shape(2 + axis));
  const auto edge = [&](Value offset) {
    return clamp(offset + start, 0, is_by_position ? size - 1 : size);
  };
  const Value first = edge(floor(regions.bin_numbers(axis) * bin));
  const Value end = edge(-floor(-((regions.bin_numbers(axis) + 1) * bin)));
  const Value pixels = first + count_up(regions.call.graph, most_of(end - first), bin.dtype());
  return {where(first < end, minimum(pixels, end - 1), 0), cast(pixels < end, bin.dtype())};
}

Value pool_regions(const Call& call, bool is_by_position) {
  const Regions regions(call);
  const RegionTaps rows = pixel_taps(regions, 0, is_by_position);
  const RegionTaps columns = pixel_taps(regions, 1, is_by_position);
  const auto count = [&](const RegionTaps& taps, int axis) {
    return regions.spread(sum(taps.weights, {2}), axis);
  };
  const Value area = count(rows, 0) * count(columns, 1);
  const Value values = regions.read(rows, columns, is_by_position);
  constexpr double kLowest = std::numeric_limits<float>::lowest();
  const Value is_inside = regions.spread(rows.weights, 0) * regions.spread(columns.weights, 1) > 0;
  const Value pooled =
      is_by_position ? sum(where(is_inside, values, 0), {4, 5}) / area
                     : reduce(ReduceOp::Max, where(values > kLowest, values, kLowest), {4, 5});
  return regions.finish(where(area > 0, pooled, 0));
}

// The patches are sampled, and then multiplied as in any convolution.
Value deformable_convolution(const Call& call) {
  Graph& graph = call.graph;
  const Value x = of_rank(call.tensor("input"), 4, "input");
  const Value weight = of_rank(call.operand("weight", x.dtype()), 4, "weight");
  const Value offsets = widen(of_rank(call.tensor("offset"), 4, "offset"));
  const Expr groups = call.size("groups");
  const Expr sets = call.size("offset_groups");
  // [images, rows, columns, kernel rows, kernel columns, sets of offsets, channels of a set]
  const Shape places{
      x.shape(0), offsets.shape(2), offsets.shape(3), weight.shape(2), weight.shape(3), sets, 1};
  const Coordinates at = axes_of(places);
  const Expr tap = (at[5] * places[3] + at[3]) * places[4] + at[4];
  const auto position = [&](int axis, std::string_view suffix) {
    const auto setting = [&](std::string_view name) {
      return call.size(fmt::format("{}_{}", name, suffix));
    };
    const Expr plain =
        at[1 + axis] * setting("stride") - setting("pad") + at[3 + axis] * setting("dilation");
    return iota(graph, places, plain, offsets.dtype()) +
           reindex(offsets, places, {at[0], 2 * tap + axis, at[1], at[2]});
  };
  const std::array<Value, 2> centre{position(0, "h"), position(1, "w")};
  Shape shape = places;
  shape.back() = x.shape(1) / sets;
  const Expr channel = at[5] * shape.back() + axes_of(shape).back();
  std::optional<Value> patches;
  for (int corner = 0; corner < 4; ++corner) {
    Values pixels;
    Value share = call.flag("use_mask") ? reindex(call.operand("mask", offsets.dtype()), places,
                                                  {at[0], tap, at[1], at[2]})
                                        : full(graph, places, 1.0, offsets.dtype());
    for (int axis = 0; axis < 2; ++axis) {
      const Value pixel = floor(centre[axis]) + (corner >> axis & 1);
      const Value is_inside = (pixel >= 0) & (pixel < size_like(pixel, x.shape(2 + axis)));
      share = share * where(is_inside, 1 - abs(centre[axis] - pixel), 0);
      pixels.push_back(cast(where(is_inside, pixel, 0), DType::Int32));
    }
    const Value term =
        widen(gather(x, shape, {{at[0], channel, std::nullopt, std::nullopt}}, pixels)) * share;
    patches = patches ? *patches + term : term;
  }
  const Expr rows = product(part(shape, 0, 3));
  const Expr taps = places[3] * places[4];
  const Expr depth = taps * weight.shape(1);
  const Value by_group =
      permute(reshape(cast(patches.value(), x.dtype()), {rows, taps, groups, weight.shape(1)}),
              {2, 0, 1, 3});
  const Value filters =
      reshape(permute(weight, {0, 2, 3, 1}), {groups, weight.shape(0) / groups, depth});
  const Value products =
      transpose(matmul(reshape(by_group, {groups, rows, depth}), transposed(filters)), 0, 1);
  const Value result = reshape(products, joined(part(shape, 0, 3), Shape{weight.shape(0)})) +
                       call.operand("bias", x.dtype());
  return permute(result, {0, 3, 1, 2});
}

}  // namespace

void define_detection(Table& table) {
  using C = const Call&;
  const auto define = [&](std::string_view name, std::string_view extra, const Lowering& lower) {
    table.define(fmt::format(":torchvision.{}.default", name),
                 fmt::format("input rois spatial_scale pooled_height pooled_width {}", extra),
                 lower);
  };
  table.define(":torchvision.nms.default", "dets scores iou_threshold", suppress_overlaps);
  define("roi_align", "sampling_ratio aligned", [](C call) { return align_regions(call, false); });
  define("ps_roi_align", "sampling_ratio", [](C call) { return align_regions(call, true); });
  define("roi_pool", "", [](C call) { return pool_regions(call, false); });
  define("ps_roi_pool", "", [](C call) { return pool_regions(call, true); });
  table.define(":torchvision.deform_conv2d.default",
               "input weight offset mask bias stride_h stride_w pad_h pad_w dilation_h dilation_w "
               "groups offset_groups use_mask",
               deformable_convolution);
}

}  // namespace pumice::ops
