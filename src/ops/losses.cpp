// Loss functions, which a model that is given labels also computes in eval mode.
#include <numbers>

#include "ops/functions.h"
#include "ops/table.h"

namespace pumice::ops {
namespace {

// The numbers are those of the `reduction` argument.
enum class LossReduction : uint8_t { None, Mean, Sum };

LossReduction reduction_of(const Call& call) {
  const int64_t number = call.integer("reduction");
  if (number < 0 || number > 2) fail("its reduction must be none, mean or sum");
  return static_cast<LossReduction>(number);
}

Value total_of(Value x) { return reshape(sum(x, all_axes(x)), {}); }

Value reduced(const Call& call, Value losses) {
  if (reduction_of(call) == LossReduction::None) return losses;
  if (reduction_of(call) == LossReduction::Sum) return total_of(losses);
  return total_of(losses) / size_like(losses, losses.type().size());
}

// `loss` gets the first two arguments in at least float32.
void define_loss(Table& table, std::string_view overloads, std::string_view schema,
                 Value (*loss)(Value, Value, const Call&)) {
  table.define(overloads, fmt::format("self target {}", schema), [=](const Call& call) {
    const DType dtype = floating(call.result_type({"self", "target"}));
    const Value x = widen(call.operand("self", dtype));
    return cast(reduced(call, loss(x, call.operand("target", x.dtype()), call)), dtype);
  });
}

Value weighted(const Call& call, Value losses) {
  return call.given("weight") ? losses * call.operand("weight", losses.dtype()) : losses;
}

// The targets of a row are the classes that it lists before its first negative one.
Value multilabel_margin(const Call& call) {
  const Value x = as_vector(widen(call.tensor("self")));
  const Value targets = as_vector(call.tensor("target"));
  const int last = x.rank() - 1;
  const Value is_listed = scan(ReduceOp::Min, cast(targets, DType::Int32), last) >= 0;
  const Value listed = unsqueeze(where(is_listed, targets, -1), last + 1);
  const Value is_target = reduce(
      ReduceOp::Max, equals(listed, count_up(call.graph, x.shape(-1), listed.dtype())), {last});
  const Value gaps = 1 - unsqueeze(take_along(x, last, where(is_listed, targets, 0)), last + 1) +
                     unsqueeze(x, last);
  const Value losses =
      sum(where((listed >= 0) & ~is_target, maximum(gaps, 0), 0), {last, last + 1});
  return cast(reduced(call, squeeze(losses, {last, last + 1}) / size_like(x, x.shape(-1))),
              call.tensor("self").dtype());
}

Value huber(Value difference, double width) {
  const Value size = abs(difference);
  return where(size < width, 0.5 * size * size, width * (size - 0.5 * width));
}

int class_axis(Value x) { return x.rank() > 1 ? 1 : 0; }

Value class_weights(const Call& call, Value x) {
  if (!call.given("weight")) return full_like(x, 1.0);
  return broadcast_to(along(call.operand("weight", x.dtype()), class_axis(x), x.rank()), x.shape());
}

// The loss, and the total weight of the targets that count.
Values negative_log_likelihood(const Call& call, Value log_probabilities, double smoothing) {
  const int axis = class_axis(log_probabilities);
  const Shape shape = squeeze(sum(log_probabilities, {axis}), {axis}).shape();
  const Value target = unsqueeze(reshape(call.operand("target", DType::Int64), shape), axis);
  const Value ignored = equals(target, call.operand("ignore_index", DType::Int64));
  const Value index = where(ignored, 0, target);
  const Value weights = class_weights(call, log_probabilities);
  const Value weight = take_along(weights, axis, index);
  Value losses = -(take_along(log_probabilities, axis, index) * weight);
  if (smoothing > 0) {
    losses = (1 - smoothing) * losses - smoothing * mean(log_probabilities * weights, {axis});
  }
  losses = squeeze(where(ignored, 0, losses), {axis});
  Value total_weight = total_of(where(ignored, 0, weight));
  if (reduction_of(call) == LossReduction::None && axis == 1)
    total_weight = full_like(total_weight, 0.0);
  const Value loss = reduction_of(call) == LossReduction::Mean ? total_of(losses) / total_weight
                                                               : reduced(call, losses);
  const DType dtype = call.tensor("self").dtype();
  return {cast(loss, dtype), cast(total_weight, dtype)};
}

Value cross_entropy(const Call& call) {
  const Value x = widen(call.tensor("self"));
  const int axis = class_axis(x);
  const Value log_probabilities = log_softmax(x, axis);
  const double smoothing = call.real("label_smoothing");
  if (!is_floating(call.tensor("target").dtype())) {
    return negative_log_likelihood(call, log_probabilities, smoothing)[0];
  }
  const Value target =
      call.operand("target", x.dtype()) * (1 - smoothing) + smoothing / size_like(x, x.shape(axis));
  const Value losses = -sum(log_probabilities * target * class_weights(call, x), {axis});
  return cast(reduced(call, squeeze(losses, {axis})), call.tensor("self").dtype());
}

Value multi_margin(const Call& call) {
  const Value self = call.tensor("self");
  const Value x = widen(self.rank() == 2 ? self : reshape(self, {1, self.type().size()}));
  const Value target = reshape(call.operand("target", DType::Int64), {x.shape(0), 1});
  const Value excess = maximum(call.real("margin") - take_along(x, 1, target) + x, 0);
  const Value terms =
      where(equals(positions_along(x, 1, DType::Int64), target), 0, power(excess, call.real("p")));
  const Value losses = mean(terms, {1}) * take_along(class_weights(call, x), 1, target);
  return cast(reduced(call, reshape(losses, call.tensor("target").shape())), self.dtype());
}

Value cosine_embedding(Value a, Value b, const Call& call) {
  constexpr double kMargin = 1e-12;
  const std::vector<int> last{wrap_axis(-1, a.rank())};
  const Value cosine = squeeze(
      sum(a * b, last) / sqrt((sum(a * a, last) + kMargin) * (sum(b * b, last) + kMargin)), last);
  const Value sign = call.operand("sign", a.dtype());
  return where(equals(sign, 1), 1 - cosine,
               where(equals(sign, -1), maximum(cosine - call.real("margin"), 0), 0));
}

Value triplet_margin(Value anchor, Value positive, const Call& call) {
  const Value negative = call.operand("negative", anchor.dtype());
  const auto distance = [&](Value a, Value b) {
    return invoke(call.graph, "pairwise_distance", {{a}, {b}, call["p"], call["eps"]})[0];
  };
  Value apart = distance(anchor, negative);
  if (call.flag("swap")) apart = minimum(apart, distance(positive, negative));
  return maximum(call.real("margin") + distance(anchor, positive) - apart, 0);
}

Value poisson(Value x, Value target, const Call& call) {
  const Value loss =
      call.flag("log_input") ? exp(x) - target * x : x - target * log(x + call.real("eps"));
  if (!call.flag("full")) return loss;
  const Value stirling = target * log(target) - target + 0.5 * log(2 * std::numbers::pi * target);
  return loss + where(target <= 1, 0, stirling);
}

}  // namespace

void define_losses(Table& table) {
  using C = const Call&;
  using V = Value;
  define_loss(table, "mse_loss", "reduction=1", [](V x, V y, C) { return power(x - y, 2); });
  define_loss(table, "l1_loss", "reduction=1", [](V x, V y, C) { return abs(x - y); });
  define_loss(table, "huber_loss", "reduction=1 delta=1.0",
              [](V x, V y, C call) { return huber(x - y, call.real("delta")); });
  define_loss(table, "smooth_l1_loss", "reduction=1 beta=1.0", [](V x, V y, C call) {
    const double beta = call.real("beta");
    return beta == 0 ? abs(x - y) : huber(x - y, beta) / beta;
  });
  define_loss(table, "binary_cross_entropy", "weight=None reduction=1", [](V x, V y, C call) {
    constexpr double kLowestLog = -100;
    assert_all((minimum(x, y) >= 0) & (maximum(x, y) <= 1),
               "its input and target must be from 0 to 1");
    return weighted(call,
                    (y - 1) * maximum(log1p(-x), kLowestLog) - y * maximum(log(x), kLowestLog));
  });
  define_loss(table, "binary_cross_entropy_with_logits", "weight=None pos_weight=None reduction=1",
              [](V x, V y, C call) {
                V term = log_sigmoid(x);
                if (call.given("pos_weight"))
                  term = term * ((call.operand("pos_weight", x.dtype()) - 1) * y + 1);
                return weighted(call, (1 - y) * x - term);
              });
  define_loss(table, "kl_div", "reduction=1 log_target=False", [](V x, V y, C call) {
    return call.flag("log_target") ? exp(y) * (y - x) : x_log_y(y, y) - y * x;
  });
  define_loss(table, "poisson_nll_loss", "log_input full eps reduction", poisson);
  define_loss(table, "soft_margin_loss", "reduction=1",
              [](V x, V y, C) { return log1p(exp(-x * y)); });
  define_loss(table, "hinge_embedding_loss", "margin=1.0 reduction=1", [](V x, V y, C call) {
    return where(equals(y, 1), 0, maximum(call.real("margin") - x, 0)) + where(equals(y, -1), 0, x);
  });
  define_loss(table, "margin_ranking_loss", "sign margin=0.0 reduction=1", [](V a, V b, C call) {
    return maximum(call.real("margin") - call.operand("sign", a.dtype()) * (a - b), 0);
  });
  define_loss(table, "cosine_embedding_loss", "sign margin=0.0 reduction=1", cosine_embedding);
  define_loss(table, "triplet_margin_loss",
              "negative margin=1.0 p=2 eps=1e-6 swap=False reduction=1", triplet_margin);

  table.define("nll_loss nll_loss_nd nll_loss2d nll_loss_forward nll_loss2d_forward",
               "self target weight=None reduction=1 ignore_index=-100",
               [](C call) { return negative_log_likelihood(call, widen(call.tensor("self")), 0); });
  table.define("cross_entropy_loss",
               "self target weight=None reduction=1 ignore_index=-100 label_smoothing=0.0",
               cross_entropy);
  table.define("multilabel_margin_loss multilabel_margin_loss_forward", "self target reduction=1",
               multilabel_margin);
  table.define("multi_margin_loss", "self target p=1 margin=1 weight=None reduction=1",
               multi_margin);
}

}  // namespace pumice::ops
