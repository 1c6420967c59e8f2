// Inverses, solutions and determinants, by elimination.
#include "ops/complex.h"
#include "ops/functions.h"
#include "ops/linalg.h"
#include "ops/repeat.h"
#include "ops/table.h"

namespace pumice::ops {
namespace {

using LinalgKind = prim::Linalg::Kind;

constexpr const char* kSingular = "a matrix is singular";
constexpr const char* kNotDefinite = "a matrix is not positive-definite";

Value main_diagonal(Value x) { return diagonal(x, 0, x.rank() - 2, x.rank() - 1); }
Value with_unit_diagonal(Value x) { return where(cast(identity_like(x), DType::Bool), 1, x); }

// LAPACK's `info`: the position of the first fault along the last axis, from 1, or else 0.
Value first_fault(Value is_fault) {
  if (is_fault.shape(-1) == 0)
    return full(*is_fault.graph, part(is_fault.shape(), 0, is_fault.rank() - 1), {}, DType::Int32);
  const Value own = positions_along(is_fault, is_fault.rank() - 1, DType::Int32) + 1;
  const Value past = size_like(own, is_fault.shape(-1) + 1);
  const Value first = last_reduced(ReduceOp::Min, where(is_fault, own, past));
  return where(first < past, first, 0);
}

struct Lu {
  explicit Lu(Value a) {
    const Expr columns = a.shape(-1);
    const Value packed = matrix_function(LinalgKind::Lu, {a}, a.shape(-2), columns + 2);
    const int last = a.rank() - 1;
    factors = slice(packed, last, 0, columns);
    swaps = cast(slice(select(packed, last, columns), last - 1, 0, min(a.shape(-2), columns)),
                 DType::Int32);
    order = cast(select(packed, last, columns + 1), DType::Int32);
  }
  // From LAPACK's form, whose pivots count from 1.
  Lu(Value factors, Value pivots) : factors(factors), swaps(pivots - 1) {
    const int last = pivots.rank() - 1;
    const Expr rows = factors.shape(-2);
    assert_all((swaps >= 0) & (swaps < size_like(swaps, rows)),
               "its pivots must be from 1 to the number of rows");
    const Value all =
        unsqueeze(cast(pad(swaps, last, 0, rows - swaps.shape(last), -1.0), DType::Float32), last);
    order =
        cast(squeeze(matrix_function(LinalgKind::Unpivot, {all}, 1, rows), {last}), DType::Int32);
  }

  Value pivots() const { return swaps + 1; }
  Value info() const { return first_fault(equals(main_diagonal(factors), 0)); }
  void assert_regular() const { assert_all(~equals(main_diagonal(factors), 0), kSingular); }
  // The diagonal, negated at each swap.
  Value signed_diagonal() const {
    const Value own = main_diagonal(factors);
    return where(equals(swaps, positions_along(swaps, swaps.rank() - 1, DType::Int32)), own, -own);
  }

