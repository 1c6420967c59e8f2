// What PyTorch's operators become when a model is traced on CUDA. Each is the usual one by another
// name.
#include "ops/functions.h"
#include "ops/table.h"

namespace pumice::ops {
namespace {

Bound given_or_none(const Call& call, std::string_view name) {
  return call.given(name) ? call[name] : Bound();
}

// Flash attention aligns a causal mask with the last key, and the others with the first.
Value fused_attention(const Call& call, bool aligns_with_last) {
  const Value query = call.tensor("query");
  const Shape plane{query.shape(-2), call.tensor("key").shape(-2)};
  Bound mask = given_or_none(call, "attn_bias");
  bool is_causal = call.flag("is_causal");
  if (is_causal && aligns_with_last && plane[0] != plane[1]) {
    const Coordinates at = axes_of(plane);
    mask = {iota(call.graph, plane, less(at[1] - plane[1], at[0] - plane[0] + 1), DType::Bool)};
    is_causal = false;
  }
  return invoke(call.graph, "scaled_dot_product_attention",
                {call["query"],
                 call["key"],
                 call["value"],
                 mask,
                 call["dropout_p"],
                 {is_causal},
                 call["scale"],
                 {query.rank() > 2}})[0];
}

Value cudnn_convolution(const Call& call, bool is_transposed) {
  return invoke(
      call.graph, "convolution",
      {call["input"],
       call["weight"],
       given_or_none(call, "bias"),
       call["stride"],
       call["padding"],
       call["dilation"],
       {is_transposed},
       given_or_none(call, "output_padding"),
       call.given("groups") ? call["groups"]
                            : Bound{Scalar{DType::Int64, call.tensor("input").shape(1)}}})[0];
}

Values cudnn_layers(const Call& call) {
  constexpr std::array kModes{"rnn_relu.input", "rnn_tanh.input", "lstm.input", "gru.input"};
  if (!call.integers("batch_sizes").empty()) fail("its sequence must not be packed");
  const Bound state = call.given("cx") ? Bound{Bound::List{call["hx"], call["cx"]}} : call["hx"];
  return invoke(call.graph, kModes.at(call.integer("mode")),
                {call["input"],
                 state,
                 call["weight"],
                 {call.integer("weight_stride0") >= 4},
                 call["num_layers"],
                 call["dropout"],
                 call["train"],
                 call["bidirectional"],
                 call["batch_first"]});
}

// The gates of a cell from the input or from the state, each with its bias.
Values gates_of(const Call& call, std::string_view side, int count) {
  Value all = widen(call.tensor(fmt::format("{}_gates", side)));
  if (const std::string bias = fmt::format("{}_bias", side); call.given(bias))
    all = all + call.operand(bias, all.dtype());
  const Expr units = all.shape(1) / count;
  Values gates;
  for (int i = 0; i < count; ++i) gates.push_back(slice(all, 1, i * units, units));
  return gates;
}

Values fused_lstm_cell(const Call& call) {
  const Values a = gates_of(call, "input", 4);
  const Values b = gates_of(call, "hidden", 4);
  const Value memory =
      sigmoid(a[1] + b[1]) * widen(call.tensor("cx")) + sigmoid(a[0] + b[0]) * tanh(a[2] + b[2]);
  const DType dtype = call.tensor("cx").dtype();
  return {cast(sigmoid(a[3] + b[3]) * tanh(memory), dtype), cast(memory, dtype)};
}

Value fused_gru_cell(const Call& call) {
  const Values a = gates_of(call, "input", 3);
  const Values b = gates_of(call, "hidden", 3);
  const Value fresh = tanh(a[2] + sigmoid(a[0] + b[0]) * b[2]);
  return cast((widen(call.tensor("hx")) - fresh) * sigmoid(a[1] + b[1]) + fresh,
              call.tensor("hx").dtype());
}

}  // namespace

void define_cuda(Table& table) {
  using C = const Call&;
  const auto attention = [](C call) { return fused_attention(call, false); };
  table.define(
      "_scaled_dot_product_efficient_attention",
      "query key value attn_bias compute_log_sumexp dropout_p=0.0 is_causal=False scale=None",
      attention);
  table.define("_scaled_dot_product_cudnn_attention",
               "query key value attn_bias compute_log_sumexp dropout_p=0.0 is_causal=False "
               "return_debug_mask=False scale=None",
               attention);
  table.define("_scaled_dot_product_fused_attention_overrideable",
               "query key value attn_bias=None dropout_p=0.0 is_causal=False "
               "return_debug_mask=False scale=None",
               attention);
  table.define("_scaled_dot_product_flash_attention",
               "query key value dropout_p=0.0 is_causal=False return_debug_mask=False scale=None",
               [](C call) { return fused_attention(call, true); });

  const auto plain = [](C call) { return cudnn_convolution(call, false); };
  table.define("cudnn_convolution",
               "input weight padding stride dilation groups benchmark deterministic allow_tf32",
               plain);
  table.define("_conv_depthwise2d", "input weight kernel_size bias stride padding dilation", plain);
  table.define("cudnn_convolution_transpose",
               "input weight padding output_padding stride dilation groups benchmark deterministic "
               "allow_tf32",
               [](C call) { return cudnn_convolution(call, true); });
  table.define("cudnn_convolution_relu", "input weight bias stride padding dilation groups",
               [=](C call) { return maximum(plain(call), 0); });
  table.define(
      "cudnn_convolution_add_relu", "input weight z alpha bias stride padding dilation groups",
      [=](C call) {
        return maximum(
            plain(call) + call.tensor("z") * (call.given("alpha") ? call.real("alpha") : 1), 0);
      });
  table.define("_convolution _convolution.deprecated",
               "input weight bias stride padding dilation transposed output_padding groups "
               "benchmark deterministic cudnn_enabled allow_tf32=True",
               [](C call) { return cudnn_convolution(call, call.flag("transposed")); });
  table.define("cudnn_grid_sampler", "input grid", [](C call) {
    return invoke(call.graph, "grid_sampler_2d",
                  {call["input"], call["grid"], {int64_t{0}}, {int64_t{0}}, {true}});
  });
  table.define("cudnn_affine_grid_generator", "theta N C H W", [](C call) {
    return invoke(
        call.graph, "affine_grid_generator",
        {call["theta"], {Bound::List{call["N"], call["C"], call["H"], call["W"]}}, {true}});
  });

  table.define("_cudnn_rnn",
               "input weight weight_stride0 weight_buf hx cx mode hidden_size proj_size num_layers "
               "batch_first dropout train "
               "bidirectional batch_sizes dropout_state",
               cudnn_layers);
  table.define("_thnn_fused_lstm_cell",
               "input_gates hidden_gates cx input_bias=None hidden_bias=None", fused_lstm_cell);
  table.define("_thnn_fused_gru_cell",
               "input_gates hidden_gates hx input_bias=None hidden_bias=None", fused_gru_cell);
  table.define("_addmm_activation", "self mat1 mat2 beta=1 alpha=1 use_gelu=False", [](C call) {
    const Value sum =
        invoke(call.graph, "addmm",
               {call["self"], call["mat1"], call["mat2"], call["beta"], call["alpha"]})[0];
    return call.flag("use_gelu") ? invoke(call.graph, "gelu", {{sum}})[0] : maximum(sum, 0);
  });
}

}  // namespace pumice::ops
