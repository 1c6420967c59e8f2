#include "compiler/storage.h"

#include <algorithm>

#include "compiler/placement.h"

namespace pumice {
namespace {

// Decomposed graphs turn a linear layer into one of the products.
bool has_layer_weights(const SourceOp& op) {
  constexpr std::array kLayers{"aten.linear.",    "aten.addmm.",
                               "aten.mm.",        "aten.matmul.",
                               "aten.embedding.", "aten._transformer_encoder_layer_fwd."};
  return std::ranges::any_of(kLayers,
                             [&](const char* name) { return op.target.starts_with(name); });
}

// A mixture of experts multiplies by a stack of matrices.
bool may_have_experts(const SourceOp& op) {
  constexpr std::array kProducts{"aten.bmm.",    "aten.baddbmm.",     "aten.matmul.",
                                 "aten.einsum.", "aten._grouped_mm.", "transformers.grouped_mm"};
  return std::ranges::any_of(kProducts,
                             [&](const char* name) { return op.target.starts_with(name); });
}

}  // namespace

std::optional<std::string> adopt_packing(const PackedWith& packed, Options& options) {
  if (packed.weights == Weights::Model) return std::nullopt;
  const auto given =
      std::tuple(options.weights, options.weight_group_size, options.weights_exempt_paths);
  const auto stored = std::tuple(packed.weights, packed.group_size, packed.exempt_paths);
  std::tie(options.weights, options.weight_group_size, options.weights_exempt_paths) = stored;
  const Options usual;
  if (given == stored ||
      given == std::tie(usual.weights, usual.weight_group_size, usual.weights_exempt_paths))
    return std::nullopt;
  return fmt::format(
      "its weights were packed as {} in groups of {}, and stay so. For other options of weights, "
      "use the "
      "file that it was packed from",
      packed.weights == Weights::Int8 ? "int8" : "int4", packed.group_size);
}

passes::Settings storage_for(const std::vector<SourceOp>& ops, const Options& options,
                             std::vector<std::string>& notes) {
  constexpr int kLargestGroup = 4096;
  const int group = options.weight_group_size;
  if (group < kVectorHalves || group > kLargestGroup || group % kVectorHalves != 0)
    fail("weight_group_size must be a multiple of {} up to {}; it got {}", kVectorHalves,
         kLargestGroup, group);
  passes::Settings settings{
      .half_precision = options.precision != Precision::Model,
      .half_dtype = options.precision == Precision::Bf16 ? DType::BFloat16 : DType::Float16};
  for (const std::string& glob : options.fp32_paths) {
    bool is_used = false;
    for (int op = 0; op < std::ssize(ops); ++op) {
      if (glob == kOwnOps ? !module_glob(ops[op]).empty() : !is_under(glob, ops[op])) continue;
      settings.float32_ops.insert(op);
      is_used = true;
    }
    if (!is_used) notes.push_back(fmt::format("\"{}\" in fp32_paths matches no op", glob));
  }
  if (options.weights == Weights::Model) return settings;
  settings.weight_bits = options.weights == Weights::Int8 ? 8 : 4;
  settings.weight_group_size = group;

  for (int op = 0; op < std::ssize(ops); ++op) {
    if (has_layer_weights(ops[op])) settings.quantized_ops.insert(op);
    if (may_have_experts(ops[op])) settings.stack_ops.insert(op);
  }
  for (const std::string& glob : options.weights_exempt_paths) {
    bool is_used = false;
    for (int op = 0; op < std::ssize(ops); ++op) {
      if (!(has_layer_weights(ops[op]) || may_have_experts(ops[op])) || !is_under(glob, ops[op]))
        continue;
      settings.quantized_ops.erase(op);
      settings.stack_ops.erase(op);
      is_used = true;
    }
    if (!is_used)
      notes.push_back(
          fmt::format("weights_exempt_paths: {} matches no linear or embedding layer", glob));
  }
  return settings;
}

}  // namespace pumice
