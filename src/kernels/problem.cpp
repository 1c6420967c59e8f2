#include "kernels/problem.h"

#include "kernels/template.h"

namespace pumice {

Problem problem_of(const Kernel& kernel, const Sizes& sizes) {
  // At a guess of a size from data, an extent may be anything.
  const auto extent = [&](const Expr& size) { return std::max<int64_t>(size.evaluate(sizes), 1); };
  Problem problem{.kind = kernel.kind,
                  .batch = extent(kernel.batch),
                  .rows = extent(kernel.rows),
                  .columns = extent(kernel.columns),
                  .depth = extent(kernel.depth),
                  .keys = extent(kernel.keys),
                  .lanes = kernel.lanes,
                  .operand_lanes = kernel.operand_lanes,
                  .lanes_in_columns = kernel.lanes_in_columns,
                  .uses_matrix_units = kernel.uses_matrix_units,
                  .may_use_fragments = kernel.uses_matrix_units && kernel.features.matrix_registers,
                  .may_use_subgroups = kernel.features.subgroups,
                  .is_elementwise = kernel.is_elementwise};
  kernel.kind->describe(kernel, problem);
  return problem;
}

std::string name_of(const Problem& problem) {
  // A field that is added to the struct and not to its name does not compile.
  const auto& [kind, batch, rows, columns, depth, keys, lanes, operand_lanes, lanes_in_columns,
               uses_matrix_units, may_use_fragments, may_use_subgroups, is_elementwise, gathers,
               epilogue, is_reread, is_beside_product, decodes_halves, normalizes, kept_bytes] =
      problem;
  const std::string stores =
      fmt::format(" lanes {} in {}", lanes, lanes_in_columns ? "columns" : "rows");
  std::string name =
      fmt::format("{}{} {}x{}x{}x{}x{}", kind->name(), uses_matrix_units ? " cooperative" : "",
                  batch, rows, columns, depth, keys);
  if (gathers) name += fmt::format(" gathers {}", *gathers);
  name += is_reread ? stores + (*is_reread ? " reread;" : ";") : ";" + stores;
  return fmt::format("{} operand lanes {} epilogue {}{}{}{}{}{}{}{}", name, operand_lanes, epilogue,
                     is_elementwise ? " elementwise" : "", may_use_fragments ? " fragments" : "",
                     may_use_subgroups ? " subgroups" : "", is_beside_product ? " beside" : "",
                     decodes_halves ? " codes" : "", normalizes ? " norm" : "",
                     kept_bytes != 0 ? fmt::format(" keeps {}", kept_bytes) : "");
}

}  // namespace pumice
