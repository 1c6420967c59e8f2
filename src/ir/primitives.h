// The primitives that every operator is lowered to. Each says what its inputs are.
#pragma once

#include <limits>
#include <optional>
#include <string_view>
#include <variant>
#include <vector>

#include "ir/stored_array.h"
#include "ir/tensor_type.h"

namespace pumice {

class Graph;
class Packing;

// clang-format off
enum class MapOp : uint8_t {
  Cast,  // to the same dtype, it is a copy
  Reinterpret,  // the same bits, as another dtype of that width
  Neg, Abs, Not, Exp, Expm1, Log, Log1p, Sqrt, Rsqrt, Sin, Cos, Tanh, Erf, Floor, Round, Trunc,
  Add, Sub, Mul,
  Div, Rem,  // as in C: integers truncate, and the remainder has the sign of the dividend
  Pow, Atan2,
  Min, Max,  // NaN wins
  And, Or, Xor, ShiftLeft, ShiftRight,
  Philox,  // 64 random bits from a key and a counter, all int64: see `philox`
  Equal, Less, LessEqual,
  Where,
};
// clang-format on

enum class ReduceOp : uint8_t { Sum, Product, Min, Max };

std::string_view name_of(MapOp op);
std::string_view name_of(ReduceOp op);
MapOp step_of(ReduceOp op);
Number identity_of(ReduceOp op, DType dtype);
/// The first two words of Philox4x32-10 (Salmon et al., 2011), for a counter whose last two are 0.
uint64_t philox(uint64_t key, uint64_t counter);

/// For each position in one tensor (index `i` is axis `i`), a position in another, if `valid`.
struct IndexMap {
  Coordinates coordinates;
  Expr valid = 1;

  /// This map, applied to the positions that `first` gives.
  IndexMap after(const IndexMap& first) const;
  /// Whether it is a matter of strides.
  bool is_strided() const;
  bool operator==(const IndexMap&) const = default;
};

/// A position of which some coordinates are expressions, and the rest (`nullopt`) are read in
/// order from integer tensors. A value out of range is an error.
struct IndirectMap {
  std::vector<std::optional<Expr>> coordinates;
  bool wraps_negative = false;
  bool operator==(const IndirectMap&) const = default;
};

/// A way to store weights in few bits. weight_formats.h has those that there are.
struct WeightFormat {
  const Packing* packing = nullptr;
  int code_bits = 0;   // 4, 5, 6 or 8
  int group_size = 0;  // how many neighbours along the last axis share a step and a base
  DType scale_dtype = DType::Float32;

  int largest_code() const { return (1 << code_bits) - 1; }
  /// The bits of a code that lie in a second plane.
  int high_bits() const { return code_bits % 4; }
  int code_planes() const { return high_bits() == 0 ? 1 : 2; }
  auto operator<=>(const WeightFormat&) const = default;
};

namespace prim {

/// A graph that draws random numbers has one more than the user gives: the key, an int64 of rank 0.
struct Input {
  int position;
  bool operator==(const Input&) const = default;
};

/// A tensor that outlives a call, as it stands when the call begins.
struct State {
  int position;
  bool operator==(const State&) const = default;
};

struct Constant {
  StoredArray array;
  bool operator==(const Constant&) const = default;
};

/// The same number everywhere.
struct Literal {
  Number value;
  bool operator==(const Literal& other) const;
};

/// An expression of each element's own coordinates.
struct Iota {
  Expr value;
  bool operator==(const Iota&) const = default;
};

/// Element by element, on inputs of the result's shape.
struct Map {
  MapOp op;
  bool operator==(const Map&) const = default;
};

struct View {
  IndexMap source;
  /// Where each element of the input shows, if none shows twice. Writes go back through it.
  std::optional<IndexMap> inverse;
  Number fill;  // where `source` is not valid

  /// Whether it only moves elements, as a reshape or a permute does.
  bool is_bijection() const { return source.valid == 1 && inverse && inverse->valid == 1; }
  bool operator==(const View&) const = default;
};

struct Concat {
  int axis;
  bool operator==(const Concat&) const = default;
};

/// Keeps `axes`, which ascend, with size 1.
struct Reduce {
  ReduceOp op;
  std::vector<int> axes;
  bool operator==(const Reduce&) const = default;
};

/// Inputs: data, then index tensors of the result's shape.
struct Gather {
  IndirectMap source;
  bool operator==(const Gather&) const = default;
};

/// Inputs: a base, updates, then index tensors of the updates' shape. The result is the base with
/// each update written at `target`, or combined with what is there.
struct Scatter {
  IndirectMap target;
  std::optional<ReduceOp> combine;
  /// Atomics work on a word at a time, and only a sum can carry into the next.
  bool has_kernel(DType dtype) const {
    return dtype != DType::Int64 || combine.value_or(ReduceOp::Sum) == ReduceOp::Sum;
  }
  bool operator==(const Scatter&) const = default;
};

/// A running reduction along the last axis, each element included.
struct Scan {
  ReduceOp op;
  bool operator==(const Scan&) const = default;
};

/// The int64 positions that put the last axis in order. It is stable, and NaN is the largest.
struct Sort {
  static constexpr int64_t kAll = std::numeric_limits<int64_t>::max();
  /// As many keys and positions of any dtype fit the shared memory of any device.
  static constexpr int64_t kShortSpan = 1024;

