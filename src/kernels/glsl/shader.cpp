// Puts a shader together: settings, bindings, the op library and what the template emits.
#include "kernels/glsl/shader.h"

#include <algorithm>

#include "embedded_glsl.h"
#include "kernels/glsl/holes.h"
#include "kernels/template.h"

namespace pumice {
namespace {

using glsl::define;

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

}  // namespace

std::string shader_preamble(const Kernel& kernel, int threads, const Shader& shader,
                            const glsl::Memory& memory) {
  std::string text = "#version 450\n";
  const auto require = [&](bool needed, const char* name) {
    if (needed) text += fmt::format("#extension GL_{} : require\n", name);
  };
  require(true, "EXT_control_flow_attributes");
  require(memory.uses_items_of(1), "EXT_shader_8bit_storage");
  require(memory.uses_items_of(2), "EXT_shader_16bit_storage");
  require(memory.uses_addresses(), "EXT_buffer_reference");
  require(memory.uses_addresses(), "EXT_buffer_reference_uvec2");
  require(shader.subgroup_size != 0, "KHR_shader_subgroup_shuffle");
  require(shader.uses_matrix_units, "KHR_cooperative_matrix");
  require(shader.uses_matrix_units, "KHR_memory_scope_semantics");
  require(shader.uses_matrix_units, "EXT_shader_explicit_arithmetic_types_float16");
  // An emulated tile has no subgroups, and the device no such type.
  const bool is_bfloat16 = kernel.operand_dtype == DType::BFloat16;
  const bool has_bfloat16_type = is_bfloat16 && shader.subgroup_size != 0;
  require(has_bfloat16_type, "EXT_bfloat16");
  const bool has_bytes = kernel.operand_dtype == DType::Int8;
  const bool uses_integer_dot = has_bytes && kernel.features.integer_dot;
  require(kernel.features.float_controls || has_bfloat16_type || uses_integer_dot,
          "EXT_spirv_intrinsics");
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
         define("BFLOAT16_OPERANDS", static_cast<int>(is_bfloat16)) +
         define("HAS_BFLOAT16_TYPE", static_cast<int>(has_bfloat16_type)) +
         define("INTEGER_OPERANDS", static_cast<int>(has_bytes)) +
         define("INTEGER_DOT", static_cast<int>(uses_integer_dot)) +
         define("Operand", is_bfloat16 ? "bfloat16_t" : "float16_t") +
         define("HALF_ROUNDING", static_cast<int>(kernel.features.half_rounding)) +
         define("GROUP", "(first_group + int(gl_WorkGroupID.x))") +
         define("DIVIDE(a, b)", "int(uint(a) / uint(b))") +
         define("DIVIDE_REST(a, b)", "int(uint(a) % uint(b))") +
         "layout(local_size_x = THREADS) in;\n" + memory.declarations();
}

Shader generate_shader(const Kernel& kernel, const Tile& tile, const std::vector<Buffer>& buffers,
                       const DeviceProfile& profile, const Reach& reach) {
  const bool in_subgroups = kernel.kind->uses_subgroups(kernel, tile, profile);
  Shader shader{.bindings = reach.is_unbound ? 0 : static_cast<int>(kernel.bindings.size()),
                .push_constant_bytes = kernel.push_constant_bytes(reach),
                .subgroup_size = in_subgroups ? profile.subgroup_size : 0,
                .uses_matrix_units = kernel.uses_matrix_units};
  glsl::Memory memory(kernel, buffers, reach);
  std::string body =
      reporting_overflow(kernel, memory, kernel.kind->emit(kernel, tile, profile, memory));
  if (profile.tuning.emulate_matrix_registers) body = with_loops_rolled(std::move(body));
  shader.source = shader_preamble(kernel, tile.threads, shader, memory) + embedded::ops +
                  embedded::int64 + (reach.is_wide ? embedded::wide_integers : "") + body;
  return shader;
}

}  // namespace pumice
