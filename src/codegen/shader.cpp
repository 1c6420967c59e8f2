// Puts a shader together: settings, bindings, the op library, generated functions, the template.
#include "codegen/shader.h"

#include <algorithm>

#include "codegen/rows.h"
#include "embedded_glsl.h"

namespace pumice {
namespace {

using glsl::Emitter;
using Template = Kernel::Template;

constexpr std::string_view kPosition = "int batch, int row, int column";

template <typename T>
std::string define(std::string_view name, const T& value) {
  return fmt::format("#define {} {}\n", name, value);
}

std::string function(std::string_view result, std::string_view name, std::string_view extra,
                     const Emitter& body) {
  return fmt::format("{} {}({}{}) {{\n{}}}\n", result, name, kPosition, extra, body.code());
}

std::string operand_functions(const Kernel& kernel, glsl::Memory& memory) {
  std::string text;
  for (size_t i = 0; i < kernel.operands.size(); ++i) {
    const ScalarId operand = kernel.operands[i];
    const std::string name = fmt::format("load_{}", i);
    Emitter out(kernel, memory, kernel.operand_lanes);
    if (kernel.operand_lanes == 1) {
      out.line("return {};", out.value(operand, 0));
      text += function(glsl::type_name(kernel.scalars[operand].dtype), name, "", out);
    } else if (i < 3) {
      const glsl::Texts words =
          out.words(operand, kernel.uses_matrix_units ? DType::Float16 : DType::Float32);
      out.line("return uvec4({});", fmt::join(words, ", "));
      text += function("uvec4", name, "", out);
    } else {
      const glsl::Texts lanes = out.all_lanes(operand);
      out.line("bias = float[]({});", fmt::join(lanes, ", "));
      text += function("void", "load_bias", ", out float bias[OPERAND_LANES]", out);
    }
  }
  return text;
}

std::string epilogue_function(const Kernel& kernel, glsl::Memory& memory) {
  Emitter out(kernel, memory, kernel.lanes);
  for (const Store& store : kernel.stores) out.store(store, kernel.lanes);
  const auto accumulator =
      std::ranges::find(kernel.scalars, Scalar::Kind::Accumulator, &Scalar::kind);
  return function("void", "finish",
                  fmt::format(", {} results[LANES]", glsl::type_name(accumulator->dtype)), out);
}

std::string tile_settings(const Kernel& kernel, const Tile& tile, const DeviceProfile& profile) {
  const MatrixShape fragment = fragment_of(kernel, profile);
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
           {"MATRIX_UNITS", kernel.uses_matrix_units},
           {"UNIT_THREADS", kernel.uses_matrix_units ? profile.subgroup_size : 1},
           {"FRAGMENT_M", fragment.m},
           {"FRAGMENT_N", fragment.n},
           {"FRAGMENT_K", fragment.k}}) {
    text += define(name, value);
  }
  for (const auto& [name, count] :
       {std::pair{"FOR_PREFETCH(X)", tile.prefetch}, {"FOR_PASSES(X)", tile.passes}}) {
    std::string calls;
    for (int i = 0; i < count; ++i) calls += fmt::format(" X({})", i);
    text += define(name, calls);
  }
  return text;
}

