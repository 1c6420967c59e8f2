// Puts a shader together: settings, bindings, the op library, generated functions, the template.
#include "kernels/glsl/shader.h"

#include <algorithm>

#include "embedded_glsl.h"
#include "kernels/glsl/low_bits.h"
#include "kernels/glsl/rows.h"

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

// The struct `type`, and the function `name` that does the loads which `body` left for it.
std::string early_loads(std::string_view type, std::string_view name, const Emitter& body) {
  return fmt::format(
      "struct {0} {{\n  bool unused;\n{1}}};\n{0} {2}({3}) {{\n  {0} early;\n{4}  return "
      "early;\n}}\n",
      type, body.early_fields(), name, kPosition, body.early_code());
}

// Gives the lanes of a scalar as floats. The row's statistics, if it needs any, are in globals.
std::string lanes_function(const Kernel& kernel, glsl::Memory& memory, std::string_view name,
                           ScalarId scalar) {
  Emitter out(kernel, memory, kernel.operand_lanes);
  for (ScalarId id = 0; id < scalar; ++id) {
    if (kernel.scalars[id].kind == Scalar::Kind::Reduce)
      out.define(id, {fmt::format("statistic_{}", id)});
  }
  const glsl::Texts lanes = out.all_lanes(scalar);
  out.line("lanes = float[]({});", fmt::join(lanes, ", "));
  return function("void", name, ", out float lanes[OPERAND_LANES]", out);
}

std::string weight_functions(const Kernel& kernel, glsl::Memory& memory) {
  const auto codes = glsl::as_codes(kernel, kernel.scalars[kernel.operands[1]]);
  Emitter out(kernel, memory, kernel.operand_lanes);
  out.load_early();
  if (codes) {
    out.line("words = int[]({});", fmt::join(out.all_lanes(codes->word), ", "));
    out.line("step = {}, base = {};", out.value(codes->step, 0), out.value(codes->base, 0));
  } else {
    out.line("lanes = float[]({});", fmt::join(out.all_lanes(kernel.operands[1]), ", "));
  }
  const char* results =
      codes ? ", Weights early, out int words[OPERAND_LANES], out float step, out float base"
            : ", Weights early, out float lanes[OPERAND_LANES]";
  return define("CODE_BITS", codes ? codes->bits : 0) +
         define("KEEPS_SUBNORMALS", static_cast<int>(kernel.features.matrix_registers)) +
         early_loads("Weights", "load_weights", out) + function("void", "decode", results, out);
}

std::string matrix_vector_functions(const Kernel& kernel, glsl::Memory& memory) {
  std::string text;
  std::string calls;
  for (ScalarId id = 0; id < std::ssize(kernel.scalars); ++id) {
    if (kernel.scalars[id].kind != Scalar::Kind::Reduce) continue;
    text +=
        fmt::format("float statistic_{};\n", id) +
        lanes_function(kernel, memory, fmt::format("terms_{}", id), kernel.scalars[id].inputs[0]);
    calls += fmt::format(" X({})", id);
  }
  return text + define("FOR_STATISTICS(X)", calls) +
         lanes_function(kernel, memory, "lanes_0", kernel.operands[0]) +
         weight_functions(kernel, memory);
}

// Attention's optional operands after the bias are told apart by their dtypes.
bool has_operand_of(const Kernel& kernel, DType dtype) {
  return std::ranges::any_of(kernel.operands,
                             [&](ScalarId id) { return kernel.scalars[id].dtype == dtype; });
}

