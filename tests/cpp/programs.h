// Programs that are written by hand, for tests that need no PyTorch.
#pragma once

#include <algorithm>

#include "ir/source.h"

namespace pumice {

inline Array filled(const Extents& shape, float value) {
  const Array array = Array::allocate(DType::Float32, shape);
  std::fill_n(array.as<float>(), array.size(), value);
  return array;
}

inline Argument value(const char* name) { return {Reference{name}}; }

inline void add_op(SourceProgram& program, const char* result, const char* target,
                   std::vector<Argument> arguments) {
  program.graph.ops.push_back(static_cast<int>(program.ops.size()));
  SourceOp& op = program.ops.emplace_back(SourceOp{result, target, {}, {result}});
  for (Argument& argument : arguments) op.arguments.push_back({"", std::move(argument)});
}

}  // namespace pumice
