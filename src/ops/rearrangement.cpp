// Operators that move elements into a new tensor.
#include <algorithm>

#include "ops/functions.h"
#include "ops/table.h"

namespace pumice::ops {
namespace {

Values with_common_dtype(Values parts) {
  if (parts.empty()) fail("it needs at least one tensor");
  DType dtype = DType::Bool;
  for (const Value piece : parts) dtype = promote(dtype, piece.dtype());
  for (Value& piece : parts) piece = cast(piece, dtype);
  return parts;
}

Value cat(const Call& call) {
  Values parts = with_common_dtype(call.tensors("tensors"));
  // PyTorch lets an empty vector stand beside tensors of any shape.
  Value widest = *std::ranges::max_element(parts, {}, &Value::rank);
  const int axis = call.axis("dim", widest.rank());
  std::erase_if(parts,
                [&](Value piece) { return piece.shape() == Shape{0} || piece.shape(axis) == 0; });
  return parts.empty() ? widest : concat(parts, axis);
}

Value constant_pad(const Call& call) {
  Value x = call.tensor("self");
  const Shape amounts = call.sizes("pad");
  if (amounts.size() % 2 != 0 || std::ssize(amounts) > int64_t{2} * x.rank()) {
    fail("it needs two amounts for each padded axis");
  }
  const Number fill = call.given("value") ? call.number("value") : Number();
  for (size_t i = 0; i < amounts.size(); i += 2) {
    x = pad(x, x.rank() - 1 - static_cast<int>(i / 2), amounts[i], amounts[i + 1], fill);
  }
  return x;
}

}  // namespace

void define_rearrangement(Table& table) {
  table.define("cat concat concatenate", "tensors dim=0", cat);
  table.define("stack", "tensors dim=0", [](const Call& call) {
    Values parts = with_common_dtype(call.tensors("tensors"));
    const int axis = call.axis("dim", parts[0].rank() + 1);
    for (Value& piece : parts) piece = unsqueeze(piece, call.axis("dim", piece.rank() + 1));
    return concat(parts, axis);
  });
  table.define("constant_pad_nd", "self pad value=0", constant_pad);
  table.define("pad", "self pad mode='constant' value=None", [](const Call& call) {
    if (call.text("mode") != "constant") fail("its mode must be constant");
    return constant_pad(call);
  });
}

}  // namespace pumice::ops
