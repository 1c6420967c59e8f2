// The ops that hold graphs of their own: wrappers, branches and loops.
#include <algorithm>

#include "ops/lowerer.h"
#include "ops/random.h"
#include "ops/repeat.h"

namespace pumice::ops {
namespace {

// A complex operand is its pairs, and the graph that takes it knows that it is complex.
const Value* tensor_in(const Bound& operand) {
  return operand.as<Complex>() ? &operand.as<Complex>()->pairs : operand.as<Value>();
}

// `value` in the place of `operand`, which may be a Python number.
Bound in_place_of(const Bound& operand, Value value) {
  return tensor_in(operand) ? Bound{value} : Bound{Scalar{.dtype = value.dtype(), .tensor = value}};
}

}  // namespace

const Bound::List& list_at(const std::vector<Bound>& arguments, size_t position) {
  if (position >= arguments.size() || !arguments[position].as<Bound::List>())
    fail("its arguments are damaged");
  return *arguments[position].as<Bound::List>();
}

bool Lowerer::lower_control_flow(const SourceOp& op, const std::vector<Bound>& arguments,
                                 Scope& scope) {
  static const std::map<std::string_view, decltype(&Lowerer::lower_loop)> kAll{
      {"higher_order.cond", &Lowerer::lower_branches},
      {"higher_order.while_loop", &Lowerer::lower_loop},
      {"higher_order.scan", &Lowerer::lower_scan},
      {"higher_order.map_impl", &Lowerer::lower_map},
      {"higher_order.associative_scan", &Lowerer::lower_associative_scan}};
  if (kAll.contains(op.target)) {
    (this->*kAll.at(op.target))(op, arguments, scope);
  } else if (op.target.starts_with("torch._functorch.predispatch.")) {
    lower_vmap_step(op, arguments, scope);
  } else {
    return false;
  }
  return true;
}

// The grad-mode and autocast wrappers: settings, then a graph, then its operands.
void Lowerer::inline_wrapper(const SourceOp& op, Scope& outer) {
  const auto body = std::ranges::find_if(op.arguments, [](const NamedArgument& given) {
    return given.argument.as<GraphPointer>() != nullptr;
  });
  if (body == op.arguments.end()) fail("{} has no graph", describe(op));
  Scope inner{**body->argument.as<GraphPointer>()};
  const auto pass = [&](const Argument& value, const Scope& from) {
    if (!value.as<Reference>()) return Slot{};
    return from.slot(value.as<Reference>()->name);
  };
  if (op.arguments.end() - body - 1 != std::ssize(inner.graph.inputs) ||
      op.outputs.size() > inner.graph.outputs.size()) {
    fail("{} does not match its graph", describe(op));
  }
  for (int i = 0; i < std::ssize(inner.graph.inputs); ++i) {
    inner.slots[inner.graph.inputs[i]] = pass(body[i + 1].argument, outer);
  }
  run(inner);
  for (size_t i = 0; i < op.outputs.size(); ++i) {
    outer.slots[op.outputs[i]] = pass(inner.graph.outputs[i], inner);
  }
}

// Lowers the graph that is argument `position` of `op` in place, and gives its results.
Lowerer::Returned Lowerer::call_graph(const SourceOp& op, size_t position,
                                      const Bound::List& operands) {
  const auto* callee = op.arguments[position].argument.as<GraphPointer>();
  if (!callee || (*callee)->inputs.size() != operands.size())
    fail("its operands do not match its graph");
  Scope inner{**callee};
  for (size_t i = 0; i < operands.size(); ++i) {
    const Bound& operand = operands[i];
    Slot& slot = inner.slots[inner.graph.inputs[i]];
    if (operand.as<Scalar>()) slot = *operand.as<Scalar>();
    if (operand.as<int64_t>()) slot = Scalar{DType::Int64, *operand.as<int64_t>()};
    if (tensor_in(operand)) slot = aliases_.fresh(*tensor_in(operand));
  }
  const Origin origin = graph().current_origin;
  run(inner);
  graph().current_origin = origin;
  Returned returned;
  for (const Argument& output : inner.graph.outputs)
    returned.results.push_back(tensor_of(resolve(output, inner)));
  for (size_t i = 0; i < operands.size(); ++i) {
    if (!tensor_in(operands[i])) continue;
    const Aliases::Handle handle = handle_of({Reference{inner.graph.inputs[i]}}, inner);
    if (aliases_.was_written(handle)) returned.written[i] = aliases_.read(handle);
  }
  return returned;
}

void Lowerer::set_results(const SourceOp& op, const Values& results, Scope& scope) {
  if (results.size() < op.outputs.size()) fail("its graph has too few results");
  for (size_t i = 0; i < op.outputs.size(); ++i) {
    const bool is_tensor = scope.traced(op.outputs[i]) != nullptr;
    scope.slots[op.outputs[i]] = is_tensor
                                     ? Slot(aliases_.fresh(results[i]))
                                     : Scalar{.dtype = results[i].dtype(), .tensor = results[i]};
  }
}

// cond(predicate, if_true, if_false, operands). Both branches are computed and one is kept,
// which keeps the model in one submission with no wait for the predicate.
void Lowerer::lower_branches(const SourceOp& op, const std::vector<Bound>& arguments,
                             Scope& scope) {
  const Bound::List& operands = list_at(arguments, 3);
  const Value predicate = reshape(value_of(graph(), arguments[0], DType::Bool), {});
  const NodeId outer = graph().current_predicate;
  const auto branch = [&](size_t position, Value taken) {
    graph().current_predicate = (outer == kNoNode ? taken : taken & Value{&graph(), outer}).id;
    auto [results, written] = call_graph(op, position, operands);
    graph().current_predicate = outer;
    for (const auto& [i, value] : written) {
      const Aliases::Handle target =
          handle_of(op.arguments[3].argument.as<Argument::List>()->at(i), scope);
      aliases_.write(target, where(taken, value, aliases_.read(target)));
    }
    return results;
  };
  Values results = branch(1, predicate);
  const Values otherwise = branch(2, ~predicate);
  if (!std::ranges::equal(results, otherwise, {}, &Value::type, &Value::type)) {
    fail("its branches must give results of the same shapes and dtypes");
  }
  for (size_t i = 0; i < results.size(); ++i)
    results[i] = where(predicate, results[i], otherwise[i]);
  set_results(op, results, scope);
}

Values Lowerer::call_pure_graph(const SourceOp& op, size_t position, const Bound::List& operands) {
  auto [results, written] = call_graph(op, position, operands);
  if (!written.empty()) fail("it must not write to its operands. Carry the new values instead");
  return results;
}

Lowerer::Body Lowerer::lower_body(Bound::List operands, size_t varying,
                                  const std::function<Values(Lowerer&, Bound::List)>& outputs) {
  Lowerer inner(program_);
  Graph& body = inner.graph();
  body.current_origin = graph().current_origin;
  Values inputs;
  for (size_t i = 0; i < operands.size(); ++i) {
    const Value value = tensor_of(operands[i]);
    const auto* scalar = operands[i].as<Scalar>();
    const bool is_of_sizes = !tensor_in(operands[i]) && !(scalar && scalar->tensor);
    if (i >= varying && is_of_sizes &&
        (!scalar || graph().measured_in(scalar->numerator + scalar->denominator).empty()))
      continue;
    if (!graph().measured_in(value.type().size()).empty())
      fail("its operands' sizes must not depend on data");
    if (const auto* weight = value.node().as<prim::Constant>(); weight && i >= varying) {
      operands[i] = {constant(body, weight->array)};  // so that it stays on the device
      continue;
    }
    const prim::Input input{static_cast<int>(inputs.size())};
    operands[i] = in_place_of(operands[i], {&body, body.add(input, value.type(), {})});
    inputs.push_back(value);
  }
  for (const Value output : outputs(inner, operands)) body.outputs.push_back(output.id);
  Lowered lowered = std::move(inner).finish();
  result_.unsupported.merge(lowered.unsupported);
  if (result_.notes.empty()) result_.notes = lowered.notes;
  return {std::make_shared<const Graph>(std::move(lowered.graph)), inputs};
}

// The `sliced` operands of `body` have one more axis than its inputs.
Values Lowerer::repeat_body(const Body& body, Value condition, int carried, int sliced) {
  const Graph& inner = *body.graph;
  const bool draws = inner.random_key != kNoNode;
  Values inputs = joined(Values{if_call_goes_on(condition)}, body.operands);
  if (draws) inputs.push_back(random_bits(graph(), {}));
  if (std::ssize(inner.outputs) <= carried) fail("its body has too few results");
  Values results;
  for (int i = 0; i + 1 < std::ssize(inner.outputs); ++i) {
    TensorType type = inner[inner.outputs[i + 1]].type;
    if (i < carried && type != body.operands[i].type())
      fail("its body must keep the shapes and dtypes of what it carries");
    if (!inner.measured_in(type.size()).empty()) fail("its results' sizes must not depend on data");
    if (i >= carried) type.shape.insert(type.shape.begin(), body.operands.at(carried).shape(0));
    results.push_back(add_node(prim::Loop{body.graph, i, carried, sliced, draws}, type, inputs));
  }
  return results;
}

// while_loop(condition, body, carried, others).
void Lowerer::lower_loop(const SourceOp& op, const std::vector<Bound>& arguments, Scope& scope) {
  const size_t carried = list_at(arguments, 2).size();
  const Bound::List operands = joined(list_at(arguments, 2), list_at(arguments, 3));
  const auto condition_of = [&](Lowerer& lowerer, const Bound::List& given) {
    const Values results = lowerer.call_pure_graph(op, 0, given);
    if (results.size() != 1) fail("its condition must have one result");
    return copy(reshape(cast(results[0], DType::Bool), {}));
  };
  const Value condition = condition_of(*this, operands);
  const Body body = lower_body(operands, carried, [&](Lowerer& inner, Bound::List given) {
    const Values next = inner.call_pure_graph(op, 1, given);
    if (next.size() != carried) fail("its body must give what it carries");
    for (size_t i = 0; i < carried; ++i) given[i] = in_place_of(given[i], next[i]);
    return joined(Values{condition_of(inner, given)}, next);
  });
  set_results(op, repeat_body(body, condition, static_cast<int>(carried), 0), scope);
}

}  // namespace pumice::ops
