#include "kernels/glsl/holes.h"

#include <algorithm>

#include "kernels/template.h"

namespace pumice::glsl {
namespace {

constexpr std::string_view kPosition = "int batch, int row, int column";

// In two halves, so that a template can start the loads long before it has the results.
std::string epilogue_functions(const Kernel& kernel, Memory& memory) {
  const int lanes = kernel.lanes / kernel.columns_per_result;
  Emitter out(kernel, memory, lanes);
  out.load_early();
  for (const Store& store : kernel.stores) out.store(store, lanes);
  const auto accumulator =
      std::ranges::find(kernel.scalars, Scalar::Kind::Accumulator, &Scalar::kind);
  const std::string results = fmt::format(", {} results[LANES]", type_name(accumulator->dtype));
  return early_loads("Early", "load_early", out) +
         function("void", "finish_with", results + ", Early early", out) +
         fmt::format(
             "void finish({}{}) {{\n"
             "  finish_with(batch, row, column, results, load_early(batch, row, column));\n}}\n",
             kPosition, results);
}

void return_operand(const Kernel& kernel, size_t position, Emitter& out) {
  out.line("return uvec4({});",
           fmt::join(out.words(kernel.operands[position], kernel.operand_dtype), ", "));
}

std::string tile_settings(const Kernel& kernel, const Tile& tile, const DeviceProfile& profile) {
  const MatrixShape fragment = fragment_of(kernel.uses_matrix_units, kernel.operand_lanes, profile);
  std::string text;
  for (const auto& [name, value] : std::initializer_list<std::pair<const char*, int>>{
           {"TILE_ROWS", tile.rows},
           {"TILE_COLUMNS", tile.columns},
           {"TILE_DEPTH", tile.depth},
           {"ROW_UNITS", tile.row_units},
           {"COLUMN_UNITS", tile.column_units},
           {"DEPTH_UNITS", tile.depth_units},
           {"PREFETCH", tile.prefetch},
           {"COPIES", tile.copies},
           {"PASSES", tile.passes},
           {"SHARES_OPERANDS", tile.shares_operands},
           {"UNIT_THREADS",
            kernel.kind->uses_subgroups(kernel, tile, profile) ? profile.subgroup_size : 1},
           {"FEW_REGISTERS", has_few_registers(profile)},
           {"EMULATED_FRAGMENTS", profile.tuning.emulate_matrix_registers},
           {"FRAGMENT_M", fragment.m},
           {"FRAGMENT_N", fragment.n},
           {"FRAGMENT_K", fragment.k}}) {
    text += define(name, value);
  }
  return text + define_repeats("FOR_PREFETCH", tile.prefetch) +
         define_repeats("FOR_PASSES", tile.passes);
}

}  // namespace

std::string define_repeats(std::string_view name, int count) {
  std::string calls;
  for (int i = 0; i < count; ++i) calls += fmt::format(" X({})", i);
  return define(fmt::format("{}(X)", name), calls);
}

std::string define_extent(const Kernel& kernel, Memory& memory, std::string_view name,
                          const Expr& value) {
  return define(name, "(" + Emitter(kernel, memory, 1).integer(value) + ")");
}

std::string function(std::string_view result, std::string_view name, std::string_view extra,
                     const Emitter& body) {
  return fmt::format("{} {}({}{}) {{\n{}}}\n", result, name, kPosition, extra, body.code());
}

std::string early_loads(std::string_view type, std::string_view name, const Emitter& body) {
  return fmt::format(
      "struct {0} {{\n  bool unused;\n{1}}};\n{0} {2}({3}) {{\n  {0} early;\n{4}  return "
      "early;\n}}\n",
      type, body.early_fields(), name, kPosition, body.early_code());
}

std::string element_function(const Kernel& kernel, Memory& memory, std::string_view name,
                             ScalarId scalar) {
  Emitter out(kernel, memory, kernel.operand_lanes);
  out.line("return {};", out.value(scalar, 0));
  return function(type_name(kernel.scalars[scalar].dtype), name, "", out);
}

std::string lanes_function(const Kernel& kernel, Memory& memory, std::string_view name,
                           ScalarId scalar, std::string_view early) {
  Emitter out(kernel, memory, kernel.operand_lanes);
  if (!early.empty()) out.load_early();
  for (ScalarId id = 0; id < scalar; ++id) {
    if (kernel.scalars[id].kind == Scalar::Kind::Reduce)
      out.define(id, {fmt::format("statistic_{}", id)});
  }
  const Texts lanes = out.all_lanes(scalar);
  const std::string_view type = type_name(kernel.scalars[scalar].dtype);
  out.line("lanes = {}[]({});", type, fmt::join(lanes, ", "));
  const std::string result = fmt::format(", out {} lanes[OPERAND_LANES]", type);
  if (early.empty()) return function("void", name, result, out);
  return early_loads(early, fmt::format("fetch_{}", name), out) +
         function("void", name, fmt::format(", {} early{}", early, result), out);
}

std::string operand_function(const Kernel& kernel, Memory& memory, size_t position) {
  const std::string name = fmt::format("load_{}", position);
  if (kernel.operand_lanes == 1)
    return element_function(kernel, memory, name, kernel.operands[position]);
  Emitter out(kernel, memory, kernel.operand_lanes);
  return_operand(kernel, position, out);
  return function("uvec4", name, "", out);
}

std::string operand_functions(const Kernel& kernel, Memory& memory, size_t count) {
  std::string text;
  for (size_t i = 0; i < count; ++i) text += operand_function(kernel, memory, i);
  return text;
}

// Converting what was just loaded would wait for it, with nothing to do meanwhile. So the bits are
// kept as they are stored, unless those take more registers.
std::string staged_operand_functions(const Kernel& kernel, Memory& memory, size_t position) {
  const std::string type = fmt::format("Fetched{}", position);
  const std::string fetch = fmt::format("fetch_{}", position);
  const std::string ready = fmt::format("ready_{}", position);
  Emitter late(kernel, memory, kernel.operand_lanes);
  late.load_early();
  return_operand(kernel, position, late);
  if (late.late_bytes() == 0 && late.early_bytes() <= kVectorBytes) {
    return early_loads(type, fetch, late) +
           function("uvec4", ready, fmt::format(", {} early", type), late);
  }
  Emitter whole(kernel, memory, kernel.operand_lanes);
  return_operand(kernel, position, whole);
  return define(type, "uvec4") + function("uvec4", fetch, "", whole) +
         fmt::format("uvec4 {}({}, uvec4 early) {{ return early; }}\n", ready, kPosition);
}

std::string filled_holes(const Kernel& kernel, const Tile& tile, const DeviceProfile& profile,
                         Memory& memory, const std::string& operands) {
  return define("LANES", kernel.lanes) + define("OPERAND_LANES", kernel.operand_lanes) +
         define("WEIGHT_LANES", kernel.weight_lanes) +
         define_extent(kernel, memory, "ROWS", kernel.rows) +
         define_extent(kernel, memory, "COLUMNS", kernel.columns) +
         define_extent(kernel, memory, "DEPTH", kernel.depth) + operands +
         epilogue_functions(kernel, memory) + tile_settings(kernel, tile, profile);
}

}  // namespace pumice::glsl
