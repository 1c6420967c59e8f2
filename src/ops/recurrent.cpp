// Recurrent layers, unrolled over time.
#include <algorithm>

#include "ops/functions.h"
#include "ops/table.h"

namespace pumice::ops {
namespace {

// From the input's and the state's share of each gate, and the state, to the next state. The
// first part of a state is the output.
using Cell = Values (*)(Value, Value, const Values&);

Value gate(Value gates, int position, int count) {
  const Expr width = gates.shape(-1) / count;
  return slice(gates, gates.rank() - 1, width * position, width);
}

Values lstm_cell(Value from_input, Value from_state, const Values& state) {
  const Value gates = widen(from_input) + widen(from_state);
  const Value memory = sigmoid(gate(gates, 1, 4)) * cast(state.at(1), gates.dtype()) +
                       sigmoid(gate(gates, 0, 4)) * tanh(gate(gates, 2, 4));
  return {cast(sigmoid(gate(gates, 3, 4)) * tanh(memory), from_input.dtype()),
          cast(memory, from_input.dtype())};
}

Values gru_cell(Value from_input, Value from_state, const Values& state) {
  const Value a = widen(from_input);
  const Value b = widen(from_state);
  const Value reset = sigmoid(gate(a, 0, 3) + gate(b, 0, 3));
  const Value keep = sigmoid(gate(a, 1, 3) + gate(b, 1, 3));
  const Value fresh = tanh(gate(a, 2, 3) + reset * gate(b, 2, 3));
  return {cast((widen(state[0]) - fresh) * keep + fresh, from_input.dtype())};
}

Values tanh_cell(Value from_input, Value from_state, const Values& /*state*/) {
  return {tanh(from_input + from_state)};
}

Values relu_cell(Value from_input, Value from_state, const Values& /*state*/) {
  return {maximum(from_input + from_state, 0)};
}

Values initial_state(const Call& call) {
  Values state = call["hx"].as<Value>() ? Values{call.tensor("hx")} : call.tensors("hx");
  if (state.empty()) fail("it needs an initial state");
  return state;
}

// One direction of one layer. `weights` are as PyTorch lists them: for the input and the state,
// their biases if any, and a projection if any.
Value run_direction(Cell cell, Value x, Values& state, const Values& weights, bool has_biases,
                    bool backwards) {
  const auto bias = [&](int i) { return has_biases ? std::optional(weights[i]) : std::nullopt; };
  // The input's share is one product for all steps.
  const Value from_input = linear(x, weights[0], bias(2));
  const int64_t steps = x.shape(0).offset();
  Values outputs(steps);
  for (int64_t i = 0; i < steps; ++i) {
    const int64_t step = backwards ? steps - 1 - i : i;
    state = cell(select(from_input, 0, step), linear(state[0], weights[1], bias(3)), state);
    if (weights.size() % 2 == 1) state[0] = linear(state[0], weights.back());
    outputs[step] = unsqueeze(state[0], 0);
  }
  return concat(outputs, 0);
}

Values run_layers(const Call& call, Cell cell) {
  constexpr int64_t kMostSteps = 1 << 12;
  refuse_training(call.flag("train") && call.real("dropout") > 0);
  Value x = of_rank(call.tensor("input"), 3, "input");
  if (call.flag("batch_first")) x = transpose(x, 0, 1);
  if (!x.shape(0).is_constant() || x.shape(0) == 0 || x.shape(0).offset() > kMostSteps) {
    fail("it is unrolled, so its sequence must have a fixed length from 1 to {}", kMostSteps);
  }
  const Values initial = initial_state(call);
  const Values weights = call.tensors("params");
  const int directions = call.flag("bidirectional") ? 2 : 1;
  const int64_t layers = call.integer("num_layers");
  const int plain = call.flag("has_biases") ? 4 : 2;
  const int total = static_cast<int>(weights.size());
  const int runs = layers > 0 && layers <= total ? static_cast<int>(layers) * directions : 0;
  if (runs == 0 || (total != runs * plain && total != runs * (plain + 1)) ||
      (initial.size() == 2) != (cell == lstm_cell) || initial.size() > 2) {
    fail("its weights and states do not match its layers");
  }
  for (const Value start : initial) {
    require_equal(call.graph, start.shape(0), runs, "its states and layers");
  }

  std::vector<Values> finals(initial.size());
  for (int run = 0; run < runs;) {
    Values outputs;
    for (int direction = 0; direction < directions; ++direction, ++run) {
      Values state;
      for (const Value start : initial) state.push_back(select(start, 0, run));
      const Values own = part(weights, run * (total / runs), (run + 1) * (total / runs));
      outputs.push_back(run_direction(cell, x, state, own, plain == 4, direction == 1));
      for (size_t i = 0; i < state.size(); ++i) finals[i].push_back(unsqueeze(state[i], 0));
    }
    x = concat(outputs, 2);
  }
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
      if (cell == lstm_cell && state.size() != 2) fail("it needs two states");
      return cell(linear(call.tensor("input"), call.tensor("w_ih"), optional_tensor(call, "b_ih")),
                  linear(state[0], call.tensor("w_hh"), optional_tensor(call, "b_hh")), state);
    });
  };
  define("lstm", lstm_cell);
  define("gru", gru_cell);
  define("rnn_tanh", tanh_cell);
  define("rnn_relu", relu_cell);
}

}  // namespace pumice::ops
