#pragma once

#include <optional>
#include <set>
#include <string>
#include <vector>

#include "ir/source.h"

namespace pumice::pte {

/// A tensor's type, or nothing for a number.
using ResultType = std::optional<TracedTensor>;

TracedTensor dense_type(std::optional<DType> dtype, const Extents& shape);
/// For a tensor whose sizes the file does not give. Lowering works them out.
TracedTensor unsized_type(std::optional<DType> dtype, int rank);
Argument list_of(const Extents& integers);
/// The elements of `type`, which start `bytes`.
StoredArray array_in(const Blob& bytes, const TracedTensor& type);
const std::string& name_in(const Argument& reference);

/// Collects the calls of a method, and of the payloads that it calls, into one source graph.
/// Every value gets a name of its own, and nothing is written in place.
class Builder {
 public:
  SourceProgram program;
  /// Where calls come from, for their `location`.
  std::string location;

  Argument input(const std::string& name, const TensorType& type, const TracedTensor& traced);
  /// Elements that are never written.
  Argument constant(const StoredArray& array);
  /// Elements that may be written, and then outlive a call.
  Argument state(StoredArray initial, const std::string& name = {});
  /// Makes `value` what the input or state `target` holds once a call ends.
  void write_back(const Argument& target, const Argument& value);
  size_t write_backs() const { return write_backs_.size(); }

  /// `arguments` are all those of the op's schema, in order.
  Argument::List call(const std::string& target, Argument::List arguments,
                      const std::vector<ResultType>& results, std::string refusal = {});
  /// Anything but a tensor of another dtype comes back as it is.
  Argument cast(const Argument& value, std::optional<DType> dtype);
  Argument reshape(const Argument& value, const TracedTensor& type);
  /// Null for anything but a tensor.
  const TracedTensor* type_of(const Argument& value) const;
  int rank_of(const Argument& tensor) const;

  /// An op on `x` and `rest`, whose one result is unsized. By default that has the dtype and the
  /// rank of `x`.
  Argument apply(const std::string& target, const Argument& x, const Argument::List& rest,
                 std::optional<DType> dtype = {}, std::optional<int> rank = {});
  Argument permute(const Argument& x, const Extents& order);
  /// Gives a tensor the type that the file says it has. If it is unsized, lowering checks that.
  void expect(const Argument& tensor, const TracedTensor& type);

  /// The calls made since `begin_branch`, which leave the enclosing graph.
  struct Branch {
    std::vector<int> ops;
    Argument::List results;
  };
  size_t begin_branch() const { return program.graph.ops.size(); }
  Branch end_branch(size_t begin, Argument::List results);
  Argument::List choose(const Argument& condition, const Branch& if_true, const Branch& if_false);

  /// Lists may be shared in the file, so their total is bounded here and not by its size.
  void count_arguments(int64_t count);
  SourceProgram finish(const Argument::List& outputs) &&;

 private:
  Argument payload(const StoredArray& array);

  std::vector<std::pair<std::string, Argument>> write_backs_;
  int64_t arguments_ = 0;
};

/// Rewrites ops that use a position taken from a tensor, such as where to write to a cache, so
/// that it stays a tensor. As a size, it would have to be read by the CPU.
void keep_positions_on_device(SourceProgram& program);

}  // namespace pumice::pte
