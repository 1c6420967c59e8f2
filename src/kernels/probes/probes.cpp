#include "kernels/probes/probes.h"

#include "embedded_glsl.h"
#include "kernels/glsl/holes.h"
#include "kernels/glsl/shader.h"

namespace pumice {

Shader fragment_probe_shader(DType operands) {
  constexpr int kThreads = 32;
  Shader shader{.bindings = 1,
                .push_constant_bytes = 4,
                .subgroup_size = kThreads,
                .uses_matrix_units = true};
  const Kernel nothing{.features = {.matrix_registers = true}, .operand_dtype = operands};
  const std::vector<Buffer> buffers;
  shader.source = shader_preamble(nothing, kThreads, shader, glsl::Memory(nothing, buffers)) +
                  glsl::define("EMULATED_FRAGMENTS", 0) + embedded::ops + embedded::fragments +
                  embedded::fragments_probe;
  return shader;
}

Shader halves_probe_shader() {
  return {.source = embedded::halves_probe, .bindings = 1, .push_constant_bytes = 4};
}

}  // namespace pumice
