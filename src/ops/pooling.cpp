// Pooling is a reduction over a view of windows.
#include <algorithm>

#include "ops/functions.h"
#include "ops/table.h"

namespace pumice::ops {
namespace {

Window sliding_window(const Call& call, const Shape& image, int spatial) {
  if (std::ssize(image) <= spatial) fail("its input needs a channel axis");
  const Extents kernel = call.integers("kernel_size", spatial);
  Window window{{kernel.begin(), kernel.end()},
                call.integers("stride").empty() ? kernel : call.integers("stride", spatial),
                call.integers("padding", spatial),
                call.given("dilation") ? call.integers("dilation", spatial) : Extents(spatial, 1)};
  for (int i = 0; i < spatial; ++i) {
    if (std::min({kernel[i], window.stride[i], window.dilation[i]}) < 1 || window.padding[i] < 0) {
      fail("its kernel, stride and dilation must be positive");
    }
    const Expr length = image.end()[i - spatial] + window.padding[i];
    Expr slack = length + window.padding[i] - (window.size[i] - 1) * window.dilation[i] - 1;
    // A last, partial window counts if it starts inside the input.
    if (call.flag("ceil_mode")) slack = min(slack + window.stride[i] - 1, length - 1);
    call.graph.require(less(-1, slack), "an input no smaller than the kernel");
    window.positions.push_back(max(slack, 0) / window.stride[i] + 1);
  }
  return window;
}

Window sliding_window(const Call& call, int spatial) {
  return sliding_window(call, call.tensor("self").shape(), spatial);
}

Value reduce_windows(ReduceOp op, Value windows, int spatial) {
  const std::vector<int> axes = axis_range(windows.rank() - spatial, windows.rank());
  return squeeze(reduce(op, windows, axes), axes);
}

Value max_pool(const Call& call, int spatial) {
  const Value x = call.tensor("self");
  return reduce_windows(ReduceOp::Max, windows(x, sliding_window(call, spatial), lowest(x.dtype())),
                        spatial);
}

// Each element's position within its plane of `spatial` axes.
Value plane_positions(Value x, int spatial) {
  const Shape plane = part(x.shape(), x.rank() - spatial, x.rank());
  return iota(*x.graph, plane, flatten(axes_of(plane), plane), DType::Int32);
}

// Each maximum, and its position within its plane: the first, or the last NaN.
Values maxima_and_positions(Value x, int spatial,
                            const std::function<Value(Value, Number)>& windows_of) {
  const Value values = windows_of(x, lowest(x.dtype()));
  const Value largest = reduce_windows(ReduceOp::Max, values, spatial);
  const Value none = full(*x.graph, {}, highest(DType::Int32), DType::Int32);
  const Value candidates = windows_of(plane_positions(x, spatial), highest(DType::Int32));
  const Value matches =
      equals(values, reshape(largest, joined(largest.shape(), Shape(spatial, 1))));
  const Value rank = where(is_nan(values), -1 - candidates, where(matches, candidates, none));
  const Value best = reduce_windows(ReduceOp::Min, rank, spatial);
  return {largest, cast(where(best < 0, -1 - best, best), DType::Int64)};
}

Values max_pool_with_indices(const Call& call, int spatial) {
  const Window window = sliding_window(call, spatial);
  return maxima_and_positions(call.tensor("self"), spatial,
                              [&](Value x, Number fill) { return windows(x, window, fill); });
}

// Zeros of `shape`, with `updates` at `positions` within each plane of `spatial` axes. `spare`
// more positions follow each plane, and what is written there is dropped.
Value scatter_in_planes(const Shape& shape, int spatial, Value positions, Value updates,
                        std::optional<ReduceOp> combine, int spare = 0) {
  const int leading = static_cast<int>(shape.size()) - spatial;
  if (leading < 0 || updates.rank() < leading) fail("its tensors need {} spatial axes", spatial);
  const Shape batch = part(shape, 0, leading);
  const Expr area = product(part(shape, leading, leading + spatial));
  updates =
      broadcast_to(updates, broadcast_shapes(*updates.graph, updates.shape(), positions.shape()));
  const Coordinates own = axes_of(batch);
  IndirectMap target{{own.begin(), own.end()}};
  target.coordinates.emplace_back();
  const Value zeros = full(*updates.graph, joined(batch, Shape{area + spare}), {}, updates.dtype());
  return reshape(slice(scatter(zeros, updates, target, {positions}, combine), leading, 0, area),
                 shape);
}

Value max_unpool(const Call& call, int spatial) {
  const Value x = call.tensor("self");
  const Shape plane = call.sizes("output_size");
  if (x.rank() < spatial || std::ssize(plane) != spatial) fail("it needs {} output sizes", spatial);
  return scatter_in_planes(joined(part(x.shape(), 0, x.rank() - spatial), plane), spatial,
                           call.tensor("indices"), x, {});
}

// Of each window, as an expression of its position.
Expr divisor_of(const Call& call, const Window& window) {
  if (call.given("divisor_override")) return call.size("divisor_override");
  const int spatial = static_cast<int>(window.size.size());
  Expr count = 1;
  for (int i = 0; i < spatial; ++i) {
    const int64_t margin = call.flag("count_include_pad") ? window.padding[i] : 0;
    const Expr start = Expr::index(i, window.positions[i]) * window.stride[i] - window.padding[i];
    const Expr end = min(start + window.size[i], call.tensor("self").shape(i - spatial) + margin);
    count = count * (end - max(start, -margin));
  }
  return count;
}

Value average_pool(const Call& call, int spatial) {
  const Value x = widen(call.tensor("self"));
  const Window window = sliding_window(call, spatial);
  const Value total = reduce_windows(ReduceOp::Sum, windows(x, window), spatial);
  return cast(total / iota(call.graph, window.positions, divisor_of(call, window), x.dtype()),
              call.tensor("self").dtype());
}

struct AdaptiveWindows {
  Value values;
  Expr count;  // of the elements in each window
};

// Windows differ in length, so each is padded to the longest.
AdaptiveWindows adaptive_windows(Shape positions, int spatial, Value x, Number fill) {
  if (positions.size() == 1) positions.assign(spatial, Expr(positions[0]));
  const int leading = x.rank() - spatial;
  if (leading < 0 || std::ssize(positions) != spatial) fail("it needs {} output sizes", spatial);

  Shape shape = joined(part(x.shape(), 0, leading), positions);
  Coordinates source = axes_of(part(x.shape(), 0, leading));
  Expr valid = 1;
  Expr count = 1;
  for (int i = 0; i < spatial; ++i) {
    const Expr& length = x.shape(leading + i);
    const Expr window = Expr::index(leading + i, positions[i]);
    const Expr start = window * length / positions[i];
    const Expr extent = ceil_div((window + 1) * length, positions[i]) - start;
    shape.push_back(extent.indices() == 0 ? extent : ceil_div(length, positions[i]) + 1);
    const Expr step = Expr::index(leading + spatial + i, shape.back());
    source.push_back(start + step);
    valid = valid * less(step, extent);
    count = count * extent;
  }
  return {reindex(x, shape, source, valid, fill), count};
}

Value adaptive_average_pool(const Call& call, int spatial) {
  const Value x = widen(call.tensor("self"));
  const auto [values, count] = adaptive_windows(call.sizes("output_size"), spatial, x, {});
  const Value total = reduce_windows(ReduceOp::Sum, values, spatial);
  return cast(total / iota(call.graph, total.shape(), count, x.dtype()),
              call.tensor("self").dtype());
}

Values adaptive_max_pool(const Call& call, int spatial) {
  if (call.tensor("self").rank() <= spatial) fail("its input needs a channel axis");
  return maxima_and_positions(call.tensor("self"), spatial, [&](Value x, Number fill) {
    return adaptive_windows(call.sizes("output_size"), spatial, x, fill).values;
  });
}

// Shares the gradient of each average among the elements of its window.
Value average_pool_gradient(const Call& call, bool adaptive) {
  const Value x = call.tensor("self");
  const Value gradient = widen(of_rank(call.tensor("grad_output"), x.rank(), "gradient"));
  const Shape stops{gradient.shape(-2), gradient.shape(-1)};
  const Value own = plane_positions(x, 2);
  const auto [held, count] =
      adaptive ? adaptive_windows(stops, 2, own, int64_t{-1})
               : AdaptiveWindows{windows(own, sliding_window(call, 2), int64_t{-1}),
                                 divisor_of(call, sliding_window(call, 2))};
  const Value share = gradient / iota(call.graph, stops, count, gradient.dtype());
  const Value positions = where(held < 0, size_like(own, own.type().size()), held);
  return cast(
      scatter_in_planes(x.shape(), 2, positions, reshape(share, joined(share.shape(), Shape{1, 1})),
                        ReduceOp::Sum, 1),
      x.dtype());
}

// [..., C, H, W] to [..., C * window, positions].
Value image_to_columns(const Call& call) {
  const Value x = call.tensor("self");
  const Window window = sliding_window(call, 2);
  const int channel = x.rank() - 3;
  const std::vector<int> order =
      joined(axis_range(0, channel + 1), axis_range(channel + 3, channel + 5),
             axis_range(channel + 1, channel + 3));
  const Shape matrix{x.shape(channel) * product(window.size), product(window.positions)};
  return reshape(permute(windows(x, window), order), joined(part(x.shape(), 0, channel), matrix));
}

// The reverse, summing where windows overlap. Each element looks for the windows that hold it.
Value columns_to_image(const Call& call) {
  const Value x = call.tensor("self");
  const Shape plane = call.sizes("output_size");
  if (plane.size() != 2 || x.rank() < 2) fail("it needs a matrix and 2 output sizes");
  const Window window = sliding_window(call, joined(Shape{1}, plane), 2);
  const Shape channels =
      joined(part(x.shape(), 0, x.rank() - 2), Shape{x.shape(-2) / product(window.size)});
  const int leading = static_cast<int>(channels.size());
  // Without dilation, only every so many places in a window can fall on one element.
  const auto step = [&](int i) { return window.dilation[i] == 1 ? window.stride[i] : 1; };
  const Shape shape = joined(
      channels, plane, Shape{ceil_div(window.size[0], step(0)), ceil_div(window.size[1], step(1))});
  const Coordinates own = axes_of(shape);
  Coordinates source = part(own, 0, leading + 2);
  Expr valid = 1;
  for (int i = 0; i < 2; ++i) {
    const Expr padded = own[leading + i] + window.padding[i];
    const Expr place = source[leading + i] = padded % step(i) + own[leading + 2 + i] * step(i);
    const Expr start = padded - place * window.dilation[i];
    source.push_back(start / window.stride[i]);
    valid = valid * less(place, window.size[i]) * less(start % window.stride[i], 1) *
            within(source.back(), window.positions[i]);
  }
  const Value columns =
      reshape(is_half(x.dtype()) ? widen(x) : x, joined(channels, window.size, window.positions));
  return cast(reduce_windows(ReduceOp::Sum, reindex(columns, shape, source, valid), 2), x.dtype());
}

}  // namespace

void define_pooling(Table& table) {
  constexpr std::string_view kMax =
      "self kernel_size stride=[] padding=0 dilation=1 ceil_mode=False";
  for (int spatial = 1; spatial <= 3; ++spatial) {
    table.define(fmt::format("max_pool{}d", spatial), kMax,
                 [=](const Call& call) { return max_pool(call, spatial); });
    table.define(fmt::format("max_pool{}d_with_indices", spatial), kMax,
                 [=](const Call& call) { return max_pool_with_indices(call, spatial); });
    table.define(fmt::format("avg_pool{}d", spatial),
                 "self kernel_size stride=[] padding=0 ceil_mode=False count_include_pad=True "
                 "divisor_override=None",
                 [=](const Call& call) { return average_pool(call, spatial); });
    table.define(fmt::format("adaptive_avg_pool{}d", spatial) +
                     (spatial > 1 ? fmt::format(" _adaptive_avg_pool{}d", spatial) : ""),
                 "self output_size",
                 [=](const Call& call) { return adaptive_average_pool(call, spatial); });
    table.define(fmt::format("adaptive_max_pool{}d", spatial), "self output_size",
                 [=](const Call& call) { return adaptive_max_pool(call, spatial); });
  }
  for (const int spatial : {2, 3}) {
    table.define(fmt::format("max_unpool{}d", spatial),
                 "self indices output_size stride=[] padding=[]",
                 [=](const Call& call) { return max_unpool(call, spatial); });
  }
  table.define(
      "avg_pool2d_backward",
      "grad_output self kernel_size stride padding ceil_mode count_include_pad divisor_override",
      [](const Call& call) { return average_pool_gradient(call, false); });
  table.define("_adaptive_avg_pool2d_backward", "grad_output self",
               [](const Call& call) { return average_pool_gradient(call, true); });
  table.define("max_pool2d_with_indices_backward",
               "grad_output self kernel_size stride padding dilation ceil_mode indices",
               [](const Call& call) {
                 return scatter_in_planes(call.tensor("self").shape(), 2, call.tensor("indices"),
                                          call.tensor("grad_output"), ReduceOp::Sum);
               });
  table.define("im2col", "self kernel_size dilation padding stride", image_to_columns);
  table.define("col2im", "self output_size kernel_size dilation padding stride", columns_to_image);
}

}  // namespace pumice::ops
