#pragma once

#include "frontends/pte/builder.h"
#include "frontends/pte/file.h"
#include "schemas/xnnpack.h"

namespace pumice::pte {

/// As the arguments `scale` and `zero_point`.
Argument::List parameters_of(const xnnpack::PerTensor& grid);

/// The tensors of an XNNPACK graph, by their ids.
///
/// There, quantisation is a part of a tensor's type. Here it is spelt out as in a PyTorch graph:
/// reading such a tensor dequantises its codes, and writing one quantises.
class XnnpackValues {
 public:
  XnnpackValues(File& file, const Payload& payload, const xnnpack::Graph& graph, Builder& builder);

  std::vector<const xnnpack::Tensor*> tensors() const;
  /// Only those of constants can be relied on. The others are the example's, at times in another
  /// order, and XNNPACK works them out again.
  Extents shape_of(int64_t id) const;
  /// What its elements, or their codes, are held in.
  DType dtype_of(int64_t id) const;
  /// The float that work on these tensors is done in.
  DType real_dtype(std::initializer_list<int64_t> ids) const;
  /// Whether the codes of one stand for the same values in the other, wherever they are moved to.
  bool share_codes(int64_t first, int64_t second) const;

  /// The one scale and zero point of a tensor of 8-bit codes. Null for any other tensor.
  const xnnpack::PerTensor* fixed_grid(int64_t id) const;
  /// The scale of such a tensor, or those of a weight's channels. Nothing for any other.
  std::optional<Argument> scales_of(int64_t id);

  /// Its elements or their codes.
  Argument stored(int64_t id);
  void store(int64_t id, const Argument& elements);
  Argument read(int64_t id, DType real);
  void write(int64_t id, const Argument& real);

 private:
  struct Entry {
    const xnnpack::Tensor* tensor;
    const xnnpack::Quantized* quantized;  // null for floats
    std::optional<Argument> stored;
    std::optional<Argument> dequantized;
    Argument::List chosen_grid;  // the scales and zero points of one that is quantised in each call
  };

  const Entry& entry(int64_t id) const;
  Blob constant_bytes(int64_t position);
  Argument constant_in(const Blob& bytes, DType dtype, const Extents& shape);
  Argument constant(int64_t id);
  Argument channel_scales(const xnnpack::PerChannel& grid, const Extents& shape);
  Argument group_scales(const xnnpack::PerGroup& grid, const Extents& shape);
  Argument dequantize(int64_t id);

  File& file_;
  const Payload& payload_;
  const xnnpack::Graph& graph_;
  Builder& builder_;
  std::map<int64_t, Entry> entries_;
};

}  // namespace pumice::pte
