// With `a` and `b` as signed bytes, the sum of `(a - zero) * s * b * t` is that of `a * b`, less
// `zero` times that of `b`, and times `s * t`. The sum of `b` is known at load.
#include <cmath>

#include "compiler/passes/affine.h"
#include "compiler/passes/passes.h"
#include "compiler/passes/premises.h"
#include "compiler/passes/rewrite.h"
#include "kernels/products/matrix_units.h"

namespace pumice::passes {
namespace {

constexpr int kByteMiddle = 128;

// An operand with its depth last. All but the bytes have a depth of 1.
struct ByteOperand {
  Value bytes;
  std::optional<Value> zero;  // int32
  Values factors;
};

// Before any view, so that each element is converted once, by the kernel that makes it.
Value as_signed(Value x) {
  const auto* view = x.node().as<prim::View>();
  if (!view) return cast(cast(x, DType::Int32) - kByteMiddle, DType::Int8);
  prim::View moved = *view;
  moved.fill = std::get<int64_t>(view->fill) - kByteMiddle;
  return add_node(moved, {DType::Int8, x.shape()}, {as_signed(x.input(0))});
}

std::optional<ByteOperand> find_bytes(Value x) {
  const std::optional<Affine> affine = find_affine(x);
  if (!affine || affine->bits < 8) return std::nullopt;
  const int64_t depth = x.shape(-1).offset();
  ByteOperand found{affine->integers};
  for (const Value factor : affine->factors) {
    const std::optional<Value> own = for_each_group(factor, depth);
    if (!own) return std::nullopt;
    found.factors.push_back(*own);
  }
  if (!affine->zero.empty()) {
    found.zero = has_whole_values(affine->zero[0])
                     ? for_each_group(affine->zero[0], depth, DType::Int32)
                     : std::nullopt;
    if (!found.zero) return std::nullopt;
  }
  if (found.bytes.dtype() == DType::UInt8) {
    found.bytes = as_signed(found.bytes);
    found.zero =
        found.zero.value_or(full(*x.graph, Shape(x.rank(), 1), {}, DType::Int32)) - kByteMiddle;
  }
  return found;
}

// Nothing, if it is not known at load.
std::optional<double> largest_in(Value x) {
  if (!x.node().is_constant) x = without_repeats(x);
  if (!x.node().is_constant) return std::nullopt;
  const Value largest =
      reduce(ReduceOp::Max, abs(cast(x, DType::Float32)), axis_range(0, x.rank()));
  return number_of(*x.graph, largest.id, x.graph->premises);
}

Value product_of_bytes(const ByteOperand& a, const ByteOperand& b, DType dtype) {
  const int last = b.bytes.rank() - 1;
  const auto across = [&](Value x) { return transpose(x, last - 1, last); };
  const Value columns = b.bytes.node().is_constant ? packed(b.bytes) : b.bytes;
  Value sums = matmul(a.bytes, across(columns), {.widens = true});
  if (a.zero) {
    // Integers are exact, unless the zero point lies far from the bytes.
    if (is_floating(dtype) && largest_in(*a.zero).value_or(INFINITY) > 2 * kByteMiddle)
      sums = cast(sums, DType::Float32);
    const Value totals = reduce(ReduceOp::Sum, cast(b.bytes, DType::Int32), {last});
    sums = sums - cast(*a.zero, sums.dtype()) * across(cast(totals, sums.dtype()));
  }
  if (!is_floating(dtype)) return sums;
  Value result = cast(sums, DType::Float32);
  for (const Value factor : b.factors) result = result * across(factor);
  for (const Value factor : a.factors) result = result * factor;
  return cast(result, dtype);
}

}  // namespace

Graph use_integer_products(const Graph& graph, const Features& features, const Settings& settings) {
  constexpr int64_t kShallowest = 8;
  constexpr int64_t kDeepest = 1 << 15;  // whose sum fits 32 bits
  return rewrite(graph, [&](const Site& site) {
    const auto* product = site.node.as<prim::Matmul>();
    if (!product || product->widens || !site.node.computes()) return site.unchanged();
    const DType dtype = site.node.type.dtype;
    const Expr& depth = site.inputs[0].shape(-1);
    // Floats are faster on the matrix units, and the CPU has its panels.
    const bool beats_floats =
        site.on_gpu() && features.integer_dot && is_floating(dtype) && depth.max() <= kDeepest &&
        !has_matrix_units_for(settings.rounds(site.node) ? settings.half_dtype : dtype, features);
    if (!depth.is_constant() || depth.offset() < kShallowest ||
        (dtype != DType::Int32 && !beats_floats))
      return site.unchanged();
    const int last = site.node.type.rank() - 1;
    const std::optional<ByteOperand> a = find_bytes(site.inputs[0]);
    const auto b = a ? find_bytes(transpose(site.inputs[1], last - 1, last)) : std::nullopt;
    // Another zero point would need the sum of each row of the first operand too.
    const bool is_symmetric = b && (!b->zero || largest_in(*b->zero) == 0);
    return is_symmetric ? product_of_bytes(*a, *b, dtype) : site.unchanged();
  });
}

}  // namespace pumice::passes
