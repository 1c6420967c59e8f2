#include "backends/cpu/loop.h"

#include "backends/cpu/kernels.h"

namespace pumice::cpu {

std::vector<Array> run_loop(
    const prim::Loop& loop, const std::vector<Array>& inputs, const Sizes& sizes,
    const std::function<std::vector<Array>(const std::vector<Array>&)>& step) {
  const Graph& body = *loop.body;
  std::vector<Array> values(inputs.begin() + 1, inputs.end());
  const int64_t steps = loop.sliced > 0 ? values[loop.carried].shape[0] : INT64_MAX;
  bool goes_on = *inputs[0].as<uint8_t>() != 0;
  // What a body requires of the sizes matters only to a call that enters it.
  if (const Requirement* broken = goes_on ? body.broken_requirement(sizes) : nullptr)
    fail("its body needs {}", broken->description);

  std::vector<Array> stacks;
  for (const NodeId id : std::span(body.outputs).subspan(1 + loop.carried)) {
    const DType dtype = body[id].type.dtype;
    const Extents shape = joined(Extents{steps}, pumice::evaluate(body[id].type.shape, sizes));
    stacks.push_back(goes_on ? Array::allocate(dtype, shape) : filled(dtype, shape, {}));
  }
  for (int64_t done = 0; goes_on && done < steps; ++done) {
    for (int i = loop.carried; i < loop.carried + loop.sliced; ++i)
      values[i] = row_of(inputs[1 + i], done);
    if (loop.draws) {
      const uint64_t key = philox(*inputs.back().as<uint64_t>(), done);
      values.back() = filled(DType::Int64, {}, static_cast<int64_t>(key));
    }
    const std::vector<Array> outputs = step(values);
    goes_on = *outputs[0].as<uint8_t>() != 0;
    auto next = outputs.begin() + 1;
    for (int i = 0; i < loop.carried; ++i) values[i] = *next++;
    for (const Array& stack : stacks) convert_into(*next++, stack.dtype, row_of(stack, done).data);
  }
  return joined(part(values, 0, loop.carried), stacks);
}

}  // namespace pumice::cpu