  Value factors;
  Value swaps;
  Value order;  // for each row of the factors, that of the matrix
};

// X with T X = B. Only one half of T is read.
Value solve_triangle(Value t, Value b, bool is_upper) {
  Graph& graph = *t.graph;
  require_equal(graph, t.shape(-1), b.shape(-2), "the rows of its two sides");
  if (is_upper) {
    t = flip(flip(t, t.rank() - 1), t.rank() - 2);
    b = flip(b, b.rank() - 2);
  }
  const Expr n = t.shape(-1);
  const Shape batch = joined(broadcast_shapes(graph, batch_of(t), batch_of(b)), Shape{b.shape(-1)});
  const Value triangles = broadcast_to(unsqueeze(t, t.rank() - 2), joined(batch, Shape{n, n}));
  const Value vectors =
      broadcast_to(unsqueeze(transposed(b), b.rank() - 1), joined(batch, Shape{1, n}));
  const Value x =
      transposed(reshape(matrix_function(LinalgKind::Substitute, {triangles, vectors}, 1, n),
                         joined(batch, Shape{n})));
  return is_upper ? flip(x, x.rank() - 2) : x;
}

Value rows_in_order(Value b, Value order) {
  const Shape shape =
      joined(broadcast_shapes(*b.graph, batch_of(b), part(order.shape(), 0, order.rank() - 1)),
             Shape{b.shape(-2), b.shape(-1)});
  return take_along(broadcast_to(b, shape), static_cast<int>(shape.size()) - 2,
                    broadcast_to(unsqueeze(order, order.rank()), shape));
}

// X with A X = B, or with the transpose of A.
Value solve_with(const Lu& lu, Value b, bool transposes = false) {
  if (!transposes)
    return solve_triangle(
        lu.factors,
        solve_triangle(with_unit_diagonal(lu.factors), rows_in_order(b, lu.order), false), true);
  const Value turned = transposed(lu.factors);
  return rows_in_order(
      solve_triangle(with_unit_diagonal(turned), solve_triangle(turned, b, false), true),
      argsort(lu.order, lu.order.rank() - 1, false));
}

Value square_argument(const Call& call, std::string_view name) {
  const Value a = matrix_argument(call, name);
  require_equal(call.graph, a.shape(-1), a.shape(-2), "the sides of a square matrix");
  return a;
}

// A complex matrix acts on [real; imaginary] as this real one does.
Value as_real_matrix(Value pairs) {
  const auto [re, im] = parts_of(pairs);
  const int last = re.rank() - 1;
  return concat({concat({re, -im}, last), concat({im, re}, last)}, last - 1);
}

// The solution, the factors, their pivots and the info. With no B, it is the inverse.
Values solve(const Call& call, bool checks) {
  const bool is_complex = call["A"].as<Complex>() != nullptr;
  const bool is_left = !call.given("left") || call.flag("left");
  const Parts given =
      is_complex ? parts_of(call["A"].as<Complex>()->pairs) : Parts{square_argument(call, "A")};
  const Value a = given.real;
  const auto side = [&](Value x) { return is_left ? x : transposed(x); };
  Parts b{identity_like(a), full_like(a, {})};
  if (call.given("B")) b = parts_of(call, "B", a.dtype());
  const bool is_vector =
      b.real.rank() == 1 || (call.given("B") && b.real.shape() == part(a.shape(), 0, a.rank() - 1));
  const auto columns = [&](Value x) { return side(is_vector ? unsqueeze(x, x.rank()) : x); };
  const auto result = [&](Value x) {
    return is_vector ? squeeze(side(x), {x.rank() - 1}) : side(x);
  };

  const Lu lu(is_complex ? as_real_matrix(pairs_of({side(a), side(given.imaginary)})) : side(a));
  if (checks || call.flag("check_errors")) lu.assert_regular();
  if (!is_complex) {
    const Value x = cast(result(solve_with(lu, columns(b.real))), call.tensor("A").dtype());
    return {x, lu.factors, lu.pivots(), lu.info()};
  }
  const int rows = columns(b.real).rank() - 2;
  const Value both = solve_with(lu, concat({columns(b.real), columns(b.imaginary)}, rows));
  const auto half = [&](int which) {
    return result(slice(both, both.rank() - 2, which * a.shape(-1), a.shape(-1)));
  };
  return {pairs_of({half(0), half(1)}), lu.factors, lu.pivots(),
          minimum(lu.info(), size_like(lu.swaps, a.shape(-1)))};
}

Values sign_and_log(const Call& call) {
  const Lu lu(square_argument(call, "A"));
  const Value own = lu.signed_diagonal();
  const Value signs = cast(own > 0, own.dtype()) - cast(own < 0, own.dtype());
  return {last_reduced(ReduceOp::Product, signs), last_reduced(ReduceOp::Sum, log(abs(own))),
          lu.factors, lu.pivots()};
}

Values cholesky(const Call& call, bool checks) {
  const auto side = [&](Value x) { return call.flag("upper") ? transposed(x) : x; };
  const Value a = side(square_argument(call, "self"));
  const Value factor = matrix_function(LinalgKind::Cholesky, {a}, a.shape(-1), a.shape(-1));
  const Value is_positive = main_diagonal(factor) > 0;
  if (checks || call.flag("check_errors")) assert_all(is_positive, kNotDefinite);
  return {side(factor), first_fault(~is_positive)};
}

Value cholesky_solve(const Call& call, Value factor, Value b) {
  const Value lower = call.flag("upper") ? transposed(factor) : factor;
  return solve_triangle(transposed(lower), solve_triangle(lower, b, false), true);
}

// P, L and U.
Values unpacked(const Lu& lu) {
  const Value x = lu.factors;
  const int last = x.rank() - 1;
  const Expr rank = min(x.shape(-2), x.shape(-1));
  const Value rows = unsqueeze(count_up(*x.graph, x.shape(-2), DType::Int32), 1);
  const Value lower = slice(x, last, 0, rank);
  return {cast(equals(rows, unsqueeze(lu.order, last - 1)), x.dtype()),
          where(from_diagonal_up(*x.graph, lower.shape()), identity_like(lower), lower),
          upper_half(slice(x, last - 1, 0, rank))};
}

Lu pivoted(const Call& call) {
  if (!call.flag("pivot")) fail("its pivot must be True");
  return Lu(matrix_argument(call, "A"));
}

// Halved until a short Taylor series will do, and then squared as often.
Value matrix_exponential(const Call& call) {
  const Value a = square_argument(call, "self");
  if (a.type().size() == 0) return a;
  const std::vector<int> plane{a.rank() - 2, a.rank() - 1};
  const Value norm = reduce(ReduceOp::Max, sum(abs(a), {plane[0]}), plane);
  const Value halvings =
      where(norm < kInfinity, maximum(floor(log(norm) / std::log(2.0)) + 1, 0), 0);
  const Value small = a * map(MapOp::Pow, 2, -halvings);
  Value series = identity_like(a);
  for (int k = a.dtype() == DType::Float64 ? 18 : 10; k > 0; --k)
    series = identity_like(a) + matmul(small, series, {.is_exact = true}) / k;
  const Values squared =
      repeat_while(any_of(halvings > 0), {series, halvings}, {}, [](const Values& own) {
        return Values{any_of(own[1] > 1),
                      where(own[1] > 0, matmul(own[0], own[0], {.is_exact = true}), own[0]),
                      own[1] - 1};
      });
  return cast(squared[0], call.tensor("self").dtype());
}

Value tensor_solve(const Call& call) {
  Value a = call.tensor("self");
  const Value b = call.tensor("other");
  if (call.given("dims")) {
    const std::vector<int> moved = call.axes("dims", a.rank());
    std::vector<int> order = all_axes(a);
    std::erase_if(order, [&](int axis) { return std::ranges::count(moved, axis) != 0; });
    a = permute(a, joined(order, moved));
  }
  const Expr n = b.type().size();
  return reshape(invoke(call.graph, "linalg_solve", {{reshape(a, {n, n})}, {flattened(b)}})[0],
                 part(a.shape(), std::min(b.rank(), a.rank()), a.rank()));
}

Value tensor_inverse(const Call& call) {
  const Value a = call.tensor("self");
  const int split = static_cast<int>(std::clamp<int64_t>(call.integer("ind"), 0, a.rank()));
  const Shape first = part(a.shape(), 0, split);
  const Value inverse =
      invoke(call.graph, "linalg_inv", {{reshape(a, {product(first), product(first)})}})[0];
  return reshape(inverse, joined(part(a.shape(), split, a.rank()), first));
}

void define_solvers(Table& table) {
  using C = const Call&;
  const auto with_info = [](C call) {
    const Values all = solve(call, false);
    return Values{all[0], all[3]};
  };
  table.define_complex("linalg_inv inverse", "A", [](C call) { return solve(call, true)[0]; });
  table.define_complex("linalg_inv_ex", "A check_errors=False", with_info);
  table.define_complex("linalg_solve", "A B left=True",
                       [](C call) { return solve(call, true)[0]; });
  table.define_complex("linalg_solve_ex", "A B left=True check_errors=False", with_info);
  table.define_complex("_linalg_solve_ex", "A B left=True check_errors=False",
                       [](C call) { return solve(call, false); });
  table.define("linalg_tensorsolve", "self other dims=None", tensor_solve);
  table.define("linalg_tensorinv", "self ind=2", tensor_inverse);
  table.define("_linalg_check_errors", "info api_name is_matrix", [](C call) {
    const bool is_cholesky = call.text("api_name").find("cholesky") != std::string::npos;
    assert_all(equals(call.tensor("info"), 0), is_cholesky ? kNotDefinite : kSingular);
    return Results();
  });

  const auto triangle = [](C call, bool transposes, Value b) {
    Value t = square_argument(call, "A");
    if (call.flag("unitriangular")) t = with_unit_diagonal(t);
    return solve_triangle(transposes ? transposed(t) : t, b, call.flag("upper") != transposes);
  };
  table.define("linalg_solve_triangular", "A B upper left=True unitriangular=False", [=](C call) {
    const Value b = matrix_argument(call, "B");
    return call.flag("left") ? triangle(call, false, b)
                             : transposed(triangle(call, true, transposed(b)));
  });
  table.define("triangular_solve", "B A upper=True transpose=False unitriangular=False",
               [=](C call) {
                 const Value x = triangle(call, call.flag("transpose"), matrix_argument(call, "B"));
                 return Values{
                     x, broadcast_to(call.tensor("A"), joined(batch_of(x), Shape(2, x.shape(-2))))};
               });
  table.define("cholesky_solve", "B A upper=False", [](C call) {
    return cholesky_solve(call, square_argument(call, "A"), matrix_argument(call, "B"));
  });
  table.define("cholesky_inverse", "A upper=False", [](C call) {
    const Value factor = square_argument(call, "A");
    assert_all(~equals(main_diagonal(factor), 0), kSingular);
    return cholesky_solve(call, factor, identity_like(factor));
  });
  const auto from_factors = [](C call) {
    const Lu lu(square_argument(call, "LU"), call.operand("pivots", DType::Int32));
    const Value b = matrix_argument(call, "B");
    if (!call.given("left") || call.flag("left")) return solve_with(lu, b, call.flag("adjoint"));
    return transposed(solve_with(lu, transposed(b), !call.flag("adjoint")));
  };
  table.define("linalg_lu_solve", "LU pivots B left=True adjoint=False", from_factors);
  table.define("lu_solve", "B LU pivots", from_factors);
}

}  // namespace

void define_solving(Table& table) {
  using C = const Call&;
  define_solvers(table);
  table.define("linalg_det _linalg_det det", "A", [](C call) {
    const Lu lu(square_argument(call, "A"));
    return Values{last_reduced(ReduceOp::Product, lu.signed_diagonal()), lu.factors, lu.pivots()};
  });
  table.define("linalg_slogdet _linalg_slogdet slogdet", "A", sign_and_log);
  table.define("logdet", "A", [](C call) {
    const Values both = sign_and_log(call);
    return where(both[0] < 0, kNotANumber, both[1]);
  });
  table.define("linalg_cholesky cholesky", "self upper=False",
               [](C call) { return cholesky(call, true); });
  table.define("linalg_cholesky_ex", "self upper=False check_errors=False",
               [](C call) { return cholesky(call, false); });

  const auto factors = [](C call) {
    const Lu lu = pivoted(call);
    if (call.flag("check_errors")) lu.assert_regular();
    return Values{lu.factors, lu.pivots(), lu.info()};
  };
  table.define("linalg_lu_factor", "A pivot=True check_errors=True", factors);
  table.define("linalg_lu_factor_ex", "A pivot=True check_errors=False", factors);
  table.define("_lu_with_info", "A pivot=True unused=True", factors);
  table.define("linalg_lu", "A pivot=True", [](C call) { return unpacked(pivoted(call)); });
  table.define("lu_unpack", "LU pivots unpack_data=True unpack_pivots=True", [](C call) {
    Values all = unpacked(Lu(matrix_argument(call, "LU"), call.operand("pivots", DType::Int32)));
    const Value none = full(call.graph, {0}, {}, all[0].dtype());
    if (!call.flag("unpack_pivots")) all[0] = none;
    if (!call.flag("unpack_data")) all[1] = all[2] = none;
    return all;
  });
  table.define("matrix_exp linalg_matrix_exp", "self", matrix_exponential);
}

}  // namespace pumice::ops
