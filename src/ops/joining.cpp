// Operators that take a list of tensors and join or align them.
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

Value cat(const Values& tensors, int64_t dim) {
  Values parts = with_common_dtype(tensors);
  // PyTorch lets an empty vector stand beside tensors of any shape.
  Value widest = *std::ranges::max_element(parts, {}, &Value::rank);
  if (std::ranges::all_of(parts, [](Value piece) { return piece.shape() == Shape{0}; }))
    return widest;
  const int axis = wrap_axis(dim, widest.rank());
  std::erase_if(parts,
                [&](Value piece) { return piece.shape() == Shape{0} || piece.shape(axis) == 0; });
  return parts.empty() ? widest : concat(parts, axis);
}

Value stack(const Values& tensors, int64_t dim) {
  Values parts = with_common_dtype(tensors);
  for (Value& piece : parts) piece = unsqueeze(piece, wrap_axis(dim, piece.rank() + 1));
  return concat(parts, wrap_axis(dim, parts[0].rank()));
}

// A vector becomes a row, and a matrix gains a last axis.
Value at_least(Value x, int rank) {
  while (x.rank() < rank) x = unsqueeze(x, x.rank() == 2 ? 2 : 0);
  return x;
}

Values each_at_least(const Call& call, int rank) {
  Values parts = call.tensors("tensors");
  for (Value& piece : parts) piece = at_least(piece, rank);
  return parts;
}

Values broadcast_together(Graph& graph, Values parts) {
  Shape shape;
  for (const Value piece : parts) shape = broadcast_shapes(graph, shape, piece.shape());
  for (Value& piece : parts) piece = broadcast_to(piece, shape);
  return parts;
}

Values mesh_grid(const Call& call) {
  Values parts = call.tensors("tensors");
  const int rank = static_cast<int>(parts.size());
  const bool swapped = rank > 1 && call.given("indexing") && call.text("indexing") == "xy";
  for (int i = 0; i < rank; ++i) parts[i] = along(parts[i], swapped && i < 2 ? 1 - i : i, rank);
  return broadcast_together(call.graph, parts);
}

Value block_diagonal(const Call& call) {
  Values blocks = with_common_dtype(each_at_least(call, 2));
  Expr width = 0;
  for (const Value block : blocks) width = width + block.shape(1);
  Expr start = 0;
  for (Value& block : blocks) {
    const Expr own = block.shape(1);
    block = own == 0 ? full(call.graph, {block.shape(0), width}, {}, block.dtype())
                     : pad(block, 1, start, width - start - own);
    start = start + own;
  }
  return cat(blocks, 0);
}

}  // namespace

void define_joining(Table& table) {
  using C = const Call&;
  table.define("cat concat concatenate", "tensors dim=0",
               [](C call) { return cat(call.tensors("tensors"), call.integer("dim")); });
  table.define("stack", "tensors dim=0",
               [](C call) { return stack(call.tensors("tensors"), call.integer("dim")); });
  table.define("hstack", "tensors", [](C call) {
    const Values parts = with_common_dtype(each_at_least(call, 1));
    return cat(parts, parts[0].rank() == 1 ? 0 : 1);
  });
  table.define("vstack row_stack", "tensors",
               [](C call) { return cat(each_at_least(call, 2), 0); });
  table.define("dstack", "tensors", [](C call) { return cat(each_at_least(call, 3), 2); });
  table.define("column_stack", "tensors", [](C call) {
    Values parts = call.tensors("tensors");
    for (Value& piece : parts) piece = piece.rank() < 2 ? along(piece, 0, 2) : piece;
    return cat(parts, 1);
  });
  table.define("_chunk_cat", "tensors dim num_chunks", [](C call) {
    Values parts = call.tensors("tensors");
    const int axis = call.axis("dim", parts.at(0).rank());
    const Expr chunks = call.size("num_chunks");
    for (Value& x : parts) {
      const Expr each = ceil_div(x.shape(axis), chunks);
      const Expr length = each * product(part(x.shape(), axis + 1, x.rank()));
      x = reshape(pad(x, axis, 0, each * chunks - x.shape(axis)),
                  joined(part(x.shape(), 0, axis), Shape{chunks, length}));
    }
    return cat(parts, axis + 1);
  });
  table.define("pad_sequence", "sequences batch_first=False padding_value=0.0 padding_side='right'",
               [](C call) {
                 Values rows = call.tensors("sequences");
                 Expr longest = 0;
                 for (const Value row : rows) longest = max(longest, row.shape(0));
                 for (Value& row : rows) {
                   const Expr missing = longest - row.shape(0);
                   const Expr before = call.text("padding_side") == "left" ? missing : 0;
                   row = pad(row, 0, before, missing - before,
                             convert(call.real("padding_value"), row.dtype()));
                 }
                 return stack(rows, call.flag("batch_first") ? 0 : 1);
               });
  table.define("block_diag", "tensors", block_diagonal);

  for (int rank = 1; rank <= 3; ++rank) {
    table.define(
        fmt::format("atleast_{}d", rank), "self",
        [=](C call) { return at_least(call.tensor("self"), rank); }, Aliasing::Always);
    table.define(
        fmt::format("atleast_{}d.Sequence", rank), "tensors",
        [=](C call) { return each_at_least(call, rank); }, Aliasing::WithList);
  }
  table.define(
      "broadcast_tensors", "tensors",
      [](C call) { return broadcast_together(call.graph, call.tensors("tensors")); },
      Aliasing::WithList);
  table.define("meshgrid meshgrid.indexing", "tensors indexing=None", mesh_grid,
               Aliasing::WithList);
  table.define(
      "cartesian_prod", "tensors",
      [](C call) {
        Values grids = mesh_grid(call);
        for (Value& grid : grids) grid = flattened(grid);
        return grids.size() == 1 ? grids[0] : stack(grids, 1);
      },
      Aliasing::WithList);
}

}  // namespace pumice::ops
