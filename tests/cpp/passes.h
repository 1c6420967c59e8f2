// For tests of one pass alone. They compare printed graphs, as `plan --dump-ir` writes them.
#pragma once

#include <functional>
#include <map>

#include "compiler/passes/half_precision.h"
#include "device/profile.h"
#include "graphs.h"

namespace pumice {

class PassTest : public GraphTest {
 protected:
  /// The graph with these outputs, after the pass.
  std::string after_pass(const Values& outputs) {
    graph.outputs.clear();
    for (const Value output : outputs) graph.outputs.push_back(output.id);
    verify(graph, "the test");
    const Graph result = pass(graph);
    verify(result, "the pass");
    return printed(result);
  }

  void expect_unchanged(const Values& outputs) {
    const std::string after = after_pass(outputs);
    EXPECT_EQ(after, printed(graph));
  }

  virtual Graph pass(const Graph& given) const = 0;

  DeviceProfile profile = load_target("nvidia-hopper");
  passes::Settings settings;

 private:
  // The order in which a pass adds nodes is up to the C++ compiler, so they are numbered anew, each
  // after its inputs in turn. The text starts on a new line, as a raw string can.
  static std::string printed(const Graph& given) {
    Graph ordered;
    std::map<NodeId, NodeId> numbers;
    const std::function<NodeId(NodeId)> number = [&](NodeId id) {
      if (!numbers.contains(id)) {
        Node node = given[id];
        for (NodeId& input : node.inputs) input = number(input);
        numbers[id] = ordered.add(node.primitive, node.type, node.inputs);
        ordered[numbers[id]] = node;
      }
      return numbers[id];
    };
    for (const NodeId id : given.outputs) ordered.outputs.push_back(number(id));
    ordered.states = given.states;
    for (StateSlot& slot : ordered.states) slot.next = number(slot.next);
    return "\n" + to_string(ordered);
  }
};

}  // namespace pumice
