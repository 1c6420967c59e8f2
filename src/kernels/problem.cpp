#include "kernels/problem.h"

#include <algorithm>

namespace pumice {
namespace {

using Template = Kernel::Template;

int gather_weight(const Kernel& kernel) {
  const Scalar& a = kernel.scalars[kernel.operands[0]];
  const Expr first = a.index - Expr::index(index_id::kLane, kernel.operand_lanes);
  if (a.kind != Scalar::Kind::Load || first.uses_index(index_id::kLane) ||
      a.guard.uses_index(index_id::kLane))
    return 4;
  return a.guard == 1 ? 0 : 1;
}

bool rereads_rows(const Kernel& kernel) {
  return std::ranges::count(kernel.scalars, Scalar::Kind::Reduce, &Scalar::kind) > 1 ||
         kernel.stores[0].offset.uses_index(index_id::kColumn);
}

}  // namespace

Problem problem_of(const Kernel& kernel, const Sizes& sizes) {
  constexpr int kPlainScalars = 5;
  const bool is_matmul = kernel.kind == Template::Matmul;
  const bool is_rows = kernel.kind == Template::Rows;
  const int scalars = static_cast<int>(kernel.scalars.size());
  return {.kind = kernel.kind,
          .batch = kernel.batch.evaluate(sizes),
          .rows = kernel.rows.evaluate(sizes),
          .columns = kernel.columns.evaluate(sizes),
          .depth = kernel.depth.evaluate(sizes),
          .keys = kernel.keys.evaluate(sizes),
          .lanes = kernel.lanes,
          .operand_lanes = kernel.operand_lanes,
          .lanes_in_columns = kernel.lanes_in_columns,
          .uses_matrix_units = kernel.uses_matrix_units,
          .may_use_fragments = kernel.uses_matrix_units && kernel.features.matrix_registers,
          .may_use_subgroups = kernel.features.subgroups,
          .gathers = is_matmul ? gather_weight(kernel) : 0,
          .epilogue = is_matmul ? std::max(scalars - kPlainScalars, 0) : 0,
          .is_elementwise = is_rows && kernel.columns == 1,
          .is_reread = is_rows && rereads_rows(kernel)};
}

std::string name_of(const Problem& problem) {
  constexpr std::array kKinds{"rows", "matmul", "attention", "scan", "sort", "matrix-vector"};
  // A field that is added to the struct and not to its name does not compile.
  const auto& [kind, batch, rows, columns, depth, keys, lanes, operand_lanes, lanes_in_columns,
               uses_matrix_units, may_use_fragments, may_use_subgroups, gathers, epilogue,
               is_elementwise, is_reread] = problem;
  const std::string stores =
      fmt::format(" lanes {} in {}", lanes, lanes_in_columns ? "columns" : "rows");
  std::string name =
      fmt::format("{}{} {}x{}x{}x{}x{}", kKinds.at(static_cast<size_t>(kind)),
                  uses_matrix_units ? " cooperative" : "", batch, rows, columns, depth, keys);
  if (kind == Template::Matmul) name += fmt::format(" gathers {}", gathers);
  name += kind == Template::Rows ? stores + (is_reread ? " reread;" : ";") : ";" + stores;
  return fmt::format("{} operand lanes {} epilogue {}{}{}{}", name, operand_lanes, epilogue,
                     is_elementwise ? " elementwise" : "", may_use_fragments ? " fragments" : "",
                     may_use_subgroups ? " subgroups" : "");
}

}  // namespace pumice
