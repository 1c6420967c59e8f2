#include "kernels/template.h"

namespace pumice {
namespace {

std::string expression_of(const Scalar& scalar) {
  using Kind = Scalar::Kind;
  std::string inputs;
  for (const ScalarId id : scalar.inputs) inputs += fmt::format(" ${}", id);
  const std::string index = to_string(scalar.index);
  const std::string guard = scalar.guard == 1 ? "" : " if " + to_string(scalar.guard);
  switch (scalar.kind) {
    case Kind::Literal:
      return std::visit([](auto value) { return fmt::format("{}", value); }, scalar.literal);
    case Kind::Index: return "index " + index;
    case Kind::Load: return fmt::format("load b{}[{}]{}", scalar.buffer, index, guard);
    case Kind::Map: return fmt::format("{}{}", name_of(scalar.op), inputs);
    case Kind::Select: return "select" + inputs + guard;
    case Kind::Checked:
      return fmt::format("check{} as i{} below {}", inputs, scalar.variable, index);
    case Kind::Reduce: return fmt::format("reduce {}{}", name_of(scalar.reduction), inputs);
    case Kind::Accumulator: return "result " + index;
  }
  return {};
}

}  // namespace

std::string to_string(const Kernel& kernel) {
  std::string text = fmt::format(
      "kernel {} for %{}, extents {}, {} lanes", kernel.kind->name(), kernel.root,
      to_string(Shape{kernel.batch, kernel.rows, kernel.columns, kernel.depth, kernel.keys}),
      kernel.lanes);
  if (const std::optional<Sequel>& sequel = kernel.sequel) {
    text += fmt::format(", then from ${} extents {}, {} lanes", sequel->first_scalar,
                        to_string(Shape{sequel->rows, sequel->columns}), sequel->lanes);
  }
  if (kernel.condition != 1) text += ", if " + to_string(kernel.condition);
  text += kernel.ops.empty() ? "\n" : fmt::format("  # op {}\n", fmt::join(kernel.ops, ", "));
  for (ScalarId id = 0; id < std::ssize(kernel.scalars); ++id) {
    text += fmt::format("  ${} = {} : {}\n", id, expression_of(kernel.scalars[id]),
                        name_of(kernel.scalars[id].dtype));
  }
  for (const DecodedWeight& decoded : kernel.decoded_weights) {
    text += fmt::format("  decoded ${} = ${} * ${} + ${}, code in {} bits of ${} from {}\n",
                        decoded.weight, decoded.code, decoded.step, decoded.base, decoded.code_bits,
                        decoded.word, to_string(decoded.shift));
  }
  for (const ScalarId id : kernel.operands) text += fmt::format("  operand ${}\n", id);
  for (const Store& store : kernel.stores) {
    text += fmt::format("  store b{}[{}] = ${}{}{}\n", store.buffer, to_string(store.offset),
                        store.value,
                        store.combine ? fmt::format(" by {}", name_of(*store.combine)) : "",
                        store.guard == 1 ? "" : " if " + to_string(store.guard));
  }
  return text;
}

}  // namespace pumice
