// For tests that build small graphs by hand.
#pragma once

#include <gtest/gtest.h>

#include <algorithm>

#include "ir/value.h"

namespace pumice {

class GraphTest : public testing::Test {
 protected:
  Value input(const Shape& shape, DType dtype = DType::Float32) {
    return {&graph, graph.add(prim::Input{inputs_++}, {dtype, shape}, {})};
  }

  Value weight(const Extents& shape, float value = 1) {
    return constant(graph, filled(shape, value));
  }

  /// Calls leave it as it is, unless its `next` is set.
  Value state(const Extents& shape) {
    const prim::State primitive{static_cast<int>(graph.states.size())};
    const NodeId id = graph.add(primitive, {DType::Float32, Shape(shape.begin(), shape.end())}, {});
    graph.states.push_back({filled(shape, 0), id});
    return {&graph, id};
  }

  /// The nodes that follow are for this op of the user's.
  void begin_op(int op, Unit unit = Unit::Gpu) { graph.current_origin = {{op}, unit}; }

  Graph graph;

 private:
  static Array filled(const Extents& shape, float value) {
    const Array array = Array::allocate(DType::Float32, shape);
    std::fill_n(array.as<float>(), array.size(), value);
    return array;
  }

  int inputs_ = 0;
};

}  // namespace pumice
