// QR, singular values and eigenvectors, and what is computed from them.
#include "ops/functions.h"
#include "ops/linalg.h"
#include "ops/table.h"

namespace pumice::ops {
namespace {

Value rows_from(Value x, const Expr& first, const Expr& count) {
  return slice(x, x.rank() - 2, first, count);
}
Value first_columns(Value x, const Expr& count) { return slice(x, x.rank() - 1, 0, count); }
Value row_at(Value x, const Expr& row) { return select(x, x.rank() - 2, row); }

bool is_wide(Value a) { return a.shape(-2).hint() < a.shape(-1).hint(); }

Value tall_form(Value a) {
  assert_all(abs(a) < kInfinity, "its matrices must be finite");
  if (is_wide(a)) a = transposed(a);
  a.graph->require(less(a.shape(-1), a.shape(-2) + 1),
                   "matrices that stay as tall, or as wide, as the example's");
  return a;
}

// U, the singular values and V.
Values svd_of(Value a, bool is_full) {
  const Value tall = tall_form(a);
  const Expr m = tall.shape(-2);
  const Expr n = tall.shape(-1);
  const Value packed = matrix_function(prim::Linalg::Kind::Svd, {tall}, m + 1 + n, is_full ? m : n);
  const Value values = row_at(first_columns(packed, n), m);
  const Value left = rows_from(packed, 0, m);
  const Value right = first_columns(rows_from(packed, m + 1, n), n);
  return is_wide(a) ? Values{right, values, left} : Values{left, values, right};
}

// The values and the vectors.
Values eigh_of(Value a, bool reads_upper = false) {
  const Expr n = a.shape(-1);
  require_equal(*a.graph, n, a.shape(-2), "the sides of a square matrix");
  const Value packed =
      matrix_function(prim::Linalg::Kind::Eigh, {reads_upper ? transposed(a) : a}, n + 1, n);
  return {row_at(packed, n), rows_from(packed, 0, n)};
}

Value householder_of(Value a) {
  return matrix_function(prim::Linalg::Kind::Householder, {a}, a.shape(-2) + 1, a.shape(-1));
}

Value orthogonal_of(Value packed, const Expr& columns) {
  return matrix_function(prim::Linalg::Kind::Orthogonal, {packed}, packed.shape(-2) - 1, columns);
}

Value with_factors(Value reflectors, Value factors) {
  const int rows = reflectors.rank() - 2;
  return concat({first_columns(reflectors, factors.shape(-1)),
                 unsqueeze(cast(factors, reflectors.dtype()), rows)},
                rows);
}

Values qr(const Call& call, const std::string& mode) {
  const Value a = matrix_argument(call, "A");
  const Expr rows = mode == "complete" ? a.shape(-2) : min(a.shape(-2), a.shape(-1));
  const Value packed = householder_of(a);
  return {mode == "r" ? full(call.graph, {0}, {}, a.dtype()) : orthogonal_of(packed, rows),
          upper_half(rows_from(packed, 0, rows))};
}

// Whether each of `values` counts, by PyTorch's tolerances.
Value is_significant(const Call& call, Value values) {
  const Value a = call.tensor("A");
  const int last = values.rank() - 1;
  const auto tolerance = [&](std::string_view name) {
    const Value given = call.operand(name, values.dtype());
    return unsqueeze(given, given.rank());
  };
  const double epsilon = values.dtype() == DType::Float64 ? 0x1p-52 : 0x1p-23;
  const Value absolute =
      call.given("atol") ? tolerance("atol") : full(call.graph, {}, {}, values.dtype());
  const Value relative =
      call.given("rtol")
          ? tolerance("rtol")
          : where(absolute > 0, 0, epsilon * size_like(values, max(a.shape(-1), a.shape(-2))));
  return abs(values) > maximum(absolute, relative * reduce(ReduceOp::Max, abs(values), {last}));
}

Value pseudo_inverse(const Call& call) {
  const Value a = matrix_argument(call, "A");
  Values parts = call.flag("hermitian") ? eigh_of(a) : svd_of(a, false);
  if (call.flag("hermitian")) parts.insert(parts.begin(), parts[1]);
  const Value scales = where(is_significant(call, parts[1]), 1 / parts[1], 0);
  return matmul(parts[2] * unsqueeze(scales, scales.rank() - 1), transposed(parts[0]),
                {.is_exact = true});
}

Value matrix_rank(const Call& call) {
  const Value a = matrix_argument(call, "A");
  const Value counts =
      cast(is_significant(call, call.flag("hermitian") ? eigh_of(a)[0] : singular_values(a)),
           DType::Int64);
  return last_reduced(ReduceOp::Sum, counts);
}

Value condition_number(const Call& call) {
  const Value a = matrix_argument(call, "A");
  if (a.type().size() == 0) return full(call.graph, batch_of(a), {}, a.dtype());
  const double order = !call.given("p") ? 2 : (call["p"].as<std::string>() ? 0 : call.real("p"));
  if (std::abs(order) == 2) {
    const Value values = singular_values(a);
    const Value first = select(values, values.rank() - 1, 0);
    const Value last = select(values, values.rank() - 1, values.shape(-1) - 1);
    return order > 0 ? first / last : last / first;
  }
  const Values inverse = invoke(call.graph, "linalg_inv_ex", {{a}});
  const auto norm = [&](Value x) {
    return invoke(call.graph, "linalg_matrix_norm", {{x}, call["p"]})[0];
  };
  const Value is_regular = equals(inverse[1], 0);
  const Value usable = where(reshape(is_regular, joined(batch_of(a), Shape{1, 1})), inverse[0], 0);
  return where(is_regular, norm(a) * norm(usable), kInfinity);
}

}  // namespace

Value singular_values(Value matrices) {
  const Value tall = tall_form(matrices);
  return row_at(matrix_function(prim::Linalg::Kind::SingularValues, {tall}, 1, tall.shape(-1)), 0);
}

void define_decompositions(Table& table) {
  using C = const Call&;
  table.define("linalg_qr", "A mode='reduced'", [](C call) { return qr(call, call.text("mode")); });
  table.define("qr", "A some=True",
               [](C call) { return qr(call, call.flag("some") ? "reduced" : "complete"); });
  table.define("geqrf", "A", [](C call) {
    const Value a = matrix_argument(call, "A");
    const Value packed = householder_of(a);
    return Values{rows_from(packed, 0, a.shape(-2)),
                  first_columns(row_at(packed, a.shape(-2)), min(a.shape(-2), a.shape(-1)))};
  });
  table.define("linalg_householder_product orgqr", "A tau", [](C call) {
    const Value a = matrix_argument(call, "A");
    return orthogonal_of(with_factors(a, call.tensor("tau")), a.shape(-1));
  });
  table.define("ormqr", "A tau other left=True transpose=False", [](C call) {
    const Value a = matrix_argument(call, "A");
    Value q = orthogonal_of(with_factors(a, call.tensor("tau")), a.shape(-2));
    if (call.flag("transpose")) q = transposed(q);
    const Value other = matrix_argument(call, "other");
    return call.flag("left") ? matmul(q, other) : matmul(other, q);
  });

  table.define("linalg_svdvals", "A driver=None",
               [](C call) { return singular_values(matrix_argument(call, "A")); });
  const auto svd = [](C call) {
    const Value a = matrix_argument(call, "A");
    const Value none = full(call.graph, {0}, {}, a.dtype());
    if (call.given("compute_uv") && !call.flag("compute_uv"))
      return Values{none, singular_values(a), none};
    const Values parts = svd_of(a, call.flag("full_matrices"));
    return Values{parts[0], parts[1], transposed(parts[2])};
  };
  table.define("linalg_svd", "A full_matrices=True driver=None", svd);
  table.define("_linalg_svd", "A full_matrices=False compute_uv=True driver=None", svd);
  table.define("svd", "A some=True compute_uv=True", [](C call) {
    const Value a = matrix_argument(call, "A");
    if (call.flag("compute_uv")) return svd_of(a, !call.flag("some"));
    const auto zeros = [&](int axis) {
      return full(call.graph, joined(batch_of(a), Shape(2, a.shape(axis))), {}, a.dtype());
    };
    return Values{zeros(-2), singular_values(a), zeros(-1)};
  });
  table.define("linalg_eigh _linalg_eigh linalg_eigvalsh", "A UPLO='L' compute_v=True", [](C call) {
    return eigh_of(matrix_argument(call, "A"),
                   call.text("UPLO") == "U" || call.text("UPLO") == "u");
  });

  constexpr std::string_view kTolerances = "A atol=None rtol=None hermitian=False";
  table.define("linalg_pinv.atol_rtol_tensor linalg_pinv.atol_rtol_float", kTolerances,
               pseudo_inverse);
  table.define("linalg_pinv linalg_pinv.rcond_tensor pinverse", "A rtol=1e-15 hermitian=False",
               pseudo_inverse);
  table.define("linalg_matrix_rank.atol_rtol_tensor linalg_matrix_rank.atol_rtol_float",
               kTolerances, matrix_rank);
  table.define("linalg_matrix_rank linalg_matrix_rank.tol_tensor",
               "A atol hermitian=False rtol=0.0", matrix_rank);
  table.define("linalg_cond linalg_cond.p_str", "A p=None", condition_number);
}

}  // namespace pumice::ops
