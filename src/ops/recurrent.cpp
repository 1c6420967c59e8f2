// Recurrent layers. A small one is a single primitive, and a large one is unrolled over time.
#include <algorithm>

#include "ops/functions.h"
#include "ops/table.h"

namespace pumice::ops {
namespace {

using Cell = prim::Recurrence::Cell;
constexpr int kGates = prim::Recurrence::kGates;

int gates_of(Cell cell) {
  if (cell == Cell::Lstm) return 4;
  return cell == Cell::Gru ? 3 : 1;
}

// One direction of one layer. Each unit has `width` gates side by side, so that a product's
// epilogue has them all. Only the state's share is padded to that.
struct Layer {
  Layer(Cell cell, int width, Value input_weights, Value state_weights,
        std::optional<Value> input_bias, std::optional<Value> state_bias)
      : cell(cell),
        width(width),
        input_weights(interleaved(input_weights, gates_of(cell))),
        state_weights(interleaved(state_weights, width)) {
    if (input_bias) this->input_bias = interleaved(*input_bias, gates_of(cell));
    if (state_bias) this->state_bias = interleaved(*state_bias, width);
  }

  Value interleaved(Value stacked, int padded) const {
    if (stacked.rank() == 0) fail("its weights and biases must have a row for each gate");
    const int gates = gates_of(cell);
    const Expr units = stacked.shape(0) / gates;
    const Shape rest = part(stacked.shape(), 1, stacked.rank());
    const Value apart =
        pad(reshape(stacked, joined(Shape{gates, units}, rest)), 0, 0, padded - gates);
    return reshape(transpose(apart, 0, 1), joined(Shape{units * padded}, rest));
  }

  Value from_input(Value x) const { return linear(x, input_weights, input_bias); }

  static Value gate(Value gates, int position, int among) {
    return widen(slice(gates, gates.rank() - 1, position, gates.shape(-1) / among, among));
  }

  // The first part of a state is the output.
  Values step(Value from_input, const Values& state) const {
    const Value product = linear(state[0], state_weights);
    const auto from_state = [&](int i) {
      return state_bias
                 ? gate(product, i, width) + gate(cast(*state_bias, product.dtype()), i, width)
                 : gate(product, i, width);
    };
    const auto given = [&](int i) { return gate(from_input, i, gates_of(cell)); };
    const auto sum = [&](int i) { return given(i) + from_state(i); };
    const auto narrow = [&](Value x) { return cast(x, from_input.dtype()); };
    if (cell == Cell::Tanh) return {narrow(tanh(sum(0)))};
    if (cell == Cell::Relu) return {narrow(maximum(sum(0), 0))};
    if (cell == Cell::Gru) {
      const Value fresh = tanh(given(2) + sigmoid(sum(0)) * from_state(2));
      return {narrow((widen(state[0]) - fresh) * sigmoid(sum(1)) + fresh)};
    }
    const Value kept = sigmoid(sum(1));
    const Value memory =
        narrow(kept * cast(state.at(1), kept.dtype()) + sigmoid(sum(0)) * tanh(sum(2)));
    const Value output = narrow(sigmoid(sum(3)) * tanh(widen(memory)));
    return {projection ? linear(output, *projection) : output, memory};
  }

