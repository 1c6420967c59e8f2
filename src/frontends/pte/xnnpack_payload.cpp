#include "frontends/pte/xnnpack_payload.h"

#include "frontends/pte/xnnpack_nodes.h"

namespace pumice::pte {
namespace {

enum Role : uint8_t { kInput = 1, kOutput = 2 };

// XNNPACK sees a tensor's axes in the order in which they lie in memory. Where both orders give the
// same memory, the exporter takes it for channels first.
bool is_channels_last(const TracedTensor& type) {
  const Extents& shape = type.shape;
  return shape.size() == 4 && shape[1] > 1 && shape[2] * shape[3] > 1 && type.strides[1] == 1;
}

}  // namespace

XnnpackPayload::XnnpackPayload(File& file, const schema::Delegate& delegate, Builder& builder,
                               std::vector<ResultType> types)
    : builder_(builder),
      payload_(file.payload_of(delegate).bytes, "XH00"),
      graph_(verified<xnnpack::Graph>(payload_.graph, "an XNNPACK partition")),
      values_(file, payload_, graph_, builder),
      types_(std::move(types)) {
  builder.count_arguments(count_of(graph_.nodes()));
  for (const xnnpack::Tensor* tensor : values_.tensors()) {
    if ((tensor->role() & kInput) != 0) inputs_.push_back(tensor);
    if ((tensor->role() & kOutput) != 0) outputs_.emplace(tensor->argument(), tensor);
  }
  if (graph_.argument_count() != types_.size() || outputs_.empty() ||
      outputs_.rbegin()->first >= types_.size()) {
    fail("it is damaged: an XNNPACK partition does not have the arguments that it is called with");
  }
  if (outputs_.begin()->first != input_count()) {
    fail<Refusal>(
        "an XNNPACK partition never sets some of its results, as ExecuTorch 1.0 can write it for a "
        "quantised transposed convolution. Export the model with a later release");
  }
}

const TracedTensor& XnnpackPayload::type_of(const xnnpack::Tensor& external) const {
  const ResultType& type = types_.at(external.argument());
  if (!type) fail("it is damaged: an XNNPACK partition is given a number for a tensor");
  const DType own = values_.dtype_of(external.id());
  const Extents shape = values_.shape_of(external.id());
  if (type->dtype != own || std::max<size_t>(type->shape.size(), 1) != shape.size()) {
    fail("it is damaged: an XNNPACK partition has {}{} where its call has {}{}",
         pumice::name_of(own), shape, type->dtype ? pumice::name_of(*type->dtype) : "",
         type->shape);
  }
  return *type;
}

// A scalar is a vector in the payload.
Argument::List XnnpackPayload::call(const Argument::List& inputs) {
  for (const xnnpack::Tensor* tensor : inputs_) {
    if (tensor->argument() >= inputs.size())
      fail("it is damaged: an XNNPACK partition is given too few inputs");
    const TracedTensor& type = type_of(*tensor);
    Argument input = inputs[tensor->argument()];
    if (type.shape.empty()) input = builder_.reshape(input, dense_type(type.dtype, {1}));
    if (is_channels_last(type)) input = builder_.permute(input, {0, 2, 3, 1});
    values_.store(tensor->id(), input);
  }
  for (const xnnpack::Node* node : items_of(graph_.nodes()))
    add_xnnpack_node(*node, values_, builder_);
  Argument::List results;
  for (const auto& [place, tensor] : outputs_) {
    const TracedTensor& type = type_of(*tensor);
    Argument result = values_.stored(tensor->id());
    if (type.shape.empty()) result = builder_.reshape(result, type);
    if (is_channels_last(type)) result = builder_.permute(result, {0, 3, 1, 2});
    builder_.expect(result, type);
    results.push_back(result);
  }
  return results;
}

}  // namespace pumice::pte