  bool descending;
  /// The axis is cut into spans of this length, which are sorted apart. The last may be shorter.
  int64_t span = kAll;
  /// The result has only the first so many of each span.
  int64_t kept = kAll;
  /// Runs of this length are in order already. It divides any span that is not short.
  int64_t sorted_run = 1;

  Expr result_length(const Expr& length) const;
  bool operator==(const Sort&) const = default;
};

/// Half of a pass of a radix sort along the last axis, by one byte. Only the GPU has it. The first
/// input is keys of float32 or int32, or the items that an earlier pass made of those: int64 with a
/// key's position in the low word.
///
/// With that alone, it gives int32 [..., kDigits * spans]: how often each digit is in each span.
/// With the sums of all the counts before each, it gives the items in the order of their digits.
struct Radix {
  static constexpr int64_t kDigits = 256;
  static constexpr int64_t kSpan = 2048;

  bool descending;
  int byte;

  static Shape shape_of_counts(Shape keys);
  bool operator==(const Radix&) const = default;
};

/// Inputs: sorted sequences [batch..., S] and values [batch..., V]. The int64 position of the first
/// entry that is at least each value, or with `right` above it, as a binary search finds that.
struct Search {
  bool right;
  bool operator==(const Search&) const = default;
};

/// Inputs: [batch..., M, K] and [batch..., K, N].
struct Matmul {
  /// No option rounds the operands of its op, as in a Fourier transform. Only lowering sets it.
  bool is_exact = false;
  /// The operands are int8, and the result is int32.
  bool widens = false;
  /// Each row of the result is divided by the root of `epsilon` plus the variance of that row of A,
  /// or plus its mean square. Only the GPU's passes set it.
  struct Norm {
    double epsilon;
    bool is_centred;
    bool operator==(const Norm&) const = default;
  };
  std::optional<Norm> norm;
  bool operator==(const Matmul&) const = default;
};

/// Each run of rows has a matrix of its own, as in a mixture of experts. Inputs: [M, K], matrices
/// [G, K, N], and int32 [G]: where each run ends, ascending. The last takes all the rows that
/// remain.
struct GroupedMatmul {
  bool operator==(const GroupedMatmul&) const = default;
};

/// Linear algebra on each matrix of a batch, in float32 or float64. Several results are packed into
/// one, and positions are floats. A singular matrix is no error: it shows on a diagonal.
struct Linalg {
  enum class Kind : uint8_t {
    /// [M, N] to [M, N + 2]: L below the diagonal and U from it up; then for each row the one that
    /// it was swapped with at its step, and the one that it was at first.
    Lu,
    /// [N, N] to its lower factor, from its lower half. A pivot that is not positive is left as it
    /// is.
    Cholesky,
    /// A lower triangle [N, N] and a vector [1, N] to the vector that the triangle turns into that.
    Substitute,
    /// Swaps [1, M], as in Lu, to the order that they make.
    Unpivot,
    // Only the CPU has the rest.
    /// [M, N] to [M + 1, N]: R, with reflectors below it, and their factors in the last row.
    Householder,
    /// Such reflectors [M + 1, K] to the first columns of their product.
    Orthogonal,
    /// [M, N], with M >= N, to rows of U, then one of the singular values, and then rows of V.
    /// There are N columns, or M for all of U.
    Svd,
    /// The same to [1, N].
    SingularValues,
    /// The lower half of [N, N] to [N + 1, N]: eigenvectors, then a row of their values, ascending.
    Eigh,
  };

  Kind kind;
  bool has_kernel() const { return kind <= Kind::Unpivot; }
  bool operator==(const Linalg&) const = default;
};

/// Non-maximum suppression: bool [N], true for each box that overlaps no earlier one that is kept.
/// The input is corners [N, 4]. For the GPU it is int32 [ceil(N / 32), N] instead, in which a box's
/// column has a bit for each earlier one that it overlaps.
struct Suppress {
  static constexpr int64_t kWordBits = 32;

  /// Boxes overlap if their intersection over their union is above this.
  double threshold;
  bool operator==(const Suppress&) const = default;
};

/// Pools each bin of each region: [R, rows, columns, C]. Inputs: pictures [N, H, W, C] that are not
/// empty; the bins' spans down [R, rows, 5] and across [R, columns, 5]; and each region's picture,
/// int32 [R, 1] and in range.
///
/// A span is `first, count, origin, side, samples`: it takes `count` steps from `first`. A step is
/// a pixel, or for Samples the place `origin + (step + 0.5) * side / samples`, which is
/// interpolated. A place more than a pixel outside adds nothing.
struct Regions {
  static constexpr int64_t kSpanFields = 5;
  enum class Kind : uint8_t { Samples, Sum, Max };

