// The operator that pumice.llm puts in place of each quantised tensor of a GGUF file.
#include <algorithm>

#include "ir/encode.h"
#include "ir/weight_formats.h"
#include "ops/table.h"

namespace pumice::ops {
namespace {

Value from_blocks(const Call& call) {
  const Value bytes = call.tensor("blocks");
  const auto type = std::ranges::find(block_types(), call.text("type"), &BlockType::name);
  if (type == block_types().end()) fail("there is no type of block {:.20}", call.text("type"));
  const DType dtype = call.dtype("dtype", DType::Float32);
  if (!is_floating(dtype)) fail("its dtype must be floating; it got {}", name_of(dtype));
  if (!bytes.node().is_constant || bytes.dtype() != DType::UInt8 || bytes.rank() < 2 ||
      bytes.type().size() == 0 || bytes.shape(-1).offset() % type->bytes != 0)
    fail("it needs a weight of uint8, whose rows are whole blocks of {} bytes", type->bytes);
  return decode_blocks(bytes, type->format, dtype);
}

}  // namespace

void define_ggml_blocks(Table& table) {
  table.define(":pumice.from_blocks.default", "blocks type dtype", from_blocks);
}

}  // namespace pumice::ops
