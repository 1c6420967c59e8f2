#pragma once

#include "frontends/pte/builder.h"
#include "frontends/pte/file.h"
#include "frontends/pte/results.h"
#include "schemas/vulkan.h"

namespace pumice::pte {

/// The graph of a VulkanBackend delegate, which is written out into the graph around it.
///
/// The exporter narrows int64 to int32 and, with `force_fp16`, float32 to float16. Both are undone
/// here, so that each op has the dtypes that PyTorch gave it, and only weights stay narrow.
class VulkanPayload {
 public:
  VulkanPayload(File& file, const schema::Delegate& delegate, Builder& builder);

  /// The tensors and numbers that go in and come out, as the payload has them.
  std::vector<ResultType> input_types() const { return types_of(items_of(graph_.inputs())); }
  std::vector<ResultType> output_types() const { return types_of(items_of(graph_.outputs())); }

  Argument::List call(const Argument::List& inputs, const ResultMatch& match);

 private:
  const vulkan::Value& value(int64_t index) const;
  const vulkan::Tensor* constant_at(int64_t index) const;
  TracedTensor stored_type(const vulkan::Tensor& tensor) const;
  ResultType type_of(int64_t index) const;
  std::vector<ResultType> types_of(const std::vector<int64_t>& indices) const;
  std::vector<int64_t> results_of(const vulkan::Call& call) const;
  StoredArray array_of(const vulkan::Tensor& tensor);

  void find_written_constants();
  std::set<int64_t> sources_of(int64_t index);
  std::map<int64_t, int64_t> match_buffers(const std::vector<int64_t>& updates);

  /// What a value holds now, in the dtype that it is stored in.
  Argument stored(int64_t index);
  Argument read(int64_t index, bool in_list = false);
  void write(int64_t index, const Argument& result);
  void add_call(const vulkan::Call& call);

  File& file_;
  Builder& builder_;
  Payload payload_;
  const vulkan::Graph& graph_;
  bool forces_half_ = false;

  std::map<int64_t, int64_t> prepacked_;  // the constant that a value is the device's copy of
  std::set<int64_t> written_;             // constants that are really buffers
  std::map<int64_t, Argument> states_;
  std::map<int64_t, Argument> stored_;
  std::map<int64_t, Argument> widened_;
};

}  // namespace pumice::pte
