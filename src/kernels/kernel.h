// A kernel is a template together with scalar expressions that fill its holes: how each operand
// is read, and what is done with each result. Fusion is the making of those expressions.
#pragma once

#include <optional>
#include <vector>

#include "device/commands.h"
#include "device/profile.h"
#include "ir/graph.h"
#include "kernels/rejection.h"

namespace pumice {

class Template;

using ScalarId = int;

/// A tensor in device memory.
struct Buffer {
  TensorType type;  // as stored
  Arena arena;
  NodeId node;
  /// Where it lies, unless it is an activation. Weights and state may have several allocations.
  int allocation = 0;
  int64_t offset = 0;
  /// The same values in half precision, for the products that read them.
  std::optional<BufferId> half_copy;
};

/// The ids of the indices that a kernel's expressions are written in. A thread works on several
/// neighbouring elements at once, one in each lane.
namespace index_id {
constexpr int kBatch = 32;
constexpr int kRow = 33;
constexpr int kColumn = 34;
constexpr int kLane = 35;
constexpr int kFirstLoaded = 36;  // from here on, indices that are read from tensors
}  // namespace index_id

struct Scalar {
  enum class Kind : uint8_t {
    Literal,
    Index,        // the value of `index`
    Load,         // `buffer` at `index`; zero where `guard` fails. Inputs: the Checked that it uses
    Map,          // `op` on the inputs
    Select,       // the first input where `guard` holds, otherwise the second
    Checked,      // the input as the index `variable`, reported if it is outside [0, `index`)
    Reduce,       // the input over all columns
    Accumulator,  // what the template computed: its result number `index`
  };

  Kind kind;
  DType dtype;
  std::vector<ScalarId> inputs;
  MapOp op = MapOp::Cast;
  ReduceOp reduction = ReduceOp::Sum;
  Number literal;
  BufferId buffer = -1;
  Expr index;
  Expr guard = 1;
  int variable = 0;
  bool wraps_negative = false;
  std::vector<int> ops;  // to blame for a bad index
  /// A bit for each index that the value depends on.
  uint64_t indices = 0;

  bool uses(int id) const { return (indices >> id & 1) != 0; }
};

/// The scalars that a Decode has become, for the templates and instructions that have a shorter way
/// to `weight = code * step + base`.
struct DecodedWeight {
  ScalarId weight;
  ScalarId code;
  ScalarId step;
  ScalarId base;
  /// The code is `code_bits` of `word`, from bit `shift` up.
  ScalarId word;
  Expr shift;
  int code_bits;
  int largest_code;
};

struct Store {
  BufferId buffer;
  Expr offset;
  ScalarId value;
  std::vector<ScalarId> checked;    // the indices that `offset` uses
  std::optional<ReduceOp> combine;  // atomically, with what is there
  /// It rounds a float32 to half precision, and reports one that is too large.
  bool is_watched = false;
  /// Where it happens. It is the same for all lanes.
  Expr guard = 1;
};

/// What a kernel tells the host of its faults, in three vectors. It writes none unless there is
/// one.
struct FaultRecord {
  int32_t bad_index_id;  // one more than that of a Checked scalar that was out of range
  int32_t extent;
  int64_t index;
  /// Set where a finite value was beyond the range of half precision.
  alignas(kVectorBytes) uint32_t store_overflowed;
  alignas(kVectorBytes) uint32_t operand_overflowed;
};

/// One storage buffer of the shader: a window on an arena that holds one tensor, or several
/// where the device allows too few.
struct Binding {
  std::vector<BufferId> buffers;
  bool reads = false;
  bool writes = false;
};

/// How a kernel uses one buffer.
struct Access {
  BufferId buffer;
  /// Its binding starts this many bytes in, and its positions count from there. So the steps of a
  /// loop, which differ only in where they read and write, have one shader.
  int64_t skipped_bytes = 0;
  /// The most elements that lie from the first that it touches to the last.
  int64_t span = 0;
  /// How many of its loads and stores have positions that are known beforehand.
  int direct_uses = 0;
};

/// A Rows kernel that a product's workgroups go on to run, each on its own columns, as a depthwise
/// convolution or a pool after a pointwise one. Its scalars and stores follow the product's.
struct Sequel {
  /// The product's result. It lies only in shared memory, so it has no binding.
  BufferId between;
  int element_bytes;
  Expr rows;
  Expr columns;
  int lanes;
  ScalarId first_scalar;
};

struct Kernel {
  const Template* kind = nullptr;
  NodeId root = kNoNode;
  NodeId anchor = kNoNode;  // of a product
  std::vector<int> ops;     // the source ops that it does work for
  Features features;        // the tiers that it may use
  Expr condition = 1;       // on the sizes; where it fails, another kernel does this one's work
  /// On the sizes too. Where it fails, one workgroup would run for longer than a watchdog allows.
  Expr is_short_enough = 1;

