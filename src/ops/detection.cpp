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

// The arguments of an op on regions. What is along one axis has the shape [regions, bins, 1].
struct Boxes {
  explicit Boxes(const Call& call)
      : call(call),
        input(of_rank(call.tensor("input"), 4, "input")),
        rois(widen(of_rank(call.tensor("rois"), 2, "rois"))) {
    require_equal(call.graph, rois.shape(1), 5,
                  "the columns of a region: its image and four corners");
  }

  // `axis` is 0 for rows and 1 for columns.
  Value corner(int axis, int which) const {
    return along(select(rois, 1, 2 - axis + 2 * which), 0, 3) * call.real("spatial_scale");
  }
  Expr bins(int axis) const { return call.size(axis == 0 ? "pooled_height" : "pooled_width"); }
  Value bin_numbers(int axis) const {
    return unsqueeze(count_up(call.graph, bins(axis), rois.dtype()), 1);
  }
  Value number(const Expr& size) const { return size_like(rois, size); }
  Value pixels(int axis) const { return number(input.shape(2 + axis)); }

  // The fields of prim::Regions, of which those at the end may be left out.
  Value spans(int axis, Values fields) const {
    fields.resize(prim::Regions::kSpanFields, number(0));
    for (Value& field : fields) field = broadcast_to(field, {rois.shape(0), bins(axis), 1});
    return concat(fields, 2);
  }

  // One field of both axes' spans, multiplied, for each bin.
  static Value in_plane(const std::array<Value, 2>& spans, int field) {
    return unsqueeze(slice(spans[0], 2, field, 1), 2) * unsqueeze(slice(spans[1], 2, field, 1), 1);
  }

  Value pooled(const prim::Regions& how, const std::array<Value, 2>& spans) const {
    const Expr each = how.is_by_position ? bins(0) * bins(1) : 1;
    call.graph.require(less(0, product(input.shape())) * equal(input.shape(1) % each, 0),
                       "pictures that are not empty, with as many channels for each bin");
    const Value picture = cast(slice(rois, 1, 0, 1), DType::Int32);
    const Value is_known = (picture >= 0) & (picture < size_like(picture, input.shape(0)));
    assert_all(is_known, "the picture of a region is out of range");
    const Value pictures = permute(cast(input, rois.dtype()), {0, 2, 3, 1});
    return add_node(how, {rois.dtype(), {rois.shape(0), bins(0), bins(1), input.shape(1) / each}},
                    {pictures, spans[0], spans[1], where(is_known, picture, 0)});
  }
  Value finish(Value bins) const { return permute(cast(bins, input.dtype()), {0, 3, 1, 2}); }

  const Call& call;
  Value input;
  Value rois;
};

Value sample_spans(const Boxes& boxes, int axis, bool is_aligned) {
  const Value start = boxes.corner(axis, 0) - (is_aligned ? 0.5 : 0);
  const Value side = boxes.corner(axis, 1) - (is_aligned ? 0.5 : 0) - start;
  const Value bin = (is_aligned ? side : maximum(side, 1)) / boxes.number(boxes.bins(axis));
  const Value origin = start + boxes.bin_numbers(axis) * bin;
  constexpr int64_t kMostRatio = 128;  // whose square is the work of one thread
  const int64_t ratio = boxes.call.integer("sampling_ratio");
  if (ratio > kMostRatio) fail("its sampling_ratio must be at most {}", kMostRatio);
  if (ratio > 0)
    return boxes.spans(axis,
                       {boxes.number(0), boxes.number(ratio), origin, bin, boxes.number(ratio)});
  // Samples are at least half a pixel apart, and only those near the picture are visited.
  const Value samples = where(bin > 0, ceil(bin), 0);
  const Value first = maximum(floor((-1 - origin) * samples / bin) - 1, 0);
  const Value end = minimum(ceil((boxes.pixels(axis) - origin) * samples / bin) + 1, samples);
  const Value count = where(end > first, minimum(end - first, 2 * boxes.pixels(axis) + 8), 0);
  return boxes.spans(axis, {first, count, origin, bin, samples});
}

Value align_regions(const Call& call, bool is_by_position) {
  const Boxes boxes(call);
  const bool is_aligned = is_by_position || call.flag("aligned");
  const std::array spans{sample_spans(boxes, 0, is_aligned), sample_spans(boxes, 1, is_aligned)};
  const Value total = boxes.pooled({prim::Regions::Kind::Samples, is_by_position}, spans);
  return boxes.finish(total / maximum(Boxes::in_plane(spans, 4), 1));
}

Value pixel_spans(const Boxes& boxes, int axis, bool is_by_position) {
  const auto nearest = [](Value x) { return copy_sign(floor(abs(x) + 0.5), x); };
  const Value start = nearest(boxes.corner(axis, 0));
  const Value side = maximum(nearest(boxes.corner(axis, 1)) - start + (is_by_position ? 0 : 1), 1);
  const Value bin = side / boxes.number(boxes.bins(axis));
  const auto edge = [&](Value offset) {
    return clamp(offset + start, 0, boxes.pixels(axis) - (is_by_position ? 1 : 0));
  };
  const Value first = edge(floor(boxes.bin_numbers(axis) * bin));
  const Value end = edge(ceil((boxes.bin_numbers(axis) + 1) * bin));
  return boxes.spans(axis, {first, where(end > first, end - first, 0)});
}

Value pool_regions(const Call& call, bool is_by_position) {
  using Kind = prim::Regions::Kind;
  const Boxes boxes(call);
  const std::array spans{pixel_spans(boxes, 0, is_by_position),
                         pixel_spans(boxes, 1, is_by_position)};
  const Value area = Boxes::in_plane(spans, 1);
  const Value pooled =
      boxes.pooled({is_by_position ? Kind::Sum : Kind::Max, is_by_position}, spans);
  return boxes.finish(where(area > 0, is_by_position ? pooled / area : pooled, 0));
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
      const int64_t value = call.integer(fmt::format("{}_{}", name, suffix));
      if (!std::in_range<uint16_t>(value)) fail("its {} must be from 0 to 65535", name);
      return value;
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
