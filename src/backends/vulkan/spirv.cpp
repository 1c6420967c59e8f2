#include "backends/vulkan/spirv.h"

#include <glslang/Public/ResourceLimits.h>
#include <glslang/Public/ShaderLang.h>
#include <glslang/SPIRV/GlslangToSpv.h>

namespace pumice::vulkan {

std::vector<uint32_t> compile_to_spirv(const Shader& shader) {
  constexpr int kGlslVersion = 450;
  [[maybe_unused]] static const bool initialized = glslang::InitializeProcess();
  const auto rules = static_cast<EShMessages>(EShMsgSpvRules | EShMsgVulkanRules);
  const char* source = shader.source.c_str();
  glslang::TShader unit(EShLangCompute);
  unit.setStrings(&source, 1);
  unit.setEnvInput(glslang::EShSourceGlsl, EShLangCompute, glslang::EShClientVulkan, 100);
  unit.setEnvClient(glslang::EShClientVulkan, shader.uses_matrix_units
                                                  ? glslang::EShTargetVulkan_1_3
                                                  : glslang::EShTargetVulkan_1_1);
  unit.setEnvTarget(glslang::EShTargetSpv, shader.uses_matrix_units ? glslang::EShTargetSpv_1_6
                                                                    : glslang::EShTargetSpv_1_3);
  if (!unit.parse(GetDefaultResources(), kGlslVersion, false, rules)) {
    fail("its shader does not compile: {}", unit.getInfoLog());
  }
  glslang::TProgram program;
  program.addShader(&unit);
  if (!program.link(rules)) fail("its shader does not link: {}", program.getInfoLog());
  std::vector<uint32_t> words;
  glslang::GlslangToSpv(*program.getIntermediate(EShLangCompute), words);
  return words;
}

}  // namespace pumice::vulkan