std::string operand_functions(const Kernel& kernel, glsl::Memory& memory) {
  constexpr size_t kBias = 3;
  if (kernel.kind == Template::MatrixVector) return matrix_vector_functions(kernel, memory);
  std::string text;
  for (size_t i = 0; i < kernel.operands.size(); ++i) {
    const ScalarId operand = kernel.operands[i];
    const bool is_reach = i > kBias && kernel.scalars[operand].dtype == DType::Int32;
    const std::string name = is_reach ? "load_reach" : fmt::format("load_{}", i);
    Emitter out(kernel, memory, kernel.operand_lanes);
    if (i == kBias) {
      text += lanes_function(kernel, memory, "load_bias", operand);
    } else if (i > kBias && !is_reach) {
      glsl::Texts bits = out.all_lanes(operand);
      for (size_t lane = 0; lane < bits.size(); ++lane)
        bits[lane] = fmt::format("uint({}) << {}", bits[lane], lane);
      out.line("return {};", fmt::join(bits, " | "));
      text += function("uint", "load_filled", "", out);
    } else if (kernel.operand_lanes == 1 || is_reach) {
      out.line("return {};", out.value(operand, 0));
      text += function(glsl::type_name(kernel.scalars[operand].dtype), name, "", out);
    } else {
      const glsl::Texts words =
          out.words(operand, kernel.uses_matrix_units ? DType::Float16 : DType::Float32);
      out.line("return uvec4({});", fmt::join(words, ", "));
      text += function("uvec4", name, "", out);
    }
  }
  return text;
}

// In two halves, so that a template can start the loads long before it has the results.
std::string epilogue_functions(const Kernel& kernel, glsl::Memory& memory) {
  const int lanes = kernel.lanes / kernel.columns_per_result;
  Emitter out(kernel, memory, lanes);
  out.load_early();
  for (const Store& store : kernel.stores) out.store(store, lanes);
  const auto accumulator =
      std::ranges::find(kernel.scalars, Scalar::Kind::Accumulator, &Scalar::kind);
  const std::string results =
      fmt::format(", {} results[LANES]", glsl::type_name(accumulator->dtype));
  return early_loads("Early", "load_early", out) +
         function("void", "finish_with", results + ", Early early", out) +
         fmt::format(
             "void finish({}{}) {{\n"
             "  finish_with(batch, row, column, results, load_early(batch, row, column));\n}}\n",
             kPosition, results);
}

bool uses_subgroups(const Kernel& kernel, const Tile& tile, const DeviceProfile& profile) {
  if (kernel.kind == Template::Rows) return glsl::rows_use_subgroups(kernel, tile);
  if (kernel.kind == Template::MatrixVector) return kernel.features.subgroups;
  return kernel.uses_matrix_units &&
         !(tile.in_fragments && profile.tuning.emulate_matrix_registers);
}

