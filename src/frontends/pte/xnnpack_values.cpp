#include "frontends/pte/xnnpack_values.h"

#include <cmath>

namespace pumice::pte {
namespace {

using xnnpack::Element;

bool has_nibbles(const xnnpack::Tensor& tensor) {
  return tensor.element() == Element::ChannelInt4 || tensor.element() == Element::GroupInt4;
}

// The kind of grid that goes with a kind of element.
xnnpack::Grid grid_for(Element element) {
  switch (element) {
    case Element::Float32:
    case Element::Float16:
    case Element::BFloat16: return xnnpack::Grid::NONE;
    case Element::Int8:
    case Element::UInt8:
    case Element::Int32: return xnnpack::Grid::PerTensor;
    case Element::ChannelInt8:
    case Element::ChannelInt32:
    case Element::ChannelInt4: return xnnpack::Grid::PerChannel;
    case Element::GroupInt4: return xnnpack::Grid::PerGroup;
    case Element::DynamicInt8: return xnnpack::Grid::PerRow;
    default:
      fail<Refusal>("an XNNPACK partition has a tensor of type {} {}, which is not supported",
                    static_cast<int>(element), xnnpack::EnumNameElement(element));
  }
}

// As the arguments `quant_min` and `quant_max`.
Argument::List limits_of(const xnnpack::Tensor& tensor, DType dtype) {
  if (has_nibbles(tensor)) return {{int64_t{-8}}, {int64_t{7}}};
  return {{std::get<int64_t>(lowest(dtype))}, {std::get<int64_t>(highest(dtype))}};
}

bool is_sound(const xnnpack::PerTensor& grid) {
  return std::isnormal(grid.scale()) && grid.scale() > 0 && grid.zero_point() >= INT8_MIN &&
         grid.zero_point() <= UINT8_MAX;
}

// As torchao's `block_size`, in which -1 is a whole axis.
Argument block_of(const xnnpack::PerRow& grid, int rank) {
  if (grid.row_axes() < 1 || grid.row_axes() > rank)
    fail("it is damaged: an XNNPACK tensor of rank {} has rows of {} axes", rank, grid.row_axes());
  Extents block(rank - grid.row_axes(), 1);
  block.resize(rank, -1);
  return list_of(block);
}

}  // namespace

Argument::List parameters_of(const xnnpack::PerTensor& grid) {
  return {{double{grid.scale()}}, {int64_t{grid.zero_point()}}};
}

XnnpackValues::XnnpackValues(File& file, const Payload& payload, const xnnpack::Graph& graph,
                             Builder& builder)
    : file_(file), payload_(payload), graph_(graph), builder_(builder) {
  builder.count_arguments(count_of(graph.values()));
  for (const xnnpack::Value* value : items_of(graph.values())) {
    const xnnpack::Quantized* quantized = value->content_as_Quantized();
    const xnnpack::Tensor& tensor =
        required(quantized ? quantized->tensor() : value->content_as_Tensor(), "an XNNPACK tensor");
    if (tensor.dynamic_element() != Element::Invalid) {
      fail<Refusal>(
          "an XNNPACK partition quantises its input as the first previews of ExecuTorch did. "
          "Export "
          "the model again");
    }
    const xnnpack::Grid grid = quantized ? quantized->grid_type() : xnnpack::Grid::NONE;
    if (grid != grid_for(tensor.element()) ||
        (quantized && (!quantized->grid() || grid == xnnpack::Grid::NONE)))
      fail("it is damaged: the quantisation of XNNPACK tensor {} does not suit it", tensor.id());
    const xnnpack::PerTensor* fixed = quantized ? quantized->grid_as_PerTensor() : nullptr;
    if (fixed && !is_sound(*fixed)) {
      fail("it is damaged: XNNPACK tensor {} has the scale {} and the zero point {}", tensor.id(),
           fixed->scale(), fixed->zero_point());
    }
    if (!entries_.emplace(tensor.id(), Entry{&tensor, quantized}).second)
      fail("it is damaged: two XNNPACK tensors have the id {}", tensor.id());
  }
}

std::vector<const xnnpack::Tensor*> XnnpackValues::tensors() const {
  std::vector<const xnnpack::Tensor*> all;
  for (const auto& [id, found] : entries_) all.push_back(found.tensor);
  return all;
}

const XnnpackValues::Entry& XnnpackValues::entry(int64_t id) const {
  if (!entries_.contains(id)) fail("it is damaged: an XNNPACK partition has no tensor {}", id);
  return entries_.at(id);
}

Extents XnnpackValues::shape_of(int64_t id) const {
  const auto* sizes = entry(id).tensor->sizes();
  if (count_of(sizes) > kMaxRank) fail("it has a tensor of rank {}", count_of(sizes));
  return dense_type(dtype_of(id), items_of(sizes)).shape;
}

DType XnnpackValues::dtype_of(int64_t id) const {
  switch (entry(id).tensor->element()) {
    case Element::Float32: return DType::Float32;
    case Element::Float16: return DType::Float16;
    case Element::BFloat16: return DType::BFloat16;
    case Element::UInt8: return DType::UInt8;
    case Element::Int32:
    case Element::ChannelInt32: return DType::Int32;
    default: return DType::Int8;
  }
}

DType XnnpackValues::real_dtype(std::initializer_list<int64_t> ids) const {
  DType real = DType::Bool;
  for (const int64_t id : ids)
    real = promote(real, entry(id).quantized ? DType::Float32 : dtype_of(id));
  return real;
}

const xnnpack::PerTensor* XnnpackValues::fixed_grid(int64_t id) const {
  const xnnpack::Quantized* quantized = entry(id).quantized;
  return quantized && size_of(dtype_of(id)) == 1 ? quantized->grid_as_PerTensor() : nullptr;
}

std::optional<Argument> XnnpackValues::scales_of(int64_t id) {
  if (const xnnpack::PerTensor* grid = fixed_grid(id)) return parameters_of(*grid)[0];
  const xnnpack::Quantized* quantized = entry(id).quantized;
  if (!quantized || !quantized->grid_as_PerChannel()) return std::nullopt;
  return channel_scales(*quantized->grid_as_PerChannel(), shape_of(id));
}

bool XnnpackValues::share_codes(int64_t first, int64_t second) const {
  const xnnpack::PerTensor* a = fixed_grid(first);
  const xnnpack::PerTensor* b = fixed_grid(second);
  return a && b && dtype_of(first) == dtype_of(second) && a->scale() == b->scale() &&
         a->zero_point() == b->zero_point();
}

// Constants lay in the graph at first, then after it, and now have names in the program.
Blob XnnpackValues::constant_bytes(int64_t position) {
  if (count_of(graph_.constants()) == 0)
    return payload_.bytes_of(item_of(graph_.inline_constants(), position, "constant")->bytes());
  const xnnpack::Constant& constant = *item_of(graph_.constants(), position, "constant");
  if (constant.offset() != UINT64_MAX)
    return part_of(payload_.constants, constant.offset(), constant.size(), "a weight");
  const Blob named = file_.named(flatbuffers::GetString(constant.key())).bytes;
  return part_of(named, 0, constant.size(), "a weight");
}

Argument XnnpackValues::constant_in(const Blob& bytes, DType dtype, const Extents& shape) {
  const TracedTensor type = dense_type(dtype, shape);
  if (bytes.size() > element_count(shape) * size_of(dtype)) {
    fail<Refusal>(
        "an XNNPACK partition has a {} constant of shape {} in {} bytes, and the file does not say "
        "where in them it lies. Clone the weights that are views of larger tensors, and export the "
        "model again",
        pumice::name_of(dtype), shape, bytes.size());
  }
  return builder_.constant(array_in(bytes, type));
}

Argument XnnpackValues::constant(int64_t id) {
  const xnnpack::Tensor& tensor = *entry(id).tensor;
  if (tensor.constant() == 0)
    fail("it is damaged: an XNNPACK partition reads tensor {} before it is set", id);
  const Blob bytes = constant_bytes(tensor.constant());
  const Extents shape = shape_of(id);
  if (!has_nibbles(tensor)) return constant_in(bytes, dtype_of(id), shape);
  if (shape.size() != 2) fail<Refusal>("an XNNPACK partition has 4-bit weights of shape {}", shape);
  const Argument pairs = constant_in(bytes, DType::UInt8, {shape[0], (shape[1] + 1) / 2});
  return builder_.call("xnnpack.unpack_nibbles.default", {pairs, {shape[1]}},
                       {dense_type(DType::Int8, shape)})[0];
}

Argument XnnpackValues::channel_scales(const xnnpack::PerChannel& grid, const Extents& shape) {
  if (grid.axis() < 0 || grid.axis() >= std::ssize(shape))
    fail("it is damaged: an XNNPACK tensor of shape {} has scales for axis {}", shape, grid.axis());
  const Blob bytes =
      grid.constant() != 0 ? constant_bytes(grid.constant()) : payload_.bytes_of(grid.scales());
  return constant_in(bytes, DType::Float32, {shape[grid.axis()]});
}

Argument XnnpackValues::group_scales(const xnnpack::PerGroup& grid, const Extents& shape) {
  if (grid.axis() != 0 || grid.group_size() < 1 || shape.at(1) % grid.group_size() != 0) {
    fail("it is damaged: an XNNPACK tensor of shape {} has groups of {} for axis {}", shape,
         grid.group_size(), grid.axis());
  }
  const Extents groups{shape[0], shape[1] / grid.group_size()};
  if (grid.constant() != 0)
    return constant_in(constant_bytes(grid.constant()), DType::BFloat16, groups);
  if (count_of(grid.bfloat16_scales()) > 0)
    return constant_in(payload_.bytes_of(grid.bfloat16_scales()), DType::BFloat16, groups);
  const Argument wide = constant_in(payload_.bytes_of(grid.scales()), DType::Float32, groups);
  return builder_.apply("xnnpack.narrow_scales.default", wide, {}, DType::BFloat16);
}

Argument XnnpackValues::dequantize(int64_t id) {
  const Argument codes = stored(id);
  const Entry& found = entry(id);
  const xnnpack::Quantized& quantized = *found.quantized;
  const Argument dtype{dtype_of(id)};
  const Argument::List limits = limits_of(*found.tensor, dtype_of(id));
  const auto as_floats = [&](const char* target, const Argument::List& arguments) {
    return builder_.apply(target, codes, arguments, DType::Float32);
  };
  if (const auto* grid = quantized.grid_as_PerTensor()) {
    return as_floats("quantized_decomposed.dequantize_per_tensor.default",
                     joined(parameters_of(*grid), limits, Argument::List{dtype}));
  }
  if (const auto* grid = quantized.grid_as_PerChannel()) {
    const Argument scales = channel_scales(*grid, shape_of(id));
    return as_floats("quantized_decomposed.dequantize_per_channel.default",
                     {scales, {}, {int64_t{grid->axis()}}, limits[0], limits[1], dtype});
  }
  Argument::List parameters;
  if (const auto* grid = quantized.grid_as_PerGroup()) {
    parameters = {list_of({1, grid->group_size()}), group_scales(*grid, shape_of(id)), {}};
  } else {
    if (found.chosen_grid.empty()) fail("it is damaged: XNNPACK tensor {} has no scales", id);
    parameters = found.chosen_grid;
  }
  return as_floats("torchao.dequantize_affine.default",
                   joined(parameters, Argument::List{dtype}, limits));
}

Argument XnnpackValues::stored(int64_t id) {
  if (!entry(id).stored) entries_.at(id).stored = constant(id);
  return *entry(id).stored;
}

void XnnpackValues::store(int64_t id, const Argument& elements) {
  const Entry& found = entry(id);
  if (found.stored || found.tensor->constant() != 0 || has_nibbles(*found.tensor))
    fail("it is damaged: an XNNPACK partition sets tensor {}, which is constant or set", id);
  entries_.at(id).stored = elements;
}

Argument XnnpackValues::read(int64_t id, DType real) {
  if (!entry(id).quantized) return builder_.cast(stored(id), real);
  if (!entry(id).dequantized) entries_.at(id).dequantized = dequantize(id);
  return builder_.cast(*entry(id).dequantized, real);
}

void XnnpackValues::write(int64_t id, const Argument& real) {
  const xnnpack::Quantized* quantized = entry(id).quantized;
  const DType dtype = dtype_of(id);
  if (!quantized) return store(id, builder_.cast(real, dtype));

  const Argument wide = builder_.cast(real, DType::Float32);
  const Argument::List limits = limits_of(*entry(id).tensor, dtype);
  if (const auto* grid = quantized->grid_as_PerTensor()) {
    const Argument::List arguments = joined(parameters_of(*grid), limits, Argument::List{{dtype}});
    return store(id, builder_.apply("quantized_decomposed.quantize_per_tensor.default", wide,
                                    arguments, dtype));
  }
  const auto* grid = quantized->grid_as_PerRow();
  if (!grid) fail("it is damaged: an XNNPACK partition writes to the weight {}", id);
  const int rank = builder_.rank_of(wide);
  const Argument block = block_of(*grid, rank);
  const int kept = rank - grid->row_axes();
  const Argument::List chosen =
      builder_.call("torchao.choose_qparams_affine.default",
                    {wide, {std::string("ASYMMETRIC")}, block, {dtype}, limits[0], limits[1]},
                    {unsized_type(DType::Float32, kept), unsized_type(DType::Int8, kept)});
  const Argument::List& parameters = entries_.at(id).chosen_grid = {block, chosen[0], chosen[1]};
  store(id, builder_.apply("torchao.quantize_affine.default", wide,
                           joined(parameters, Argument::List{{dtype}}, limits), dtype));
}

}  // namespace pumice::pte
