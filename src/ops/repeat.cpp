#include "ops/repeat.h"

namespace pumice::ops {

Value if_call_goes_on(Value condition) {
  Graph& graph = *condition.graph;
  if (graph.current_predicate != kNoNode)
    condition = condition & Value{&graph, graph.current_predicate};
  // Assertions are checked when the call ends, and a loop may rely on them to end at all.
  for (const Assertion& assertion : graph.assertions)
    condition = condition & Value{&graph, assertion.holds};
  return condition;
}

Values repeat_while(Value condition, const Values& carried, const Values& others,
                    const std::function<Values(const Values&)>& step) {
  const Graph& outer = *condition.graph;
  const auto body = std::make_shared<Graph>();
  body->first_measured_symbol = outer.first_measured_symbol;
  body->current_origin = outer.current_origin;
  Values inputs;
  for (const Value operand : joined(carried, others)) {
    if (!operand.node().measures.empty()) fail("its operands' sizes must not depend on data");
    const prim::Input input{static_cast<int>(inputs.size())};
    inputs.push_back({body.get(), body->add(input, operand.type(), {})});
  }
  for (const Value output : step(inputs)) body->outputs.push_back(output.id);
  body->descendants = axis_range(0, body->size());

  const Values operands = joined(Values{if_call_goes_on(condition)}, carried, others);
  const int count = static_cast<int>(carried.size());
  Values results;
  for (int i = 0; i < count; ++i)
    results.push_back(add_node(prim::Loop{body, i, count}, carried[i].type(), operands));
  return results;
}

}  // namespace pumice::ops
