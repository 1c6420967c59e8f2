// Pooling is a reduction over a view of windows.
#include <algorithm>

#include "ops/functions.h"
#include "ops/table.h"

namespace pumice::ops {
namespace {

Window sliding_window(const Call& call, int spatial) {
  const Value x = call.tensor("self");
  if (x.rank() <= spatial) fail("its input needs a channel axis");
  const Extents kernel = call.integers("kernel_size", spatial);
  Window window{{kernel.begin(), kernel.end()},
                call.integers("stride").empty() ? kernel : call.integers("stride", spatial),
                call.integers("padding", spatial),
                call.given("dilation") ? call.integers("dilation", spatial) : Extents(spatial, 1)};
  for (int i = 0; i < spatial; ++i) {
    if (std::min({kernel[i], window.stride[i], window.dilation[i]}) < 1 || window.padding[i] < 0) {
      fail("its kernel, stride and dilation must be positive");
    }
    const Expr length = x.shape(i - spatial) + window.padding[i];
    Expr slack = length + window.padding[i] - (window.size[i] - 1) * window.dilation[i] - 1;
    // A last, partial window counts if it starts inside the input.
    if (call.flag("ceil_mode")) slack = min(slack + window.stride[i] - 1, length - 1);
    call.graph.require(less(-1, slack), "an input no smaller than the kernel");
    window.positions.push_back(max(slack, 0) / window.stride[i] + 1);
  }
  return window;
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

// The position of each maximum within its plane: the first, or the last NaN.
Values max_pool_with_indices(const Call& call, int spatial) {
  const Value x = call.tensor("self");
  const Window window = sliding_window(call, spatial);
  const Shape plane = part(x.shape(), x.rank() - spatial, x.rank());
  const Value position = iota(call.graph, plane, flatten(axes_of(plane), plane), DType::Int32);
  const Value values = windows(x, window, lowest(x.dtype()));
  const Value largest = max_pool(call, spatial);
  const Value none = full(call.graph, {}, highest(DType::Int32), DType::Int32);
  const Value candidates = windows(position, window, highest(DType::Int32));
  const Value matches =
      equals(values, reshape(largest, joined(largest.shape(), Shape(spatial, 1))));
  const Value rank = where(is_nan(values), -1 - candidates, where(matches, candidates, none));
  const Value best = reduce_windows(ReduceOp::Min, rank, spatial);
  return {largest, cast(where(best < 0, -1 - best, best), DType::Int64)};
}

Value average_pool(const Call& call, int spatial) {
  const Value x = widen(call.tensor("self"));
  const Window window = sliding_window(call, spatial);
  Expr count = 1;
  for (int i = 0; i < spatial; ++i) {
    const int64_t margin = call.flag("count_include_pad") ? window.padding[i] : 0;
    const Expr start = Expr::index(i, window.positions[i]) * window.stride[i] - window.padding[i];
    count =
        count * (min(start + window.size[i], x.shape(i - spatial) + margin) - max(start, -margin));
  }
  if (call.given("divisor_override")) count = call.size("divisor_override");
  const Value total = reduce_windows(ReduceOp::Sum, windows(x, window), spatial);
  return cast(total / iota(call.graph, window.positions, count, x.dtype()),
              call.tensor("self").dtype());
}

// Windows differ in length, so each is padded to the longest.
Value adaptive_average_pool(const Call& call, int spatial) {
  const Value x = widen(call.tensor("self"));
  Shape positions = call.sizes("output_size");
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
  const Value total = reduce_windows(ReduceOp::Sum, reindex(x, shape, source, valid), spatial);
  return cast(total / iota(call.graph, total.shape(), count, x.dtype()),
              call.tensor("self").dtype());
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
  }
}

}  // namespace pumice::ops
