#include "kernels/products/sequel.h"

#include <algorithm>

#include "embedded_glsl.h"
#include "kernels/glsl/holes.h"
#include "kernels/glsl/rows.h"

namespace pumice::templates {
namespace {

using Kind = Scalar::Kind;

// The column of a tile that a lane of the sequel is for.
Expr column_of(const Sequel& sequel, const Expr& columns, int tile_columns) {
  const Expr row = Expr::index(index_id::kRow, sequel.rows / sequel.lanes);
  return row % (columns / sequel.lanes) % (tile_columns / sequel.lanes) * sequel.lanes +
         Expr::index(index_id::kLane, sequel.lanes);
}

// The row of the product that a load of the sequel reads, if that is in the lane's own column.
std::optional<Expr> row_read_by(const Scalar& load, const Sequel& sequel, const Expr& columns) {
  // Only with an index for each does the simplifier tell a place from its column.
  const Expr across = columns / sequel.lanes;
  const Expr place = Expr::index(0, sequel.rows / columns);
  const Expr column = Expr::index(1, across);
  const Expr position = load.index.with_index(index_id::kRow, place * across + column);
  const std::optional<Expr> row = exact_quotient(
      position - column * sequel.lanes - Expr::index(index_id::kLane, sequel.lanes), columns);
  if (!row || row->uses_index(index_id::kLane) || load.guard.uses_index(index_id::kLane))
    return std::nullopt;
  const Expr own = Expr::index(index_id::kRow, sequel.rows / sequel.lanes);
  return row->with_index(0, own / across).with_index(1, own % across);
}

Expr row_major_place(const Kernel& product, const Expr& period) {
  const Expr column = Expr::index(index_id::kColumn, product.columns / product.lanes);
  return Expr::index(index_id::kRow, product.rows) * period +
         column % (period / product.lanes) * product.lanes +
         Expr::index(index_id::kLane, product.lanes);
}

bool has_one_plain_result(const Kernel& product) {
  if (!std::holds_alternative<prim::Matmul>(product.primitive) || !product.kind->takes_sequel() ||
      !product.uses_matrix_units || product.sequel || product.batch != 1 ||
      product.columns_per_result != 1 || product.stores.size() != 1)
    return false;
  const Store& store = product.stores[0];
  return store.offset == row_major_place(product, product.columns) && store.guard == 1 &&
         !store.combine;
}

bool is_one_reduction(const Kernel& next) {
  const auto count = [&](Kind kind) {
    return std::ranges::count(next.scalars, kind, &Scalar::kind);
  };
  return next.kind->can_be_sequel() && !next.lanes_in_columns && count(Kind::Checked) == 0 &&
         count(Kind::Reduce) == 1 && next.decoded_weights.empty() &&
         std::ranges::find(next.scalars, Kind::Reduce, &Scalar::kind)->dtype == DType::Float32;
}

bool is_static(const Kernel& kernel) {
  return kernel.condition == 1 && kernel.rows.is_constant() && kernel.columns.is_constant() &&
         kernel.depth.is_constant();
}

}  // namespace

std::optional<Kernel> with_sequel(const Kernel& product, const Kernel& next,
                                  const std::vector<Buffer>& buffers) {
  if (!is_static(product) || !is_static(next) || !has_one_plain_result(product) ||
      !is_one_reduction(next))
    return std::nullopt;
  const BufferId between = product.stores[0].buffer;
  const Sequel sequel{between,    static_cast<int>(size_of(buffers[between].type.dtype)),
                      next.rows,  next.columns,
                      next.lanes, static_cast<ScalarId>(product.scalars.size())};
  // Shared memory is an array of one type.
  if (std::min(product.lanes, next.lanes) * sequel.element_bytes < kVectorBytes ||
      next.lanes > kVectorHalves || product.columns % next.lanes != 0 ||
      next.rows % product.columns != 0)
    return std::nullopt;

  Kernel both = product;
  for (Scalar scalar : next.scalars) {
    if (scalar.buffer == between && !row_read_by(scalar, sequel, product.columns))
      return std::nullopt;
    for (ScalarId& input : scalar.inputs) input += sequel.first_scalar;
    both.scalars.push_back(std::move(scalar));
  }
  for (Store store : next.stores) {
    store.value += sequel.first_scalar;
    both.stores.push_back(std::move(store));
  }
  both.sequel = sequel;
  both.root = next.root;
  both.ops = distinct(joined(product.ops, next.ops));
  both.flops = product.flops + next.flops;
  if (!both.fault_buffer) both.fault_buffer = next.fault_buffer;
  return both;
}

SequelText emit_sequel(const Kernel& kernel, const Tile& tile, const DeviceProfile& profile,
                       glsl::Memory& memory) {
  using glsl::define;
  if (!kernel.sequel) return {kernel, define("run_sequel(first_column)", "")};
  const Sequel& sequel = *kernel.sequel;
  Kernel product = kernel;
  product.stores.resize(1);
  product.stores[0].offset = row_major_place(kernel, tile.columns);

  Kernel rows{.rows = sequel.rows,
              .columns = sequel.columns,
              .lanes = sequel.lanes,
              .lanes_in_columns = false,
              .scalars = kernel.scalars,
              .stores = {kernel.stores.begin() + 1, kernel.stores.end()}};
  // The product's loads are not for it to make.
  std::fill_n(rows.scalars.begin(), sequel.first_scalar, Scalar{Kind::Literal});
  for (Scalar& load : rows.scalars) {
    if (load.buffer != sequel.between) continue;
    load.index = row_read_by(load, sequel, kernel.columns).value() * tile.columns +
                 column_of(sequel, kernel.columns, tile.columns);
  }

  // Threads that would be idle share the terms of a row.
  const int64_t own_rows = (sequel.rows / kernel.columns).offset() * tile.columns / sequel.lanes;
  int sharing = 1;
  while (2 * sharing * own_rows <= tile.threads && tile.threads % (2 * sharing) == 0 &&
         int64_t{8} * sharing <= sequel.columns.offset())
    sharing *= 2;
  const Tile own{.threads = tile.threads,
                 .rows = tile.threads / sharing,
                 .columns = sharing,
                 .prefetch = glsl::most_unrolled_columns(profile)};
  const auto count = [](const Expr& size) { return static_cast<int>(size.offset()); };
  return {std::move(product),
          define("KEPT_VECTORS",
                 count(kernel.rows * tile.columns * sequel.element_bytes / kVectorBytes)) +
              define("SEQUEL_LANES", sequel.lanes) +
              define("SEQUEL_ROWS", count(sequel.rows / sequel.lanes)) +
              define("SEQUEL_ACROSS", count(kernel.columns / sequel.lanes)) +
              define("SEQUEL_OWN", tile.columns / sequel.lanes) + define("SEQUEL_TURN", own.rows) +
              embedded::sequel +
              glsl::generate_rows_function(rows, own, "sequel_turn(int first_column, int first)",
                                           "sequel_row(first_column, first + local_row)", memory)};
}

}  // namespace pumice::templates
