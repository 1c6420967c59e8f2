#include "frontends/pte/operators.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>

namespace pumice::pte {
namespace {

using Renames = std::map<std::string_view, std::string_view>;

std::string renamed(const Renames& renames, const std::string& name) {
  return renames.contains(name) ? std::string(renames.at(name)) : name;
}

// Layouts are ours to choose, so these are the ops that they stand for.
std::string without_dim_order(const std::string& target) {
  static const Renames kPlain{
      {"dim_order_ops._to_dim_order_copy.default", "aten._to_copy.default"},
      {"dim_order_ops._clone_dim_order.default", "aten.clone.default"},
      {"dim_order_ops._empty_dim_order.default", "aten.empty.memory_format"}};
  return renamed(kPlain, target);
}

std::string python_target(const std::string& function) {
  if (function.starts_with("sym_")) return "torch." + function;
  if (function == "round") return "builtins.round";
  return (function == "trunc" || function == "ceil" ? "math." : "_operator.") + function;
}

// Most out-variants are named "out" or "X_out", after the overload "default" or "X".
std::string functional_overload(const std::string& op, const std::string& overload) {
  static const Renames kIrregular{{"aten.add.out", "Tensor"},
                                  {"aten.any.all_out", "default"},
                                  {"aten.any.out", "dim"},
                                  {"aten.arange.start_out", "start_step"},
                                  {"aten.copysign.out", "Tensor"},
                                  {"aten.div.out", "Tensor"},
                                  {"aten.div.out_mode", "Tensor_mode"},
                                  {"aten.empty.out", "memory_format"},
                                  {"aten.max.dim_max", "dim"},
                                  {"aten.max.unary_out", "default"},
                                  {"aten.mean.dtype_out", "default"},
                                  {"aten.mean.out", "dim"},
                                  {"aten.min.dim_min", "dim"},
                                  {"aten.min.unary_out", "default"},
                                  {"aten.mul.out", "Tensor"},
                                  {"aten.prod.int_out", "dim_int"},
                                  {"aten.sort.values_stable", "stable"},
                                  {"aten.sub.out", "Tensor"},
                                  {"aten.sum.IntList_out", "dim_IntList"},
                                  {"aten.var.out", "dim"}};
  static const Renames kOfAnyOp{{"", "default"},
                                {"out", "default"},
                                {"values", "default"},
                                {"grad_input", "default"},
                                {"dim_values", "dim"}};
  constexpr std::string_view kSuffix = "_out";
  if (const auto found = kIrregular.find(op + "." + overload); found != kIrregular.end()) {
    return std::string(found->second);
  }
  if (op.starts_with("quantized_decomposed.") && overload == "Tensor_out") return "tensor";
  if (overload.ends_with(kSuffix)) return overload.substr(0, overload.size() - kSuffix.size());
  return renamed(kOfAnyOp, overload);
}

}  // namespace

std::optional<DType> dtype_of(int64_t code) {
  switch (code) {
    case 0: return DType::UInt8;
    case 1: return DType::Int8;
    case 2: return DType::Int16;
    case 3: return DType::Int32;
    case 4: return DType::Int64;
    case 5: return DType::Float16;
    case 6: return DType::Float32;
    case 7: return DType::Float64;
    case 11: return DType::Bool;
    case 15: return DType::BFloat16;
    default: return std::nullopt;
  }
}

std::string kernel_target(const std::string& name, const std::string& overload) {
  const size_t colons = name.find("::");
  if (colons == std::string::npos) return name;
  const std::string space = name.substr(0, colons);
  std::string function = name.substr(colons + 2);
  if (space == "executorch_prim" && overload == "Scalar") return python_target(function);
  if (name == "executorch_prim::et_view") return "aten.view_copy.default";
  if (function.ends_with('_') && !function.ends_with("__")) function.pop_back();
  const std::string op = space + "." + function;
  return without_dim_order(op + "." + functional_overload(op, overload));
}

// An op that has no counterpart in ExecuTorch's edge dialect is saved without its namespace.
std::string vulkan_target(const std::string& name) {
  const auto dots = std::ranges::count(name, '.');
  if (dots == 0) return python_target(name);
  if (dots > 1) return without_dim_order(name);
  const bool is_llama = name.find("sdpa") != std::string::npos || name.starts_with("update_cache");
  if (name.starts_with("sdpa.") || name.starts_with("adamw_step.")) return "et_vk." + name;
  return (is_llama ? "llama." : "aten.") + name;
}

std::optional<size_t> arguments_before_dtype(const std::string& target) {
  static const std::map<std::string_view, size_t> kCounts{
      {"aten._to_copy.default", 1},      {"aten.arange.default", 1},
      {"aten.arange.start_step", 3},     {"aten.clone.default", 1},
      {"aten.cumprod.default", 2},       {"aten.cumsum.default", 2},
      {"aten.empty.memory_format", 1},   {"aten.empty_permuted.default", 2},
      {"aten.empty_strided.default", 2}, {"aten.full.default", 2},
      {"aten.full_like.default", 2},     {"aten.linalg_vector_norm.default", 4},
      {"aten.mean.default", 1},          {"aten.mean.dim", 3},
      {"aten.ones.default", 1},          {"aten.ones_like.default", 1},
      {"aten.prod.default", 1},          {"aten.prod.dim_int", 3},
      {"aten.scalar_tensor.default", 1}, {"aten.sum.default", 1},
      {"aten.sum.dim_IntList", 3},       {"aten.zeros.default", 1},
      {"aten.zeros_like.default", 1}};
  return kCounts.contains(target) ? std::optional(kCounts.at(target)) : std::nullopt;
}

std::vector<DtypeArgument> dtype_arguments(const std::string& target) {
  static const std::map<std::string_view, std::vector<DtypeArgument>> kOfAnyOverload{
      {"et_vk.embedding_q4gsw", {{5, 0}}},
      {"quantized_decomposed.choose_qparams_symmetric", {{4, {}}}},
      {"quantized_decomposed.dequantize_per_channel", {{7, 0}}},
      {"quantized_decomposed.dequantize_per_channel_group", {{7, 0}}},
      {"quantized_decomposed.dequantize_per_tensor", {{6, 0}}},
      {"quantized_decomposed.dequantize_per_token", {{6, 0}}},
      {"quantized_decomposed.embedding_2bit", {{6, 0}}},
      {"quantized_decomposed.embedding_4bit", {{6, 0}}},
      {"quantized_decomposed.embedding_byte", {{6, 0}}},
      {"quantized_decomposed.mixed_linear", {{4, 0}}},
      {"quantized_decomposed.quantize_per_channel", {{6, 0}}},
      {"quantized_decomposed.quantize_per_channel_group", {{5, 0}}},
      {"quantized_decomposed.quantize_per_tensor", {{5, 0}}},
      {"quantized_decomposed.quantize_per_token", {{5, 0}}},
      {"torchao.choose_qparams_affine", {{3, {}}, {7, 0}, {8, 1}}},
      {"torchao.dequantize_affine", {{7, 0}}},
      {"torchao.quantize_affine", {{4, 0}}}};
  const auto found = kOfAnyOverload.find(std::string_view(target).substr(0, target.rfind('.')));
  return found == kOfAnyOverload.end() ? std::vector<DtypeArgument>() : found->second;
}

std::vector<size_t> written_arguments(const std::string& target) {
  if (target.starts_with("llama.update_cache")) return {1};
  if (target == "llama.sdpa_with_kv_cache.default") return {3, 4};
  if (target == "et_vk.adamw_step.default") return {0, 1, 2};
  return {};
}

std::string refusal_of_delegate(const std::string& backend) {
  static const Renames kProducts{
      {"CoreMLBackend", "Core ML"}, {"QnnBackend", "QNN"}, {"MPSBackend", "MPS"}};
  return fmt::format(
      "only the {} runtime can run this partition. Export the model with XnnpackPartitioner, "
      "VulkanPartitioner or no partitioner, or save it with torch.export.save",
      renamed(kProducts, backend));
}

}  // namespace pumice::pte