std::string tile_settings(const Kernel& kernel, const Tile& tile, const DeviceProfile& profile) {
  const MatrixShape fragment = fragment_of(kernel.uses_matrix_units, profile);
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
           {"UNIT_THREADS", uses_subgroups(kernel, tile, profile) ? profile.subgroup_size : 1},
           {"EMULATED_FRAGMENTS", profile.tuning.emulate_matrix_registers},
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
  text += epilogue_functions(kernel, memory);
  text += tile_settings(kernel, tile, profile);
  if (tile.in_fragments) text += embedded::fragments;

  if (kernel.kind == Template::MatrixVector) return text + embedded::matrix_vector;
  if (kernel.kind == Template::Matmul) {
    if (tile.in_fragments) return text + embedded::matmul_fragments;
    return text + (tile.depth == 0 ? embedded::matmul_registers : embedded::matmul);
  }
  if (const auto* attention = std::get_if<prim::Attention>(&kernel.primitive)) {
    const int multiple = attention_head_multiple(fragment_of(kernel.uses_matrix_units, profile),
                                                 kernel.operand_lanes);
    return text + extent("KEYS", kernel.keys) +
           define("PADDED_DEPTH", round_up(kernel.depth.offset(), multiple)) +
           define("PADDED_COLUMNS", round_up(kernel.columns.offset(), multiple)) +
           define("SCALE", glsl::literal(attention->scale, DType::Float32)) +
           define("CAUSAL", attention->causal) +
           define("HAS_BIAS", static_cast<int>(kernel.operands.size() > 3)) +
           define("HAS_FILLS", static_cast<int>(has_operand_of(kernel, DType::Bool))) +
           define("HAS_REACH", static_cast<int>(has_operand_of(kernel, DType::Int32))) +
           embedded::attention_reach +
           (tile.in_fragments ? embedded::attention_fragments : embedded::attention);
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

// For tests: a software driver takes minutes to compile a real GPU's tile with its loops unrolled.
std::string with_loops_rolled(std::string text) {
  constexpr std::string_view kUnroll = "[[unroll]]";
  for (size_t at = 0; (at = text.find(kUnroll, at)) != std::string::npos;)
    text.replace(at, kUnroll.size(), "[[dont_unroll]]");
  return text;
}

// A thread reports once, when the template's own `main` has returned.
std::string reporting_overflow(const Kernel& kernel, glsl::Memory& memory,
                               const std::string& body) {
  std::string reports;
  const auto report = [&](const char* what, size_t offset) {
    reports += fmt::format("  if (overflowed(least_for_{})) {} = uvec4(1);\n", what,
                           memory.item(kernel.fault_buffer.value(), kVectorBytes,
                                       std::to_string(offset / kVectorBytes)));
  };
  if (std::ranges::any_of(kernel.stores, &Store::is_watched))
    report("store", offsetof(FaultRecord, store_overflowed));
  if (!kernel.watched_operands.empty())
    report("operand", offsetof(FaultRecord, operand_overflowed));
  if (reports.empty()) return body;
  return embedded::overflow + define("main", "work") + body +
         fmt::format("#undef main\nvoid main() {{\n  work();\n{}}}\n", reports);
}

std::string preamble(const Kernel& kernel, int threads, const Shader& shader,
                     const glsl::Memory& memory) {
  std::string text = "#version 450\n";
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
  const std::string thread =
      shader.subgroup_size != 0
          ? fmt::format("int(gl_SubgroupID * {} + gl_SubgroupInvocationID)", shader.subgroup_size)
          : "int(gl_LocalInvocationID.x)";
  return text + define("THREADS", threads) + define("THREAD", thread) +
         define("MATRIX_UNITS", static_cast<int>(shader.uses_matrix_units)) +
         define("HALF_ROUNDING", static_cast<int>(kernel.features.half_rounding)) +
         define("GROUP", "(first_group + int(gl_WorkGroupID.x))") +
         define("DIVIDE(a, b)", "int(uint(a) / uint(b))") +
         define("DIVIDE_REST(a, b)", "int(uint(a) % uint(b))") +
         "layout(local_size_x = THREADS) in;\n" + memory.declarations();
}

}  // namespace

Shader generate_shader(const Kernel& kernel, const Tile& tile, const std::vector<Buffer>& buffers,
                       const DeviceProfile& profile, bool is_wide) {
  const bool is_rows = kernel.kind == Template::Rows;
  const bool in_subgroups = uses_subgroups(kernel, tile, profile);
  Shader shader{.bindings = static_cast<int>(kernel.bindings.size()),
                .push_constant_bytes = kernel.push_constant_bytes(),
                .subgroup_size = in_subgroups ? profile.subgroup_size : 0,
                .uses_matrix_units = kernel.uses_matrix_units};
  glsl::Memory memory(kernel, buffers, is_wide);
  std::string body =
      reporting_overflow(kernel, memory,
                         is_rows ? glsl::generate_rows(kernel, tile, profile.subgroup_size, memory)
                                 : filled_template(kernel, tile, profile, memory));
  if (profile.tuning.emulate_matrix_registers) body = with_loops_rolled(std::move(body));
  shader.source = preamble(kernel, tile.threads, shader, memory) + embedded::ops + embedded::int64 +
                  (is_wide ? embedded::wide_integers : "") + body;
  return shader;
}

Shader fragment_probe_shader() {
  constexpr int kThreads = 32;
  Shader shader{.bindings = 1,
                .push_constant_bytes = 4,
                .subgroup_size = kThreads,
                .uses_matrix_units = true};
  const Kernel nothing;
  const std::vector<Buffer> buffers;
  shader.source = preamble(nothing, kThreads, shader, glsl::Memory(nothing, buffers)) +
                  define("EMULATED_FRAGMENTS", 0) + embedded::fragments + embedded::fragments_probe;
  return shader;
}

}  // namespace pumice
