// Padding in every mode is a view.
#include "ops/functions.h"
#include "ops/table.h"

namespace pumice::ops {
namespace {

Value pad_from_self(Value x, int axis, const Expr& before, const Expr& after,
                    std::string_view mode) {
  const Expr length = x.shape(axis);
  const Expr widest = max(before, after);
  const Expr padded = length + before + after;
  if (mode == "reflect") {
    x.graph->require(less(widest, length), "padding smaller than its input");
    return remap_axis(x, axis, padded, [&](const Expr& position) {
      const Expr from_end = length - 1 - max(position - before, before - position);
      return max(length - 1 - max(from_end, -from_end), 0);
    });
  }
  if (mode == "replicate") {
    x.graph->require(less(0, length), "an input that is not empty");
    return remap_axis(x, axis, padded, [&](const Expr& position) {
      return min(max(position - before, 0), length - 1);
    });
  }
  if (mode != "circular") fail("its mode must be constant, reflect, replicate or circular");
  // Negative amounts crop first, and what is left wraps around.
  const Expr cropped = max(-before, 0);
  const Expr kept = length - cropped - max(-after, 0);
  x.graph->require(less(max(widest, 1), kept + 1), "padding that wraps around at most once");
  return remap_axis(x, axis, padded, [&](const Expr& position) {
    return (position - max(before, 0) + kept) % kept + cropped;
  });
}

Value padded(const Call& call, std::string_view mode) {
  Value x = call.tensor("self");
  const Shape amounts = call.sizes("pad");
  if (amounts.size() % 2 != 0 || std::ssize(amounts) > int64_t{2} * x.rank()) {
    fail("it needs two amounts for each padded axis");
  }
  const Number fill = call.given("value") ? rounded(call.number("value"), x.dtype()) : Number();
  for (size_t i = 0; i < amounts.size(); i += 2) {
    const int axis = x.rank() - 1 - static_cast<int>(i / 2);
    if (amounts[i] == 0 && amounts[i + 1] == 0) continue;
    x = mode == "constant" ? pad(x, axis, amounts[i], amounts[i + 1], fill)
                           : pad_from_self(x, axis, amounts[i], amounts[i + 1], mode);
  }
  return x;
}

}  // namespace

void define_padding(Table& table) {
  using C = const Call&;
  table.define("pad", "self pad mode='constant' value=None",
               [](C call) { return padded(call, call.text("mode")); });
  table.define("constant_pad_nd", "self pad value=0",
               [](C call) { return padded(call, "constant"); });
  table.define("reflection_pad1d reflection_pad2d reflection_pad3d", "self pad",
               [](C call) { return padded(call, "reflect"); });
  table.define("replication_pad1d replication_pad2d replication_pad3d", "self pad",
               [](C call) { return padded(call, "replicate"); });
  table.define("_pad_circular", "self pad", [](C call) { return padded(call, "circular"); });
}

}  // namespace pumice::ops