  Cell cell;
  int width;
  Value input_weights;
  Value state_weights;
  std::optional<Value> input_bias;
  std::optional<Value> state_bias;
  std::optional<Value> projection;
};

int width_when_unrolled(Cell cell) { return gates_of(cell) == 1 ? 1 : kGates; }

Value reversed(Value x) {
  return remap_axis(x, 0, x.shape(0), [&](const Expr& step) { return x.shape(0) - 1 - step; });
}

// A sequence is a list of stretches of steps, each [steps, batch, features].
Values run_whole(const Layer& layer, const Values& stretches, Values& state, bool backwards) {
  constexpr int64_t kMostSteps = 1024;  // in one dispatch, for the watchdog
  const DType dtype = stretches[0].dtype();
  Value from_input = widen(layer.from_input(concat(stretches, 0)));
  const int gates = gates_of(layer.cell);
  const Shape leading = part(from_input.shape(), 0, 2);
  const Expr units = from_input.shape(2) / gates;
  from_input =
      reshape(pad(reshape(from_input, joined(leading, Shape{units, gates})), 3, 0, kGates - gates),
              joined(leading, Shape{units * kGates}));
  from_input = transpose(backwards ? reversed(from_input) : from_input, 0, 1);
  Value weights = transpose(layer.state_weights, 0, 1);
  if (weights.node().is_constant) weights = copy(weights);
  const Value bias = layer.state_bias.value_or(full(*weights.graph, {weights.shape(1)}, {}, dtype));
  const int64_t steps = from_input.shape(1).offset();
  Value carried = widen(
      concat({unsqueeze(state[0], 1), unsqueeze(cast(state.back(), state[0].dtype()), 1)}, 1));
  Values outputs;
  for (int64_t first = 0; first < steps; first += kMostSteps) {
    const int64_t count = std::min(kMostSteps, steps - first);
    const Value all =
        add_node(prim::Recurrence{layer.cell},
                 {DType::Float32, {carried.shape(0), count + 1, carried.shape(2)}},
                 {slice(from_input, 1, first, count), widen(weights), widen(bias), carried});
    outputs.push_back(slice(all, 1, 0, count));
    carried = slice(all, 1, count - 1, 2);
  }
  for (int i = 0; i < std::ssize(state); ++i) state[i] = cast(select(carried, 1, i), dtype);
  const Value output = transpose(cast(concat(outputs, 1), dtype), 0, 1);
  return {backwards ? reversed(output) : output};
}

// The input's share is one product for each stretch. The outputs are in short ones, so that the
// next layer can start before this one ends.
Values run_unrolled(const Layer& layer, const Values& stretches, Values& state, bool backwards) {
  constexpr int kStretch = 8;
  Values inputs;
  for (const Value stretch : stretches) {
    const Value from_input = layer.from_input(stretch);
    for (int64_t i = 0; i < stretch.shape(0).offset(); ++i)
      inputs.push_back(select(from_input, 0, i));
  }
  const int steps = static_cast<int>(inputs.size());
  Values outputs(steps);
  for (int i = 0; i < steps; ++i) {
    const int step = backwards ? steps - 1 - i : i;
    state = layer.step(inputs[step], state);
    outputs[step] = unsqueeze(state[0], 0);
  }
  Values results;
  for (int first = 0; first < steps; first += kStretch)
    results.push_back(concat(part(outputs, first, std::min(first + kStretch, steps)), 0));
  return results;
}

// `weights` are as PyTorch lists them: for the input and the state, their biases if any, and a
// projection if any.
Values run_direction(Cell cell, const Values& stretches, Values& state, const Values& weights,
                     bool has_biases, bool backwards) {
  constexpr int64_t kMostUnrolledSteps = 1 << 12;
  const auto bias = [&](int i) { return has_biases ? std::optional(weights[i]) : std::nullopt; };
  const bool projects = weights.size() % 2 == 1;
  const Expr& units = of_rank(weights[1], 2, "weights").shape(1);
  const bool is_small = !projects && units.is_constant() && units != 0 &&
                        units.offset() <= prim::Recurrence::kMostUnits &&
                        widen(stretches[0]).dtype() == DType::Float32;
  if (is_small) {
    require_equal(*weights[1].graph, weights[1].shape(0), units * gates_of(cell),
                  "its gates and weights");
    require_equal(*weights[1].graph, weights[0].shape(0), units * gates_of(cell),
                  "its gates and weights");
    for (Value& start : state) start = broadcast_to(start, {stretches[0].shape(1), units});
  } else if (stretches[0].shape(0).offset() > kMostUnrolledSteps) {
    fail(
        "with a projection, in float64 or with more than {} units it is unrolled, so it can have "
        "at most {} steps",
        prim::Recurrence::kMostUnits, kMostUnrolledSteps);
  }
  Layer layer(cell, is_small ? kGates : width_when_unrolled(cell), weights[0], weights[1], bias(2),
              bias(3));
  if (projects) layer.projection = weights.back();
  return (is_small ? run_whole : run_unrolled)(layer, stretches, state, backwards);
}

Values initial_state(const Call& call) {
  Values state = call["hx"].as<Value>() ? Values{call.tensor("hx")} : call.tensors("hx");
  if (state.empty()) fail("it needs an initial state");
  return state;
}

Values run_layers(const Call& call, Cell cell) {
  constexpr int64_t kMostSteps = 1 << 20;
  refuse_training(call.flag("train") && call.real("dropout") > 0);
  Value x = of_rank(call.tensor("input"), 3, "input");
  if (call.flag("batch_first")) x = transpose(x, 0, 1);
  if (!x.shape(0).is_constant() || x.shape(0) == 0 || x.shape(0).offset() > kMostSteps) {
    fail("its sequence must have a fixed length from 1 to {}", kMostSteps);
  }
  const Values initial = initial_state(call);
  const Values weights = call.tensors("params");
  const int directions = call.flag("bidirectional") ? 2 : 1;
  const int64_t layers = call.integer("num_layers");
  const int plain = call.flag("has_biases") ? 4 : 2;
  const int total = static_cast<int>(weights.size());
  const int runs = layers > 0 && layers <= total ? static_cast<int>(layers) * directions : 0;
  if (runs == 0 || (total != runs * plain && total != runs * (plain + 1)) ||
      (initial.size() == 2) != (cell == Cell::Lstm) || initial.size() > 2) {
    fail("its weights and states do not match its layers");
  }
  for (const Value start : initial) {
    require_equal(call.graph, start.shape(0), runs, "its states and layers");
  }

  std::vector<Values> finals(initial.size());
  Values stretches{x};
  for (int run = 0; run < runs;) {
    std::vector<Values> outputs;
    for (int direction = 0; direction < directions; ++direction, ++run) {
      Values state;
      for (const Value start : initial) state.push_back(select(start, 0, run));
      const Values own = part(weights, run * (total / runs), (run + 1) * (total / runs));
      outputs.push_back(run_direction(cell, stretches, state, own, plain == 4, direction == 1));
      for (size_t i = 0; i < state.size(); ++i) finals[i].push_back(unsqueeze(state[i], 0));
    }
    // After both directions, no step can start before all have ended.
    stretches = directions == 1 ? outputs[0]
                                : Values{concat({concat(outputs[0], 0), concat(outputs[1], 0)}, 2)};
  }
  x = concat(stretches, 0);
  Values results{call.flag("batch_first") ? transpose(x, 0, 1) : x};
  for (const Values& parts : finals) results.push_back(concat(parts, 0));
  return results;
}

}  // namespace

void define_recurrent(Table& table) {
  const auto define = [&](const std::string& name, Cell cell) {
    table.define(name + ".input",
                 "input hx params has_biases num_layers dropout train bidirectional batch_first",
                 [=](const Call& call) { return run_layers(call, cell); });
    table.define(name + "_cell", "input hx w_ih w_hh b_ih=None b_hh=None", [=](const Call& call) {
      const Values state = initial_state(call);
      if (cell == Cell::Lstm && state.size() != 2) fail("it needs two states");
      const Layer layer(cell, width_when_unrolled(cell), call.tensor("w_ih"), call.tensor("w_hh"),
                        optional_tensor(call, "b_ih"), optional_tensor(call, "b_hh"));
      return layer.step(layer.from_input(call.tensor("input")), state);
    });
  };
  define("lstm", Cell::Lstm);
  define("gru", Cell::Gru);
  define("rnn_tanh", Cell::Tanh);
  define("rnn_relu", Cell::Relu);
}

}  // namespace pumice::ops
