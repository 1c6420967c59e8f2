// Norms of vectors and matrices, and the distances that they give.
#include <cmath>

#include "ops/functions.h"
#include "ops/linalg.h"
#include "ops/table.h"

namespace pumice::ops {
namespace {

double order_of(const Call& call) {
  return call.given("ord") && !call["ord"].as<std::string>() ? call.real("ord") : 2;
}

Value matrix_norm(const Call& call, Value x, const std::vector<int>& axes) {
  if (axes.size() != 2) fail("it needs two axes");
  const auto* name = call["ord"].as<std::string>();
  if (name && *name == "fro") return vector_norm(x, axes, 2);
  const double order = order_of(call);
  if (std::abs(order) != 1 && !std::isinf(order)) {
    std::vector<int> layout = all_axes(x);
    std::erase_if(layout, [&](int axis) { return axis == axes[0] || axis == axes[1]; });
    const Value values = singular_values(permute(x, joined(layout, axes)));
    ReduceOp op = order > 0 ? ReduceOp::Max : ReduceOp::Min;
    if (name || values.shape(-1) == 0) op = ReduceOp::Sum;  // 'nuc' is the other name
    Shape shape = x.shape();
    shape[axes[0]] = shape[axes[1]] = 1;
    return reshape(reduce(op, values, {values.rank() - 1}), shape);
  }
  const int summed = std::isinf(order) ? 1 : 0;
  const Value sums = sum(abs(x), {axes[summed]});
  if (sums.shape(axes[1 - summed]) == 0) return sum(sums, {axes[1 - summed]});
  return reduce(order > 0 ? ReduceOp::Max : ReduceOp::Min, sums, {axes[1 - summed]});
}

enum class Of : uint8_t { Vectors, Matrices, Either };

Lowering norm(Of kind) {
  return [kind](const Call& call) {
    const DType dtype = call.dtype("dtype", call.tensor("self").dtype());
    const Value x = widen(call.operand("self", dtype));
    std::vector<int> axes = reduced_axes(call, x.rank());
    if (kind == Of::Matrices && !call.given("dim")) axes = {wrap_axis(-2, x.rank()), x.rank() - 1};
    const bool of_matrices =
        kind == Of::Matrices || (kind == Of::Either && call.given("ord") && axes.size() == 2);
    const Value result =
        of_matrices ? matrix_norm(call, x, axes) : vector_norm(x, axes, order_of(call));
    return drop_reduced(call, cast(result, dtype), axes);
  };
}

// The norm along the last axis, which is dropped.
Value length_of(Value difference, double order) {
  const std::vector<int> last = axis_range(std::max(difference.rank() - 1, 0), difference.rank());
  return squeeze(vector_norm(difference, last, order), last);
}

Value distances(Value a, Value b, double order) {
  if (a.rank() < 2 || b.rank() < 2 || a.dtype() != b.dtype())
    fail("it needs matrices of one dtype");
  const Value difference = widen(unsqueeze(a, a.rank() - 1)) - widen(unsqueeze(b, b.rank() - 2));
  if (difference.shape(-1) == 0) order = 1;
  return cast(length_of(difference, order), a.dtype());
}

// The distances above the diagonal, row by row.
Value distances_within(const Call& call) {
  const Value x = of_rank(call.tensor("self"), 2, "input");
  const Expr rows = x.shape(0);
  const Expr pairs = rows * (rows - 1) / 2;
  const Value pair = count_up(call.graph, pairs, DType::Int32);
  const Value row = count_up(call.graph, rows, DType::Int32);
  const auto first_pair_of = [&](Value i) { return i * (size_like(i, 2 * rows - 1) - i) / 2; };
  const Value first = cast(search(first_pair_of(row), pair, true), DType::Int32) - 1;
  const Value second = pair - first_pair_of(first) + first + 1;
  const Value difference = widen(take(x, 0, first)) - widen(take(x, 0, second));
  return cast(length_of(difference, x.shape(1) == 0 ? 1 : call.real("p")), x.dtype());
}

Value difference_of(const Call& call) {
  const DType dtype = call.result_type({"x1", "x2"});
  return widen(call.operand("x1", dtype)) - widen(call.operand("x2", dtype));
}

Value cosine_similarity(const Call& call) {
  const DType dtype = call.result_type({"x1", "x2"});
  const Shape shape =
      broadcast_shapes(call.graph, call.tensor("x1").shape(), call.tensor("x2").shape());
  const std::vector<int> axes = call.axes("dim", static_cast<int>(shape.size()));
  const auto direction = [&](std::string_view name) {
    const Value x = broadcast_to(widen(call.operand(name, dtype)), shape);
    return x / maximum(vector_norm(x, axes, 2), call.real("eps"));
  };
  return cast(squeeze(sum(direction("x1") * direction("x2"), axes), axes), dtype);
}

// The norm of each slice along `axis`, or of the whole if there is no such axis.
Value slice_norms(Value x, int axis, double order) {
  std::vector<int> others = all_axes(x);
  std::erase(others, axis);
  return vector_norm(x, others, order);
}

}  // namespace

Value vector_norm(Value x, const std::vector<int>& axes, double order) {
  if (order == 2) return sqrt(sum(x * x, axes));
  if (order == 0) return sum(cast(~equals(x, 0), x.dtype()), axes);
  if (order < 0 || std::isinf(order)) assert_not_empty(x, axes);
  if (std::isinf(order)) return reduce(order > 0 ? ReduceOp::Max : ReduceOp::Min, abs(x), axes);
  return power(sum(power(abs(x), order), axes), 1 / order);
}

void define_norms(Table& table) {
  using C = const Call&;
  constexpr std::string_view kNorm = "self ord=None dim=None keepdim=False dtype=None";
  table.define(
      "linalg_vector_norm norm.Scalar norm.ScalarOpt_dtype norm.ScalarOpt_dim "
      "norm.ScalarOpt_dim_dtype",
      kNorm, norm(Of::Vectors));
  table.define("frobenius_norm.dim", "self dim keepdim=False", norm(Of::Vectors));
  table.define("linalg_norm linalg_norm.ord_str", kNorm, norm(Of::Either));
  table.define("linalg_matrix_norm linalg_matrix_norm.str_ord",
               "self ord='fro' dim=None keepdim=False dtype=None", norm(Of::Matrices));

  table.define("nuclear_norm", "self keepdim=False ord='nuc'", norm(Of::Matrices));
  table.define("nuclear_norm.dim", "self dim keepdim=False ord='nuc'", norm(Of::Matrices));

  table.define("dist", "x1 x2 p=2", [](C call) {
    return cast(length_of(flattened(difference_of(call)), call.real("p")),
                call.result_type({"x1", "x2"}));
  });
  table.define("pairwise_distance", "x1 x2 p=2 eps=1e-6 keepdim=False", [](C call) {
    const Value difference = difference_of(call) + call.real("eps");
    Value result = length_of(difference, call.real("p"));
    if (call.flag("keepdim") && difference.rank() > 0) result = unsqueeze(result, result.rank());
    return cast(result, floating(call.result_type({"x1", "x2"})));
  });
  table.define("cdist _cdist_forward", "x1 x2 p=2 compute_mode=None", [](C call) {
    return distances(call.tensor("x1"), call.tensor("x2"), call.real("p"));
  });
  table.define("_euclidean_dist", "x1 x2",
               [](C call) { return distances(call.tensor("x1"), call.tensor("x2"), 2); });
  table.define("pdist _pdist_forward", "self p=2", distances_within);
  table.define("cosine_similarity", "x1 x2 dim=1 eps=1e-8", cosine_similarity);

  table.define("renorm", "self p dim maxnorm", [](C call) {
    constexpr double kMargin = 1e-7;
    const Value x = widen(call.tensor("self"));
    const Value norms = slice_norms(x, call.axis("dim", x.rank()), call.real("p"));
    const double most = call.real("maxnorm");
    return cast(x * where(norms > most, most / (norms + kMargin), 1), call.tensor("self").dtype());
  });
  table.define("embedding_renorm", "self indices max_norm norm_type", [](C call) {
    const Value x = of_rank(call.tensor("self"), 2, "weight");
    const Value indices = flattened(call.tensor("indices"));
    const Value rows = widen(take(x, 0, indices));
    const Value norms = vector_norm(rows, {1}, call.real("norm_type"));
    const double most = call.real("max_norm");
    const Value scaled = cast(rows * where(norms > most, most / (norms + 1e-7), 1), x.dtype());
    return invoke(call.graph, "index_copy", {{x}, {int64_t{0}}, {indices}, {scaled}})[0];
  });
  table.define("_weight_norm _weight_norm_interface", "v g dim=0", [](C call) {
    const Value v = widen(call.tensor("v"));
    // Here -1 stands for the whole tensor.
    const Value norms =
        slice_norms(v, call.integer("dim") == -1 ? -1 : call.axis("dim", v.rank()), 2);
    return Values{cast(v * (call.operand("g", v.dtype()) / norms), call.tensor("v").dtype()),
                  norms};
  });
}

}  // namespace pumice::ops
