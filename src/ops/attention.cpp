#include <cmath>

#include "ops/functions.h"
#include "ops/table.h"

namespace pumice::ops {
namespace {

// Lets each group of query heads see its one key or value head.
Value share_heads(Value x, const Expr& heads) {
  if (x.shape(-3) == heads || x.shape(-3) == 1) return x;
  const int axis = x.rank() - 3;
  Shape shape = x.shape();
  shape[axis] = heads;
  Coordinates source = axes_of(shape);
  source[axis] = source[axis] / (heads / x.shape(axis));
  return reindex(x, shape, source);
}

Value attention(const Call& call) {
  refuse_training(call.real("dropout_p") > 0);
  Values inputs{call.tensor("query"), call.tensor("key"), call.tensor("value")};
  const DType dtype = inputs[0].dtype();
  Shape batch;
  for (Value& x : inputs) {
    if (x.dtype() != dtype || !is_floating(dtype) || x.rank() < 2) {
      fail("its inputs must be matrices of one floating dtype");
    }
    if (call.flag("enable_gqa")) x = share_heads(x, inputs[0].shape(-3));
    batch = broadcast_shapes(call.graph, batch, part(x.shape(), 0, x.rank() - 2));
  }
  for (Value& x : inputs) x = broadcast_to(x, joined(batch, Shape{x.shape(-2), x.shape(-1)}));
  const Expr depth = inputs[0].shape(-1);
  require_equal(call.graph, depth, inputs[1].shape(-1), "the head sizes of queries and keys");
  require_equal(call.graph, inputs[1].shape(-2), inputs[2].shape(-2),
                "the lengths of keys and values");
  const Shape shape = joined(batch, Shape{inputs[0].shape(-2), inputs[2].shape(-1)});
  if (product(shape) == 0 || inputs[1].shape(-2) == 0) return full(call.graph, shape, {}, dtype);

  double scale = 1;
  if (call.given("scale") && !call["scale"].as<Scalar>()) {
    scale = call.real("scale");
  } else if (call.given("scale")) {
    inputs[0] = inputs[0] * call.operand("scale", dtype);
  } else if (depth.is_constant()) {
    scale = 1 / std::sqrt(static_cast<double>(std::max<int64_t>(depth.offset(), 1)));
  } else {
    inputs[0] = inputs[0] * rsqrt(iota(call.graph, {}, depth, dtype));
  }
  if (call.given("attn_mask")) {
    Value bias = call.tensor("attn_mask");
    if (bias.dtype() == DType::Bool) {
      bias =
          where(bias, full(call.graph, {}, {}, dtype), full(call.graph, {}, lowest(dtype), dtype));
    }
    inputs.push_back(
        broadcast_to(bias, joined(batch, Shape{inputs[0].shape(-2), inputs[1].shape(-2)})));
  }
  return add_node(prim::Attention{scale, call.flag("is_causal"), call.given("attn_mask")},
                  {dtype, shape}, inputs);
}

// A whole nn.TransformerEncoderLayer, as a strict export without gradients saves it.
Value encoder_layer(const Call& call) {
  enum MaskType : uint8_t { kPositions, kKeyPadding };
  Graph& graph = call.graph;
  Value x = of_rank(call.tensor("src"), 3, "input");
  const Expr heads = call.size("num_heads");
  const auto project = [&](Value input, std::string_view layer) {
    return linear(input, call.tensor(fmt::format("{}_weight", layer)),
                  call.tensor(fmt::format("{}_bias", layer)));
  };
  const auto attend = [&](Value input) {
    const Value all =
        reshape(project(input, "qkv"), {x.shape(0), x.shape(1), 3, heads, x.shape(2) / heads});
    std::vector<Bound> arguments;
    for (int i = 0; i < 3; ++i) arguments.push_back({transpose(select(all, 2, i), 1, 2)});
    if (call.given("mask")) {
      const Value allowed = ~call.operand("mask", DType::Bool);
      const bool per_key = call.given("mask_type") && call.integer("mask_type") == kKeyPadding;
      arguments.push_back({per_key ? reshape(allowed, {x.shape(0), 1, 1, x.shape(1)}) : allowed});
    }
    const Value mixed = invoke(graph, "scaled_dot_product_attention", arguments)[0];
    return project(reshape(transpose(mixed, 1, 2), x.shape()), "proj");
  };
  const auto feed_forward = [&](Value input) {
    return project(
        invoke(graph, call.flag("use_gelu") ? "gelu" : "relu", {{project(input, "ffn1")}})[0],
        "ffn2");
  };
  const auto residual = [&](const auto& block, std::string_view norm) {
    const auto normalize = [&](Value input) {
      return invoke(graph, "layer_norm",
                    {{input},
                     call["embed_dim"],
                     call[fmt::format("{}_weight", norm)],
                     call[fmt::format("{}_bias", norm)],
                     call["eps"]})[0];
    };
    return call.flag("norm_first") ? x + block(normalize(x)) : normalize(x + block(x));
  };
  x = residual(attend, "norm1");
  return residual(feed_forward, "norm2");
}

}  // namespace

void define_attention(Table& table) {
  table.define(
      "_transformer_encoder_layer_fwd",
      "src embed_dim num_heads qkv_weight qkv_bias proj_weight proj_bias use_gelu norm_first eps "
      "norm1_weight norm1_bias norm2_weight norm2_bias ffn1_weight ffn1_bias ffn2_weight ffn2_bias "
      "mask=None mask_type=None",
      encoder_layer);
  table.define("scaled_dot_product_attention",
               "query key value attn_mask=None dropout_p=0.0 is_causal=False scale=None "
               "enable_gqa=False",
               attention);
  // What torch.compile makes of it. The second result is for the backward pass.
  table.define("_scaled_dot_product_flash_attention_for_cpu",
               "query key value dropout_p=0.0 is_causal=False attn_mask=None scale=None "
               "enable_gqa=True",
               attention);
}

}  // namespace pumice::ops
