#include "compiler/storage.h"

#include <algorithm>

#include "compiler/placement.h"
#include "ir/weight_formats.h"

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

}  // namespace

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
  settings.weight_format = min_max_format(options.weights == Weights::Int8 ? 8 : 4, group);

  for (int op = 0; op < std::ssize(ops); ++op) {
    if (has_layer_weights(ops[op])) settings.quantized_ops.insert(op);
  }
  for (const std::string& glob : options.weights_exempt_paths) {
    bool is_used = false;
    for (int op = 0; op < std::ssize(ops); ++op) {
      if (!has_layer_weights(ops[op]) || !is_under(glob, ops[op])) continue;
      settings.quantized_ops.erase(op);
      is_used = true;
    }
    if (!is_used)
      notes.push_back(
          fmt::format("weights_exempt_paths: {} matches no linear or embedding layer", glob));
  }
  return settings;
}

}  // namespace pumice