  /// The extents of the result, in elements.
  Expr batch = 1;
  Expr rows = 1;
  Expr columns = 1;
  Expr depth = 1;  // what is summed over: K, or the size of a query
  Expr keys = 1;   // or the groups of a grouped product
  /// The most workgroups that share the keys of one tile.
  Expr shares = 1;
  int lanes = 1;
  int operand_lanes = 1;
  /// Those of a product's second operand. Low-bit weights are small, so a load may take more.
  int weight_lanes = 1;
  /// 2 or 4 if the epilogue joins so many neighbouring columns into one result, as gates do.
  int columns_per_result = 1;
  bool lanes_in_columns = true;
  /// Its threads share no work: each computes its own elements from start to end.
  bool is_elementwise = false;
  bool uses_matrix_units = false;
  /// What a product's operands are rounded to as they are read.
  DType operand_dtype = DType::Float32;
  /// The anchor's, which the template computes.
  Primitive primitive = prim::Matmul{};

  std::vector<Scalar> scalars;
  /// In the primitive's order. Each is a function of batch, row, column and lane, where columns
  /// run along the depth.
  std::vector<ScalarId> operands;
  std::vector<Store> stores;
  std::vector<DecodedWeight> decoded_weights;
  /// The float32 operands that it rounds as it reads them, and reports if they are too large.
  std::vector<ScalarId> watched_operands;
  std::optional<Sequel> sequel;
  /// For its FaultRecord, if it checks an index or watches a value.
  std::optional<BufferId> fault_buffer;
  /// What the template itself reads and writes.
  std::vector<BufferId> scratch;
  /// It only saves what a scatter is about to overwrite.
  bool is_undo_log = false;
  /// It runs beside a product that has taken over a norm, and so gets only the few cores that this
  /// leaves.
  bool is_beside_product = false;

  /// In order of use, and without its fault record.
  std::vector<Access> accesses;
  /// How many of its loads and stores have a position that comes from a tensor.
  int indexed_accesses = 0;
  std::vector<Binding> bindings;
  /// The push constants are the first workgroup, these buffers' offsets in their bindings, and
  /// sizes.
  std::vector<BufferId> pushed_offsets;
  std::vector<int> pushed_symbols;
  /// The expressions that are wrong unless they, and each step towards them, fit 32 bits.
  std::vector<Expr> exact_integers;
  Expr flops;

  /// Its product's norm, if it has one.
  const prim::Matmul::Norm* norm() const;
  bool keeps_in_shared_memory(BufferId id) const { return sequel && sequel->between == id; }
  bool runs_at(const Sizes& sizes) const { return condition.evaluate(sizes) != 0; }
  /// The decoded weight in which scalar `id` plays `role`, or null.
  const DecodedWeight* find_decoded(ScalarId DecodedWeight::* role, ScalarId id) const;
  std::vector<BufferId> reads() const;
  std::vector<BufferId> writes() const;
  int push_constant_bytes(const Reach& reach = {}) const;
};

/// Its template and extents, then a line for each scalar, operand and store.
std::string to_string(const Kernel& kernel);

}  // namespace pumice