  Kind kind;
  /// Each bin has channels of its own, so the pictures have C * rows * columns.
  bool is_by_position;
  bool operator==(const Regions&) const = default;
};

/// Inputs: [N, C, spatial...] and weights [O, C / groups, window...]. Padding is with zeros.
struct Convolution {
  Extents stride;
  Extents padding;  // before each axis; the result's shape implies what comes after
  Extents dilation;
  int64_t groups;
  bool operator==(const Convolution&) const = default;
};

/// softmax(scale * Q K^T + bias) V, with zeros for a row that is wholly masked. Inputs: the factors
/// [batch..., L, D], [batch..., S, D] and [batch..., S, E], then those of each `has_` that is set.
struct Attention {
  static constexpr size_t kFactors = 3;

  double scale;
  bool causal;
  /// [batch..., L, S]. The other two need it.
  bool has_bias = false;
  /// Booleans of that shape. Where one is true, the score is the bias alone.
  bool has_fills = false;
  /// Two of int32 [batch..., L, 1]. The bias leaves a query no weight but among so many of the last
  /// keys, and so many of the first.
  bool has_reach = false;
  bool operator==(const Attention&) const = default;
};

/// All the steps of a small recurrent layer, in float32. Each of H units has four gates side by
/// side, in PyTorch's order, of which a cell may use only the first. Inputs: the input's share of
/// the gates [B, T, 4 H], the state's weights [H, 4 H] and bias [4 H], and the first output and
/// memory [B, 2, H]. The result is [B, T + 1, H]: each output, and then the last memory.
struct Recurrence {
  enum class Cell : uint8_t { Lstm, Gru, Tanh, Relu };
  static constexpr int kGates = 4;
  /// Any device has a thread for each of so many units.
  static constexpr int64_t kMostUnits = 128;

  Cell cell;
  bool operator==(const Recurrence&) const = default;
};

/// Low-bit weights [leading..., length], as decode.h defines them. Inputs: the planes of the codes
/// and then those of the scales, which start with the same leading axes.
struct Decode {
  WeightFormat format;
  /// It is not folded at load. Each kernel decodes what it reads, so only the inputs are stored.
  bool stays_coded = false;
  bool operator==(const Decode&) const = default;
};

/// Work on weights that the host does at load. encode.h says what each kind takes and gives.
struct Encode {
  enum class Kind : uint8_t { ColumnScales, Round, Pack, Unblock, Plane, Bounded };

  Kind kind;
  WeightFormat format;
  /// The value of code 0, for Pack and Bounded; the first byte, for Plane.
  int64_t start = 0;
  bool operator==(const Encode&) const = default;
};

/// Reads half or low-bit weights [G, rows, length] as they are stored. Only the CPU has it. The
/// last inputs are their planes as [G, panels, items, kRows], so that a vector has one item of each
/// row: halves, or else codes, and then a step and a base of float32 for each group.
struct Panels {
  static constexpr int64_t kRows = 16;
  enum class Kind : uint8_t {
    Product,  // First inputs: [M, length] and the ends, as of a GroupedMatmul. It gives [M, rows].
    Lookup,   // First input: the numbers of rows, which it gives.
  };

  Kind kind;
  /// That of the weights, whose scales are here worked out. It has no packing for halves.
  WeightFormat format;
  int64_t rows;
  bool wraps_negative = false;
  bool operator==(const Panels&) const = default;
};

/// One result, after the host has repeated `body` while a condition holds. Inputs: the first
/// condition, then the inputs of the body: those that are carried, those that are sliced, and
/// others. The body's outputs are the next condition, the next carried values, and any that are
/// stacked.
struct Loop {
  std::shared_ptr<const Graph> body;
  int result;
  int carried;
  /// Each step takes the next slice of these along their first axis, until there is none.
  int sliced = 0;
  /// The last input is a key, from which each step's own is made.
  bool draws = false;
  bool operator==(const Loop&) const = default;
};

/// Stands in for a result of an op that cannot be lowered, so that the rest can still be planned.
struct Missing {
  int result;
  bool operator==(const Missing&) const = default;
};

}  // namespace prim

using Primitive = std::variant<prim::Input, prim::State, prim::Constant, prim::Literal, prim::Iota,
                               prim::Map, prim::View, prim::Concat, prim::Reduce, prim::Gather,
                               prim::Scatter, prim::Scan, prim::Sort, prim::Radix, prim::Search,
                               prim::Matmul, prim::GroupedMatmul, prim::Linalg, prim::Suppress,
                               prim::Regions, prim::Convolution, prim::Attention, prim::Recurrence,
                               prim::Decode, prim::Encode, prim::Panels, prim::Loop, prim::Missing>;

std::string_view name_of(prim::Recurrence::Cell cell);
std::string_view name_of(prim::Linalg::Kind kind);
std::string_view name_of(const Primitive& primitive);

}  // namespace pumice
