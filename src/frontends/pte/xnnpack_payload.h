#pragma once

#include "frontends/pte/xnnpack_values.h"

namespace pumice::pte {

/// The graph of an XnnpackBackend delegate, which is written out into the graph around it.
class XnnpackPayload {
 public:
  /// `types` are those of the call's arguments: its inputs, and then its results.
  XnnpackPayload(File& file, const schema::Delegate& delegate, Builder& builder,
                 std::vector<ResultType> types);

  size_t input_count() const { return types_.size() - outputs_.size(); }
  Argument::List call(const Argument::List& inputs);

 private:
  const TracedTensor& type_of(const xnnpack::Tensor& external) const;

  Builder& builder_;
  Payload payload_;
  const xnnpack::Graph& graph_;
  XnnpackValues values_;
  std::vector<ResultType> types_;
  std::vector<const xnnpack::Tensor*> inputs_;
  std::map<size_t, const xnnpack::Tensor*> outputs_;  // by their places among the arguments
};

}  // namespace pumice::pte
