#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "ir/source.h"
#include "ir/value.h"

namespace pumice::ops {

/// A Python number that the graph computes: a fraction of sizes where that is what Python's own
/// arithmetic gives, and otherwise a tensor.
struct Scalar {
  DType dtype = DType::Int64;  // Bool, Int64 or Float64
  Expr numerator;
  Expr denominator = 1;
  std::optional<Value> tensor;    // of rank 0, in a dtype that holds the number exactly
  std::optional<double> example;  // of a tensor that follows from the sizes alone
};

/// While this lives, new nodes are the host's own work and belong to no op. Python's floats are
/// float64, which must not take the ops that use them off the GPU.
class OnHost {
 public:
  explicit OnHost(Graph& graph)
      : graph_(graph), origin_(std::exchange(graph.current_origin, Origin())) {}
  ~OnHost() { graph_.current_origin = std::move(origin_); }
  OnHost(const OnHost&) = delete;
  OnHost& operator=(const OnHost&) = delete;

 private:
  Graph& graph_;
  Origin origin_;
};

/// A complex tensor, as floats with a last axis of 2.
struct Complex {
  Value pairs;
};

/// An argument, with its references resolved.
struct Bound {
  using List = std::vector<Bound>;
  std::variant<std::monostate, bool, int64_t, double, std::complex<double>, std::string, DType,
               Value, Complex, Scalar, List, Opaque>
      value;
  /// What the trace recorded of a tensor, if anything.
  const TracedTensor* traced = nullptr;

  template <typename T>
  const T* as() const {
    return std::get_if<T>(&value);
  }
};

/// One call of an operator. Each accessor fails if the argument is of another kind.
class Call {
 public:
  using Arguments = std::vector<std::pair<std::string_view, Bound>>;
  Call(Graph& graph, Arguments arguments) : graph(graph), arguments_(std::move(arguments)) {}

  const Bound& operator[](std::string_view name) const;
  /// Whether the operator has this argument, and it is not None.
  bool given(std::string_view name) const;

  Value tensor(std::string_view name) const;
  Values tensors(std::string_view name) const;
  /// A tensor or a number, as a value of `dtype`.
  Value operand(std::string_view name, DType dtype) const;
  /// PyTorch's result type for these tensors and numbers. Those that are None are skipped.
  DType result_type(std::initializer_list<std::string_view> names) const;

  Expr size(std::string_view name) const;
  Shape sizes(std::string_view name) const;
  int64_t integer(std::string_view name) const;
  Extents integers(std::string_view name) const;
  /// Exactly `count` integers, of which one may stand for all.
  Extents integers(std::string_view name, int count) const;
  Number number(std::string_view name) const;
  double real(std::string_view name) const { return as_double(number(name)); }
  bool flag(std::string_view name) const;
  const std::string& text(std::string_view name) const;
  DType dtype(std::string_view name, DType if_none) const;
  /// An axis of a tensor of `rank`, made non-negative.
  int axis(std::string_view name, int rank) const;
  std::vector<int> axes(std::string_view name, int rank) const;

  /// The same call, with what `change` gives for each argument.
  Call changed(const std::function<Bound(std::string_view, const Bound&)>& change) const;

  Graph& graph;
  /// What the trace recorded of the first result, for the ops of complex numbers.
  std::optional<DType> traced_dtype;

 private:
  Arguments arguments_;
};

/// As in PyTorch, a tensor of rank 0 accepts axes 0 and -1.
int wrap_axis(int64_t axis, int rank);
/// An integer tensor of rank 0 as a size that is known only during a call. `example` is its value
/// at the example's sizes, if those decide it.
Expr measure_integer(Value x, std::optional<double> example = {});
/// A tensor or a number, as a value of `dtype`. A number is rounded to it, as PyTorch does for
/// most ops.
Value value_of(Graph& graph, const Bound& operand, DType dtype);
/// `number` as a tensor of `dtype` holds it.
Number rounded(Number number, DType dtype);

/// The dtype that a floating-point function gives for `dtype`.
constexpr DType floating(DType dtype) { return is_floating(dtype) ? dtype : DType::Float32; }
/// `x` as at least float32, in which sums and norms are computed.
inline Value widen(Value x) { return cast(x, promote(x.dtype(), DType::Float32)); }

}  // namespace pumice::ops