std::string filled_template(const Kernel& kernel, const Tile& tile, const DeviceProfile& profile,
                            glsl::Memory& memory) {
  Emitter sizes(kernel, memory, 1);
  const auto extent = [&](const char* name, const Expr& value) {
    return define(name, "(" + sizes.integer(value) + ")");
  };
  std::string text = define("LANES", kernel.lanes) + define("OPERAND_LANES", kernel.operand_lanes) +
                     extent("ROWS", kernel.rows) + extent("COLUMNS", kernel.columns) +
                     extent("DEPTH", kernel.depth);
  text += operand_functions(kernel, memory);
  text += epilogue_function(kernel, memory);

  if (kernel.kind == Template::Matmul) {
    return text + tile_settings(kernel, tile, profile) +
           (tile.depth == 0 ? embedded::matmul_registers : embedded::matmul);
  }
  if (const auto* attention = std::get_if<prim::Attention>(&kernel.primitive)) {
    const int multiple = attention_head_multiple(kernel, profile);
    return text + tile_settings(kernel, tile, profile) + extent("KEYS", kernel.keys) +
           define("PADDED_DEPTH", round_up(kernel.depth.offset(), multiple)) +
           define("PADDED_COLUMNS", round_up(kernel.columns.offset(), multiple)) +
           define("SCALE", glsl::literal(attention->scale, DType::Float32)) +
           define("CAUSAL", attention->causal) +
           define("HAS_BIAS", static_cast<int>(kernel.operands.size() > 3)) + embedded::attention;
  }
  const DType dtype = kernel.scalars[kernel.operands[0]].dtype;
  text += define("ELEMENT", glsl::type_name(dtype));
  if (const auto* scan = std::get_if<prim::Scan>(&kernel.primitive)) {
    return text + define("IDENTITY", glsl::literal(identity_of(scan->op, dtype), dtype)) +
           define("COMBINE(a, b)", glsl::apply(step_of(scan->op), dtype, {"a", "b"})) +
           embedded::scan;
  }
  return text + define("DESCENDING", std::get<prim::Sort>(kernel.primitive).descending) +
         embedded::sort;
}

std::string extensions(const Kernel& kernel, const Shader& shader, const glsl::Memory& memory) {
  std::string text;
  const auto require = [&](bool needed, const char* name) {
    if (needed) text += fmt::format("#extension GL_{} : require\n", name);
  };
  require(true, "EXT_control_flow_attributes");
  require(memory.uses_items_of(1), "EXT_shader_8bit_storage");
  require(memory.uses_items_of(2), "EXT_shader_16bit_storage");
  require(shader.subgroup_size != 0, "KHR_shader_subgroup_shuffle");
  require(shader.uses_matrix_units, "KHR_cooperative_matrix");
  require(shader.uses_matrix_units, "KHR_memory_scope_semantics");
  require(shader.uses_matrix_units, "EXT_shader_explicit_arithmetic_types_float16");
  require(kernel.features.float_controls, "EXT_spirv_intrinsics");
  if (kernel.features.float_controls) {
    text +=
        "// SignedZeroInfNanPreserve\n"
        "spirv_execution_mode(extensions = [\"SPV_KHR_float_controls\"], capabilities = [4466], "
        "4461, 32);\n";
  }
  return text;
}

}  // namespace

Shader generate_shader(const Kernel& kernel, const Tile& tile, const std::vector<Buffer>& buffers,
                       const DeviceProfile& profile) {
  const bool is_rows = kernel.kind == Template::Rows;
  const bool uses_subgroups =
      is_rows ? glsl::rows_use_subgroups(kernel, tile) : kernel.uses_matrix_units;
  Shader shader{.bindings = static_cast<int>(kernel.bindings.size()),
                .push_constant_bytes = 4 * static_cast<int>(1 + kernel.pushed_offsets.size() +
                                                            kernel.pushed_symbols.size()),
                .subgroup_size = uses_subgroups ? profile.subgroup_size : 0,
                .uses_matrix_units = kernel.uses_matrix_units};
  glsl::Memory memory(kernel, buffers);
  const std::string body = is_rows
                               ? glsl::generate_rows(kernel, tile, profile.subgroup_size, memory)
                               : filled_template(kernel, tile, profile, memory);
  const std::string thread =
      uses_subgroups
          ? fmt::format("int(gl_SubgroupID * {} + gl_SubgroupInvocationID)", profile.subgroup_size)
          : "int(gl_LocalInvocationID.x)";
  shader.source = "#version 450\n" + extensions(kernel, shader, memory) +
                  define("THREADS", tile.threads) + define("THREAD", thread) +
                  define("GROUP", "(first_group + int(gl_WorkGroupID.x))") +
                  define("DIVIDE(a, b)", "int(uint(a) / uint(b))") +
                  define("DIVIDE_REST(a, b)", "int(uint(a) % uint(b))") +
                  "layout(local_size_x = THREADS) in;\n" + memory.declarations() + embedded::ops +
                  embedded::int64 + body;
  return shader;
}

}  // namespace pumice
