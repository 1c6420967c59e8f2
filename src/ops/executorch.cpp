// ExecuTorch's own float operators. One that writes to arguments gives their new values after its
// results, and the reader puts them back.
#include "ops/executorch.h"

#include <bit>
#include <cmath>

#include "ops/functions.h"
#include "ops/table.h"

namespace pumice::ops {
namespace {

// The largest double stands for no limit.
Value clamp_result(const Call& call, Value x) {
  const auto limit = [&](std::string_view name) {
    const auto* real = call[name].as<double>();
    return real && std::abs(*real) >= std::numeric_limits<float>::max() ? Bound() : call[name];
  };
  if (limit("min").as<std::monostate>() && limit("max").as<std::monostate>()) return x;
  return invoke(call.graph, "clamp", {{x}, limit("min"), limit("max")})[0];
}

Value convolve_and_clamp(const Call& call) {
  std::vector<Bound> arguments;
  for (const char* name : {"input", "weight", "bias", "stride", "padding", "dilation", "transposed",
                           "output_padding", "groups"}) {
    arguments.push_back(call[name]);
  }
  return clamp_result(call, invoke(call.graph, "convolution", arguments)[0]);
}

Value delegate_rms_norm(const Call& call) {
  const Value x = call.tensor("x");
  const Value wide = widen(x);
  const Value scale = rsqrt(mean(wide * wide, {wrap_axis(-1, x.rank())}) + call.real("eps"));
  return cast(wide * scale * call.operand("weight", wide.dtype()), x.dtype());
}

// The (x, y) centre of each cell of a feature map.
Value grid_priors(const Call& call) {
  const Value map = call.tensor("self");
  const Shape cells{map.shape(-2), map.shape(-1), 1};
  const Value like = full(call.graph, cells, {}, DType::Float32);
  const Value steps = concat(
      {positions_along(like, 1, DType::Float32), positions_along(like, 0, DType::Float32)}, 2);
  return reshape((steps + call.real("offset")) * call.real("stride"), {product(cells), 2});
}

// `start`, `start` + 1 and so on. The start may be a size, or a tensor that stays on the device.
Value positions_from(const Call& call, std::string_view start, const Expr& length) {
  return count_up(call.graph, length, DType::Int64) +
         reshape(call.operand(start, DType::Int64), {});
}

Value rows_from(const Call& call, Value table, int axis, std::string_view start,
                const Expr& length) {
  const auto* fixed = call[start].as<int64_t>();
  if (!fixed) return take(table, axis, positions_from(call, start, length));
  return invoke(call.graph, "narrow",
                {{table}, {int64_t{axis}}, {*fixed}, {Scalar{.numerator = length}}})[0];
}

Value element_of(const Call& call) {
  if (!call.given("dim")) return reshape(call.tensor("self"), {});
  return reshape(invoke(call.graph, "select.int", {call["self"], call["dim"], call["index"]})[0],
                 {});
}

// Rotates neighbours along the last axis. `cos` and `sin` have one value for each pair.
Value rotate_pairs(Value x, Value cos, Value sin) {
  const int last = wrap_axis(-1, x.rank());
  const Value wide = widen(x);
  const Expr& width = x.shape(last);
  x.graph->require(equal(width % 2, 0), "an even head size");
  require_equal(*x.graph, cos.shape(-1) * 2, width, "the rotated pairs and the head size");
  const auto for_both = [&](Value table) {
    return remap_axis(cast(table, wide.dtype()), table.rank() - 1, width,
                      [](const Expr& at) { return at / 2; });
  };
  const Value partner =
      remap_axis(wide, last, width, [](const Expr& at) { return at / 2 * 2 + 1 - at % 2; });
  const Value sign = iota(*x.graph, {width}, Expr::index(0, width) % 2 * 2 - 1, wide.dtype());
  return cast(wide * for_both(cos) + partner * sign * for_both(sin), x.dtype());
}

// Rotates each element of the first half with one of the second. Any rest is left as it is.
Value rotate_halves(Value x, Value cos, Value sin) {
  const Expr width = cos.shape(-1);
  x.graph->require(equal(width % 2, 0) * less(width, x.shape(3) + 1),
                   "an even number of rotated elements, within the head size");
  const Value wide = widen(slice(x, 3, 0, width));
  const Value partner =
      remap_axis(wide, 3, width, [&](const Expr& at) { return (at + width / 2) % width; });
  const Value sign =
      iota(*x.graph, {width}, 1 - less(Expr::index(0, width), width / 2) * 2, wide.dtype());
  const Value turned =
      cast(wide * cast(cos, wide.dtype()) + partner * sign * cast(sin, wide.dtype()), x.dtype());
  if (width == x.shape(3)) return turned;
  return concat({turned, slice(x, 3, width, x.shape(3) - width)}, 3);
}

// Queries and keys are [batch, length, heads, size], and tables [length, size] or per head.
Values rotate_both(const Call& call, Value (*rotate)(Value, Value, Value)) {
  const Value queries = of_rank(call.tensor("xq"), 4, "queries");
  const auto table = [&](std::string_view name) {
    Value rows = call.tensor(name);
    if (rows.rank() < 2 || rows.rank() > 4) fail("its tables must have rank 2, 3 or 4");
    if (call.given("start_pos") && rows.rank() == 2) {
      rows = rows_from(call, rows, 0, "start_pos", queries.shape(1));
    }
    return rows.rank() == 2 ? unsqueeze(rows, 1) : rows;
  };
  const Value cos = table("cos");
  const Value sin = table("sin");
  return {rotate(queries, cos, sin), rotate(of_rank(call.tensor("xk"), 4, "keys"), cos, sin)};
}

Value rotate_interleaved(const Call& call) {
  const Value x = of_rank(call.tensor("x"), 3, "input");
  const Value table = reshape(call.tensor("freqs_cis"), {x.shape(1), x.shape(2) / 2, 2});
  return rotate_pairs(x, select(table, 2, 0), select(table, 2, 1));
}

// Caches are [batch, length, heads, size].
Value write_cache(const Call& call, std::string_view cache_name, std::string_view value_name) {
  const Value cache = of_rank(call.tensor(cache_name), 4, "cache");
  const Value value = of_rank(call.operand(value_name, cache.dtype()), 4, "value");
  if (!call.given("indices")) {
    const Value positions = positions_from(call, "start_pos", value.shape(1));
    return invoke(call.graph, "index_copy", {{cache}, {int64_t{1}}, {positions}, {value}})[0];
  }
  const Value batches = unsqueeze(count_up(call.graph, value.shape(0), DType::Int64), 1);
  return invoke(call.graph, "index_put",
                {{cache}, {Bound::List{{batches}, call["indices"]}}, {value}})[0];
}

// The whole cache is attended to under a mask, so that no size depends on the position.
Value attend_to_cache(const Call& call, Value keys, Value values) {
  const Value queries = of_rank(call.tensor("query"), 4, "query");
  const auto heads_first = [&](Value x) {
    return Bound{transpose(cast(of_rank(x, 4, "cache"), queries.dtype()), 1, 2)};
  };
  const Expr length = queries.shape(1);
  Value mask;
  if (call.given("attn_mask")) {
    mask = call.operand("attn_mask", queries.dtype());
  } else {
    const Value own = unsqueeze(positions_from(call, "start_pos", length), 1);
    const Value last = call.flag("is_causal") ? own : slice(own, 0, length - 1, 1);
    mask = count_up(call.graph, of_rank(keys, 4, "cache").shape(1), DType::Int64) <= last;
  }
  const Value mixed = invoke(call.graph, "scaled_dot_product_attention",
                             {heads_first(queries),
                              heads_first(keys),
                              heads_first(values),
                              {mask},
                              call["dropout_p"],
                              {false},
                              call["scale"],
                              {true}})[0];
  return transpose(mixed, 1, 2);
}

// A normalised Walsh-Hadamard transform of the last axis. The matrix is a Kronecker product, so
// two small products do the work of a large one.
Value hadamard_transform(const Call& call) {
  const Value x = call.tensor("mat");
  const Expr& width = x.shape(-1);
  if (!width.is_constant() || !std::has_single_bit(static_cast<uint64_t>(width.offset()))) {
    fail("its last size must be a fixed power of two");
  }
  const auto matrix = [&](int bits) {
    const Expr size = int64_t{1} << bits;
    Expr shared_bits = 0;
    for (int bit = 0; bit < bits; ++bit) {
      const auto bit_of = [&](int axis) {
        return Expr::index(axis, size) / (int64_t{1} << bit) % 2;
      };
      shared_bits = shared_bits + bit_of(0) * bit_of(1);
    }
    return iota(call.graph, {size, size}, 1 - shared_bits % 2 * 2, x.dtype()) *
           std::pow(2.0, -0.5 * bits);
  };
  const int bits = std::countr_zero(static_cast<uint64_t>(width.offset()));
  const Value left = matrix(bits / 2);
  const Value right = matrix(bits - bits / 2);
  const Value blocks = reshape(x, {x.type().size() / width, left.shape(0), right.shape(0)});
  return reshape(matmul(left, matmul(blocks, right)), x.shape());
}

// A linear-attention recurrence, unrolled. Its inputs are [batch, heads, length, size].
Values gated_delta_rule(const Call& call) {
  constexpr int64_t kLongest = 1024;
  const Value queries = of_rank(call.tensor("query"), 4, "query");
  const Value keys = of_rank(call.tensor("key"), 4, "key");
  const Value values = of_rank(call.tensor("value"), 4, "value");
  const Value beta = unsqueeze(of_rank(call.tensor("beta"), 3, "beta"), 3);
  const Value given_decay = call.tensor("decay");
  const Value decay = given_decay.rank() == 3 ? unsqueeze(given_decay, 3) : given_decay;
  const Expr length = queries.shape(2);
  if (!length.is_constant() || length.offset() < 1 || length.offset() > kLongest) {
    fail("its sequence must have a fixed length of at most {}", kLongest);
  }
  for (const Value x : {keys, values, beta, of_rank(decay, 4, "decay")}) {
    require_equal(call.graph, x.shape(2), length, "the lengths of its inputs");
  }
  const Expr group = queries.shape(1) / keys.shape(1);
  require_equal(call.graph, group * keys.shape(1), queries.shape(1), "the heads and their groups");
  Value state = of_rank(call.tensor("initial_state"), 4, "state");
  Values outputs;
  for (int64_t step = 0; step < length.offset(); ++step) {
    const auto row = [&](Value x) { return slice(x, 2, step, 1); };
    const auto column = [&](Value x) { return transpose(row(x), 2, 3); };
    state = state * column(decay);
    state = state + column(keys) * ((row(values) - sum(state * column(keys), {2})) * row(beta));
    const Value shared =
        remap_axis(state, 1, queries.shape(1), [&](const Expr& head) { return head / group; });
    outputs.push_back(sum(shared * column(queries), {2}));
  }
  return {concat(outputs, 2), state};
}

// The mean cross-entropy over labels that are not negative, and its gradient.
Values cross_entropy_and_gradient(const Call& call) {
  const Value logits = of_rank(call.tensor("logits"), 2, "logits");
  const Value labels = unsqueeze(of_rank(call.operand("labels", DType::Int64), 1, "labels"), 1);
  const Value chosen = equals(positions_along(logits, 1, DType::Int64), labels);
  const double count = call.real("n_valid");
  const Value loss = sum(where(chosen, -log_softmax(logits, 1), 0), {0, 1}) / count;
  const Value gradient = (softmax(logits, 1) - cast(chosen, logits.dtype())) / count;
  return {reshape(loss, {}), where(labels >= 0, gradient, 0)};
}

Values adamw_step(const Call& call) {
  const auto wide = [&](std::string_view name) { return widen(call.tensor(name)); };
  const auto blend = [&](std::string_view name, Value sample, std::string_view beta) {
    return wide(name) * call.real(beta) + sample * (1 - call.real(beta));
  };
  const Value m = blend("m", wide("grad"), "beta1");
  const Value v = blend("v", wide("grad") * wide("grad"), "beta2");
  const Value step =
      m / call.real("correction1") / (sqrt(v / call.real("correction2")) + call.real("eps"));
  const Value param =
      wide("param") * (1 - call.real("lr") * call.real("weight_decay")) - step * call.real("lr");
  const DType result = call.tensor("grad").dtype();
  return {cast(param, result),
          cast(m, result),
          cast(v, result),
          cast(param, call.tensor("param").dtype()),
          cast(m, call.tensor("m").dtype()),
          cast(v, call.tensor("v").dtype())};
}

void define_vulkan_ops(Table& table) {
  using C = const Call&;
  table.define(":et_vk.prepack.default", "x", [](C call) { return call.tensor("x"); });
  table.define(":et_vk.conv_with_clamp.default",
               "input weight bias stride padding dilation transposed output_padding groups min max",
               convolve_and_clamp);
  for (const char* name : {"add", "sub", "mul", "div"}) {
    table.define(fmt::format(":et_vk.binary_{}_with_clamp.default", name), "input other min max",
                 [op = fmt::format("{}.Tensor", name)](C call) {
                   return clamp_result(call,
                                       invoke(call.graph, op, {call["input"], call["other"]})[0]);
                 });
  }
  table.define(":et_vk.rms_norm.default", "x weight eps", delegate_rms_norm);
  table.define(":et_vk.swiglu.default", "gate up", [](C call) {
    const Value gate = call.tensor("gate");
    return invoke(call.graph, "silu", {{gate}})[0] * call.operand("up", gate.dtype());
  });
  table.define(":et_vk.grid_priors.default", "self stride offset", grid_priors);
  table.define(":et_vk.select_as_symint.default", "self dim index",
               [](C call) { return Scalar{DType::Int64, measure_integer(element_of(call))}; });
  table.define(":et_vk.apply_rotary_emb.default", "xq xk cos sin",
               [](C call) { return rotate_both(call, rotate_pairs); });
  table.define(":et_vk.apply_rotary_emb_hf.default", "xq xk cos sin start_pos",
               [](C call) { return rotate_both(call, rotate_halves); });
  table.define(":et_vk.apply_rotary_emb_interleaved.default", "x freqs_cis", rotate_interleaved);
  table.define(":et_vk.sdpa.default", "q k v attn_mask=None scale=None", [](C call) {
    return invoke(
        call.graph, "scaled_dot_product_attention",
        {call["q"], call["k"], call["v"], call["attn_mask"], {0.0}, {false}, call["scale"]});
  });
  table.define(":et_vk.fused_ce.default", "logits labels n_valid", cross_entropy_and_gradient);
  table.define(":et_vk.adamw_step.default",
               "param m v grad lr beta1 beta2 eps weight_decay correction1 correction2",
               adamw_step);
  table.define(":et_vk.linear_dW.default", "d_out x", [](C call) {
    const auto rows = [](Value x) {
      return reshape(x, {x.type().size() / x.shape(-1), x.shape(-1)});
    };
    return matmul(transpose(rows(call.tensor("d_out")), 0, 1), rows(call.tensor("x")));
  });
}

void define_llama_ops(Table& table) {
  using C = const Call&;
  constexpr std::string_view kOptions = "attn_mask=None dropout_p=0.0 is_causal=False scale=None";
  table.define(":llama.update_cache.default :llama.update_cache_with_indices.default",
               "value cache start_pos indices=None", [](C call) {
                 return Values{full(call.graph, {1}, {}, call.tensor("value").dtype()),
                               write_cache(call, "cache", "value")};
               });
  table.define(
      ":llama.custom_sdpa.default", fmt::format("query key value start_pos {}", kOptions),
      [](C call) { return attend_to_cache(call, call.tensor("key"), call.tensor("value")); });
  // The Vulkan exporter always saves a `seq_len` of 1, so the query's length is used.
  table.define(":llama.sdpa_with_kv_cache.default",
               fmt::format("query key value key_cache value_cache start_pos seq_len {}", kOptions),
               [](C call) {
                 const Value keys = write_cache(call, "key_cache", "key");
                 const Value values = write_cache(call, "value_cache", "value");
                 return Values{attend_to_cache(call, keys, values), keys, values};
               });
  table.define(":llama.fast_hadamard_transform.default", "mat", hadamard_transform);
  table.define(":llama.gated_delta_rule.default :llama.channelwise_gated_delta_rule.default",
               "query key value decay beta initial_state", gated_delta_rule);
  // It only marks where to split a model.
  table.define(":llama.fallback.default", "input", [](C call) { return call.tensor("input"); });
}

}  // namespace

void define_executorch(Table& table) {
  define_vulkan_ops(table);
  define_llama_ops(table);
  define_executorch_numbers(table);
  define_executorch_quantized(table);
  define_executorch_vulkan_quantized(table);
  define_executorch_xnnpack(table);
  // What the reader makes of `item()`, and of a slice that starts there.
  table.define(":executorch.position.default", "self dim=None index=None", [](const Call& call) {
    Value element = element_of(call);
    if (element.dtype() != DType::Bool)
      element = cast(element, promote(element.dtype(), DType::Int64));
    return Scalar{.dtype = element.dtype(), .tensor = element};
  });
  table.define(
      ":executorch.slice_at_position.default", "self dim start length", [](const Call& call) {
        const Value x = call.tensor("self");
        return rows_from(call, x, call.axis("dim", x.rank()), "start", call.size("length"));
      });
}

}  // namespace pumice::ops
