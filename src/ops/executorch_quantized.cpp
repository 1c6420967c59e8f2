// The quantised kernels of ExecuTorch's runtime, as dequantising and then the plain operator.
#include "ops/codes.h"
#include "ops/executorch.h"
#include "ops/functions.h"
#include "ops/table.h"

namespace pumice::ops {
namespace {

Value quantized_embedding(const Call& call, int bits) {
  Value codes = of_rank(call.tensor("weight"), 2, "weight");
  CodeRange range = stated_range(call, codes.dtype());
  if (bits < 8) {
    const FirstCode first = bits == 4 ? FirstCode::InHighBits : FirstCode::InLowBits;
    codes = unpack_codes(codes, bits, first, codes.shape(1) * (8 / bits));
    range = CodeRange::of_bits(bits);
  }
  const Value scales = call.tensor("scales");
  const DType result = call.dtype("dtype", scales.dtype());
  const Value table = dequantize_rows(codes, scales, optional_tensor(call, "zero_points"), range,
                                      promote(result, scales.dtype()));
  return cast(take(table, 0, call.tensor("indices")), result);
}

// Each row of the weight has its own scales, whichever side the rows are on.
Value mixed_weight(const Call& call) {
  const Value codes = call.tensor("weight");
  return dequantize_rows(codes, call.tensor("scales"), optional_tensor(call, "zero_points"),
                         CodeRange::of(codes.dtype()), call.tensor("input").dtype());
}

Value quantized_sum(const Call& call) {
  const DType dtype = call.tensor("a").dtype();
  const auto parameter = [&](std::string_view of, std::string_view name) {
    return call.operand(fmt::format("{}_{}", of, name), DType::Float32);
  };
  const auto term = [&](const std::string& name) {
    return dequantize(call.tensor(name), parameter(name, "scale"), parameter(name, "zero_point"),
                      stated_range(call, dtype, name + "_"), DType::Float32);
  };
  return cast(quantize(term("a") + term("b"), parameter("out", "scale"),
                       parameter("out", "zero_point"), stated_range(call, dtype, "out_")),
              dtype);
}

// Each token of each head has a scale and a zero point.
Value quantized_attention(const Call& call) {
  const auto in_order = [&](Value x) {
    return call.flag("is_seq_at_dim_2") ? transpose(of_rank(x, 4, "input"), 1, 2) : x;
  };
  const auto real = [&](std::string_view name) {
    const Value codes = call.tensor(name);
    return Bound{in_order(dequantize(codes, call.tensor(fmt::format("{}_scales", name)),
                                     call.tensor(fmt::format("{}_zero_points", name)),
                                     CodeRange::of(codes.dtype()), DType::Float32))};
  };
  return in_order(invoke(call.graph, ":llama.custom_sdpa.default",
                         {real("q"), real("k"), real("v"), call["start_pos"], call["attn_mask"],
                          call["dropout_p"], call["is_causal"], call["scale"]})[0]);
}

}  // namespace

void define_executorch_quantized(Table& table) {
  for (const auto& [name, bits] : {std::pair{"byte", 8}, {"4bit", 4}, {"2bit", 2}}) {
    table.define(fmt::format(":quantized_decomposed.embedding_{0}.default "
                             ":quantized_decomposed.embedding_{0}.dtype",
                             name),
                 "weight scales zero_points quant_min quant_max indices dtype=None",
                 [bits = bits](const Call& call) { return quantized_embedding(call, bits); });
  }
  table.define(
      ":quantized_decomposed.mixed_mm.default", "input weight scales zero_points",
      [](const Call& call) { return general_matmul(call.tensor("input"), mixed_weight(call)); });
  table.define(":quantized_decomposed.mixed_linear.default",
               "input weight scales zero_points dtype=None", [](const Call& call) {
                 const Value x = call.tensor("input");
                 return cast(linear(x, mixed_weight(call)), call.dtype("dtype", x.dtype()));
               });
  table.define(":quantized_decomposed.add.default",
               "a a_scale a_zero_point a_quant_min a_quant_max b b_scale b_zero_point b_quant_min "
               "b_quant_max out_scale out_zero_point out_quant_min out_quant_max",
               quantized_sum);
  table.define(":llama.custom_quantized_sdpa.default",
               "q k v start_pos attn_mask dropout_p is_causal scale q_zero_points q_scales "
               "k_zero_points k_scales v_zero_points v_scales is_seq_at_dim_2=False",
               quantized_attention);
}

}  // namespace pumice::ops
