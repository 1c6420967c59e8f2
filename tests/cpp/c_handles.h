// The C API, with handles that free themselves.
#pragma once

#include <gtest/gtest.h>

#include "api/c/handles.h"
#include "programs.h"

namespace pumice::c_test {

using Floats = std::vector<float>;
using TensorHandle = std::shared_ptr<pumice_tensor>;
using ModelHandle = std::shared_ptr<pumice_model>;

inline const pumice_source kDigits{.size = sizeof(pumice_source),
                                   .path = PUMICE_EXAMPLES "/digits.pt2"};

/// Its code and message, as "2: ...". Empty for none.
inline std::string text_of(pumice_error* error) {
  if (!error) return {};
  const std::string text =
      fmt::format("{}: {}", pumice_error_code(error), pumice_error_message(error));
  pumice_error_free(error);
  return text;
}

inline void ok(pumice_error* error) {
  if (error) throw std::logic_error(text_of(error));
}

#define EXPECT_REFUSED(call, part) \
  EXPECT_PRED_FORMAT2(testing::IsSubstring, part, pumice::c_test::text_of(call))

template <typename Handle>
std::shared_ptr<Handle> made(void (*free)(Handle*), const auto& function,
                             const auto&... arguments) {
  Handle* handle = nullptr;
  ok(function(arguments..., &handle));
  return {handle, free};
}

inline std::shared_ptr<pumice_options> options_with(
    const std::map<std::string, std::string>& values) {
  const auto options = made(pumice_options_free, pumice_options_new);
  for (const auto& [name, value] : values)
    ok(pumice_options_set(options.get(), name.c_str(), value.c_str()));
  return options;
}

inline TensorHandle wrapped(pumice_memory memory, const Extents& shape) {
  memory.size = sizeof(memory);
  memory.dtype = PUMICE_FLOAT32;
  memory.rank = shape.size();
  memory.shape = shape.data();
  return made(pumice_tensor_free, pumice_tensor_wrap, &memory);
}

inline Floats floats_of(const TensorHandle& tensor) {
  const int64_t* shape = pumice_tensor_shape(tensor.get());
  Floats values(element_count({shape, shape + pumice_tensor_rank(tensor.get())}));
  ok(pumice_tensor_read(tensor.get(), values.data(), values.size() * sizeof(float)));
  return values;
}

/// Null outputs are replaced.
inline pumice_error* try_run(const ModelHandle& model, const std::vector<TensorHandle>& inputs,
                             std::vector<TensorHandle>& outputs, pumice_call call = {}) {
  std::vector<pumice_tensor*> in;
  std::vector<pumice_tensor*> out;
  for (const TensorHandle& input : inputs) in.push_back(input.get());
  for (const TensorHandle& output : outputs) out.push_back(output.get());
  call.size = sizeof(call);
  call.inputs = in.data();
  call.input_count = in.size();
  call.outputs = out.data();
  call.output_count = out.size();
  pumice_error* error = pumice_model_run(model.get(), &call);
  for (size_t i = 0; i < out.size(); ++i) {
    if (!outputs[i] && out[i]) outputs[i] = {out[i], pumice_tensor_free};
  }
  return error;
}

inline Floats first_output(const ModelHandle& model, const std::vector<TensorHandle>& inputs) {
  std::vector<TensorHandle> outputs(pumice_model_count(model.get(), PUMICE_OUTPUTS));
  ok(try_run(model, inputs, outputs));
  return floats_of(outputs[0]);
}

constexpr int64_t kSide = 8;

/// y = x @ weight, where the weight is all 2. It adds y to its input `sum` and 1 to its state
/// `calls`, gives y twice, and asserts that x is positive.
inline ModelHandle summing_model(const Options& options, const vulkan::Adapter* adapter) {
  SourceProgram program;
  const TensorType square{DType::Float32, {kSide, kSide}};
  program.name = "forward";
  program.inputs = {{"x", square}, {"sum", square}};
  program.payloads = {{"weight", filled({kSide, kSide}, 2)}, {"calls", filled({1}, 0)}};
  program.payload_names = {{"weight", "layer.weight"}, {"calls", "calls"}};
  program.graph.inputs = {"weight", "calls", "x", "sum"};
  add_op(program, "y", "aten.mm.default", {value("x"), value("weight")});
  add_op(program, "same", "aten.mm.default", {value("x"), value("weight")});
  add_op(program, "sum1", "aten.add_.Tensor", {value("sum"), value("y")});
  add_op(program, "calls1", "aten.add_.Tensor", {value("calls"), {1.0}});
  add_op(program, "least", "aten.min.default", {value("y")});
  add_op(program, "holds", "aten.gt.Scalar", {value("least"), {0.0}});
  add_op(program, "", "aten._assert_async.msg", {value("holds"), {std::string("not positive")}});
  program.ops.back().outputs.clear();
  program.graph.outputs = {value("y"), value("same")};
  program.output_targets = {"", ""};
  program.output_names = {"y", "same"};
  const auto profile = adapter ? std::optional(adapter->profile) : std::nullopt;
  return {new pumice_model(Session("summing", program, options, adapter, profile)),
          pumice_model_free};
}

inline Floats square_of(float value) { return Floats(kSide * kSide, value); }

}  // namespace pumice::c_test
