// The ops that hold graphs of their own: wrappers, branches and loops.
#include <algorithm>

#include "ops/lowerer.h"

namespace pumice::ops {
namespace {

const Bound::List& list_at(const std::vector<Bound>& arguments, size_t position) {
  if (arguments.size() < 4 || !arguments[position].as<Bound::List>())
    fail("its arguments are damaged");
  return *arguments[position].as<Bound::List>();
}

}  // namespace

// The grad-mode and autocast wrappers: settings, then a graph, then its operands.
void Lowerer::inline_wrapper(const SourceOp& op, Scope& outer) {
  const auto body = std::ranges::find_if(op.arguments, [](const NamedArgument& given) {
    return given.argument.as<GraphPointer>() != nullptr;
  });
  if (body == op.arguments.end()) fail("{} has no graph", describe(op));
  Scope inner{**body->argument.as<GraphPointer>(), {}, outer.autocast};
  if (op.target.ends_with("autocast") && op.arguments.size() > 2) {
    const bool* enabled = op.arguments[2].argument.as<bool>();
    inner.autocast = enabled && *enabled;
  }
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
    if (operand.as<Value>()) slot = aliases_.fresh(*operand.as<Value>());
  }
  const Origin origin = graph().current_origin;
  run(inner);
  graph().current_origin = origin;
  Returned returned;
  for (const Argument& output : inner.graph.outputs)
    returned.results.push_back(tensor_of(resolve(output, inner)));
  for (size_t i = 0; i < operands.size(); ++i) {
    if (!operands[i].as<Value>()) continue;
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

// while_loop(condition, body, carried, others).
void Lowerer::lower_loop(const SourceOp& op, const std::vector<Bound>& arguments, Scope& scope) {
  const size_t carried = list_at(arguments, 2).size();
  Bound::List operands = joined(list_at(arguments, 2), list_at(arguments, 3));
  const auto results_in = [&](Lowerer& lowerer, size_t position) {
    auto [results, written] = lowerer.call_graph(op, position, operands);
    if (!written.empty()) fail("it must not write to its operands. Carry the new values instead");
    return results;
  };
  const auto condition_in = [&](Lowerer& lowerer) {
    const Values results = results_in(lowerer, 0);
    if (results.size() != 1) fail("its condition must have one result");
    return copy(reshape(cast(results[0], DType::Bool), {}));
  };
  Values inputs{condition_in(*this)};
  if (graph().current_predicate != kNoNode)
    inputs[0] = inputs[0] & Value{&graph(), graph().current_predicate};
  // Assertions are checked when the call ends, and the loop may rely on them to end at all.
  for (const Assertion& assertion : graph().assertions)
    inputs[0] = inputs[0] & Value{&graph(), assertion.holds};

  Lowerer inner(program_);
  Graph& body = inner.graph();
  body.current_origin = graph().current_origin;
  const auto replace = [&](size_t i, Value value) {
    operands[i] = operands[i].as<Value>() ? Bound{value}
                                          : Bound{Scalar{.dtype = value.dtype(), .tensor = value}};
  };
  for (size_t i = 0; i < operands.size(); ++i) {
    const Value value = tensor_of(operands[i]);
    const auto* scalar = operands[i].as<Scalar>();
    const bool is_of_sizes = !operands[i].as<Value>() && !(scalar && scalar->tensor);
    if (i >= carried && is_of_sizes && value.node().measures.empty()) continue;
    if (!value.node().measures.empty()) fail("its operands' sizes must not depend on data");
    if (const auto* weight = value.node().as<prim::Constant>(); weight && i >= carried) {
      replace(i, constant(body, weight->array));  // so that it stays on the device
      continue;
    }
    replace(i,
            {&body, body.add(prim::Input{static_cast<int>(inputs.size()) - 1}, value.type(), {})});
    inputs.push_back(value);
  }
  const Values next = results_in(inner, 1);
  if (!std::ranges::equal(next, part(inputs, 1, 1 + static_cast<int>(carried)), {}, &Value::type,
                          &Value::type)) {
    fail("its body must keep the shapes and dtypes of what it carries");
  }
  for (size_t i = 0; i < carried; ++i) replace(i, next[i]);
  for (const Value output : joined(Values{condition_in(inner)}, next))
    body.outputs.push_back(output.id);

  Lowered lowered = std::move(inner).finish();
  result_.unsupported.merge(lowered.unsupported);
  const auto shared = std::make_shared<const Graph>(std::move(lowered.graph));
  Values results;
  for (int i = 0; i < static_cast<int>(carried); ++i)
    results.push_back(add_node(prim::Loop{shared, i}, inputs[1 + i].type(), inputs));
  set_results(op, results, scope);
}

}  // namespace pumice::ops
