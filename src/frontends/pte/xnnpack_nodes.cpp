// XNNPACK has its channels last, so ops on pictures stand between two permutes. Those are views,
// which cancel out between one op and the next.
#include "frontends/pte/xnnpack_nodes.h"

#include <algorithm>
#include <cmath>

namespace pumice::pte {
namespace {

using xnnpack::Kind;

constexpr uint32_t kNoTensor = UINT32_MAX;

// Each flag has its meaning only for some kinds of node.
enum Flag : uint8_t { kTransposedWeight = 1, kAlignCorners = 8, kKeepDims = 64 };

const char* unary_target(Kind kind) {
  switch (kind) {
    case Kind::Abs: return "aten.abs.default";
    case Kind::Ceiling: return "aten.ceil.default";
    case Kind::Cos: return "aten.cos.default";
    case Kind::Exp: return "aten.exp.default";
    case Kind::Floor: return "aten.floor.default";
    case Kind::Gelu: return "aten.gelu.default";
    case Kind::Hardswish: return "aten.hardswish.default";
    case Kind::Log: return "aten.log.default";
    case Kind::Negate: return "aten.neg.default";
    case Kind::ReciprocalSquareRoot: return "aten.rsqrt.default";
    case Kind::Sigmoid: return "aten.sigmoid.default";
    case Kind::Sin: return "aten.sin.default";
    case Kind::Square: return "aten.square.default";
    case Kind::SquareRoot: return "aten.sqrt.default";
    case Kind::Tanh: return "aten.tanh.default";
    default: return nullptr;
  }
}

const char* binary_target(Kind kind) {
  switch (kind) {
    case Kind::Add: return "aten.add.Tensor";
    case Kind::BatchMatrixMultiply: return "aten.matmul.default";
    case Kind::Div: return "aten.div.Tensor";
    case Kind::Maximum: return "aten.maximum.default";
    case Kind::Minimum: return "aten.minimum.default";
    case Kind::Multiply: return "aten.mul.Tensor";
    case Kind::PReLU: return "aten._prelu_kernel.default";
    case Kind::Subtract: return "aten.sub.Tensor";
    default: return nullptr;
  }
}

class NodeReader {
 public:
  NodeReader(const xnnpack::Node& node, XnnpackValues& values, Builder& builder)
      : node_(node), kind_(node.kind_type()), values_(values), builder_(builder) {}

  void add() {
    if (const char* target = unary_target(kind_)) return map<xnnpack::Unary>(target);
    if (const char* target = binary_target(kind_)) return combine(target);
    switch (kind_) {
      case Kind::ApproxGelu:
        return map<xnnpack::Unary>("aten.gelu.default", {{std::string("tanh")}});
      case Kind::Softmax:
        return map<xnnpack::Unary>("aten._softmax.default", {{int64_t{-1}}, {false}});
      case Kind::ELU: return map_with_slope("aten.elu.default");
      case Kind::LeakyReLU: return map_with_slope("aten.leaky_relu.default");
      case Kind::Clamp:
      case Kind::Convert: return convert();
      case Kind::Copy: return move(as<xnnpack::Unary>(), "aten.clone.default", {});
      case Kind::StaticTranspose: return transpose();
      case Kind::StaticReshape: return reshape();
      case Kind::StaticSlice: return slice();
      case Kind::StaticConstantPad: return pad();
      case Kind::Concatenate2: return concatenate(2);
      case Kind::Concatenate3: return concatenate(3);
      case Kind::Concatenate4: return concatenate(4);
      case Kind::Concatenate5: return concatenate(5);
      case Kind::FullyConnected: return linear();
      case Kind::ScaledDotProductAttention: return attend();
      case Kind::Conv2d:
      case Kind::DepthwiseConv2d:
      case Kind::ConvTranspose2d: return convolve();
      case Kind::AvgPooling2d:
      case Kind::MaxPooling2d: return pool();
      case Kind::GlobalAvgPooling2d: return average();
      case Kind::StaticResizeBilinear2D: return resize();
      default: refuse("");
    }
  }

 private:
  [[noreturn]] void refuse(std::string_view detail) const {
    fail<Refusal>(
        "an XNNPACK partition has a node {}{}, which is not supported. Export the model with no "
        "partitioner, or save it with torch.export.save",
        name_of(kind_), detail);
  }

  // The verifier has checked the table by the node's kind, which `Table` must go with.
  template <typename Table>
  const Table& as(uint32_t known_flags = 0) const {
    const Table& table = required(static_cast<const Table*>(node_.kind()), "an XNNPACK node");
    if ((table.flags() & ~known_flags) != 0) refuse(fmt::format(" with flags {}", table.flags()));
    return table;
  }

  Argument integers(const flatbuffers::Vector<uint32_t>* list) {
    builder_.count_arguments(count_of(list));
    return list_of(items_of(list));
  }

  // Any node may have bounds on its result.
  std::pair<float, float> bounds() const {
    const xnnpack::Bounds* given = node_.bounds();
    if (!given) return {-HUGE_VALF, HUGE_VALF};
    if (!(given->least() <= given->most()))
      fail("it is damaged: an XNNPACK node has bounds that nothing is within");
    return {given->least(), given->most()};
  }

  void finish(int64_t output, Argument result) {
    const auto [least, most] = bounds();
    const auto bound = [](double end) { return std::isinf(end) ? Argument() : Argument{end}; };
    if (!std::isinf(least) || !std::isinf(most))
      result = builder_.apply("aten.clamp.default", result, {bound(least), bound(most)});
    values_.write(output, result);
  }

  bool have_fixed_grids(std::initializer_list<int64_t> ids) const {
    return std::ranges::all_of(ids, [&](int64_t id) { return values_.fixed_grid(id) != nullptr; });
  }

  Argument::List codes_and_grid(int64_t id) {
    return joined(Argument::List{values_.stored(id)}, parameters_of(*values_.fixed_grid(id)));
  }

  // For an op that gives codes itself. It takes the bounds as its least and greatest code.
  void finish_in_codes(int64_t output, const char* target, const Argument::List& operands,
                       int rank) {
    const xnnpack::PerTensor& grid = *values_.fixed_grid(output);
    const DType dtype = values_.dtype_of(output);
    const auto code_of = [&](float bound) {
      const double level = bound / grid.scale() + static_cast<float>(grid.zero_point());
      return Argument{int64_t{
          std::llrint(std::clamp(level, as_double(lowest(dtype)), as_double(highest(dtype))))}};
    };
    const Argument::List range{code_of(bounds().first), code_of(bounds().second), {dtype}};
    values_.store(output, builder_.call(target, joined(operands, parameters_of(grid), range),
                                        {unsized_type(dtype, rank)})[0]);
  }

  // `result` is a sum of products of `first` and `second`, with its channels last.
  void finish_products(int64_t output, const Argument& result, int64_t first, int64_t second) {
    const std::optional<Argument> scales =
        have_fixed_grids({output, first}) ? values_.scales_of(second) : std::nullopt;
    if (!scales) return finish(output, result);
    finish_in_codes(output, "xnnpack.requantize.default",
                    {result, *values_.scales_of(first), *scales}, builder_.rank_of(result));
  }

  template <typename Table>
  Argument input_of(const Table& table) {
    return values_.read(table.input(), values_.real_dtype({table.input(), table.output()}));
  }

  template <typename Table>
  void map(const char* target, const Argument::List& arguments = {}) {
    const auto& table = as<Table>();
    finish(table.output(), builder_.apply(target, input_of(table), arguments));
  }

  void map_with_slope(const char* target) {
    map<xnnpack::Sloped>(target, {{double{as<xnnpack::Sloped>().slope()}}});
  }

  void convert() {
    const auto& table = as<xnnpack::Unary>();
    finish(table.output(), input_of(table));
  }

  void combine(const char* target) {
    const auto& table = as<xnnpack::Binary>();
    const int rank = std::max(builder_.rank_of(values_.stored(table.first())),
                              builder_.rank_of(values_.stored(table.second())));
    const bool has_codes = have_fixed_grids({table.first(), table.second(), table.output()});
    if (has_codes && (kind_ == Kind::Add || kind_ == Kind::Subtract)) {
      Argument::List second = codes_and_grid(table.second());
      if (kind_ == Kind::Subtract) second[1] = {-*second[1].as<double>()};
      return finish_in_codes(table.output(), "xnnpack.add.default",
                             joined(codes_and_grid(table.first()), second), rank);
    }
    const DType real = values_.real_dtype({table.first(), table.output()});
    const Argument first = values_.read(table.first(), real);
    const Argument result =
        builder_.apply(target, first, {values_.read(table.second(), real)}, real, rank);
    if (has_codes && kind_ == Kind::Multiply)
      return finish_products(table.output(), result, table.first(), table.second());
    finish(table.output(), result);
  }

  // Codes are moved as they are, unless the result is on another grid.
  void move(const std::vector<int64_t>& inputs, int64_t output,
            const std::function<Argument(const Argument::List&)>& rearrange) {
    const bool keeps_codes = !node_.bounds() && std::ranges::all_of(inputs, [&](int64_t input) {
      return values_.share_codes(input, output);
    });
    Argument::List parts;
    for (const int64_t input : inputs) {
      parts.push_back(keeps_codes ? values_.stored(input)
                                  : values_.read(input, values_.real_dtype({output})));
    }
    if (!keeps_codes) return finish(output, rearrange(parts));
    values_.store(output, rearrange(parts));
  }

  template <typename Table>
  void move(const Table& table, const char* target, const Argument::List& arguments,
            std::optional<int> rank = {}) {
    move({table.input()}, table.output(), [&](const Argument::List& parts) {
      return builder_.apply(target, parts[0], arguments, {}, rank);
    });
  }

  void transpose() {
    const auto& table = as<xnnpack::Rearrangement>();
    move(table, "aten.permute_copy.default", {integers(table.axes())});
  }

  // A size of 0 is whatever the others leave. A scalar is a vector here.
  void reshape() {
    const auto& table = as<xnnpack::Rearrangement>();
    if (count_of(table.axes()) > kMaxRank)
      fail("it has a tensor of rank {}", count_of(table.axes()));
    Extents shape = items_of(table.axes());
    std::ranges::replace(shape, 0, -1);
    if (shape.empty()) shape = {1};
    move(table, "aten.view_copy.default", {list_of(shape)}, static_cast<int>(shape.size()));
  }

  void slice() {
    const auto& table = as<xnnpack::Slice>();
    move({table.input()}, table.output(), [&](const Argument::List& parts) {
      Argument result = parts[0];
      for (int64_t axis = 0; axis < builder_.rank_of(parts[0]); ++axis) {
        const int64_t start = item_of(table.starts(), axis, "start of a slice on axis");
        const int64_t size = item_of(table.sizes(), axis, "size of a slice on axis");
        if (start == 0 && size == 0) continue;  // the whole axis
        result = builder_.apply("aten.narrow_copy.default", result, {{axis}, {start}, {size}});
      }
      return result;
    });
  }

  Argument padded(const Argument& x, const Extents& last_axis_first, double fill) {
    return builder_.apply("aten.constant_pad_nd.default", x, {list_of(last_axis_first), {fill}});
  }

  void pad() {
    const auto& table = as<xnnpack::Pad>();
    const Argument x = input_of(table);
    Extents amounts;
    for (int axis = builder_.rank_of(x); axis-- > 0;) {
      amounts.push_back(item_of(table.before(), axis, "padding of axis"));
      amounts.push_back(item_of(table.after(), axis, "padding of axis"));
    }
    finish(table.output(), padded(x, amounts, table.fill()));
  }

  void concatenate(size_t count) {
    const auto& table = as<xnnpack::Join>();
    std::vector<int64_t> inputs{table.first(), table.second(), table.third(), table.fourth(),
                                table.fifth()};
    inputs.resize(count);
    move(inputs, table.output(), [&](const Argument::List& parts) {
      const TracedTensor type =
          unsized_type(builder_.type_of(parts[0])->dtype, builder_.rank_of(parts[0]));
      return builder_.call("aten.cat.default", {{parts}, {int64_t{table.axis()}}}, {type})[0];
    });
  }

  Argument optional_input(uint32_t id, DType real) {
    return id == kNoTensor ? Argument() : values_.read(id, real);
  }

  void linear() {
    const auto& table = as<xnnpack::Linear>(kTransposedWeight);
    const DType real = values_.real_dtype({table.input(), table.output()});
    const Argument x = values_.read(table.input(), real);
    Argument weight = values_.read(table.weight(), real);
    if (table.flags() == kTransposedWeight) weight = builder_.permute(weight, {1, 0});
    const Argument result =
        builder_.apply("aten.linear.default", x, {weight, optional_input(table.bias(), real)});
    finish_products(table.output(), result, table.input(), table.weight());
  }

  // Each channel of the queries has a scale of its own.
  void attend() {
    const auto& table = as<xnnpack::Attention>();
    const DType real = values_.real_dtype({table.query(), table.output()});
    const auto read = [&](uint32_t id) { return values_.read(id, real); };
    const Argument query = read(table.query());
    const Argument scaled = builder_.apply("aten.mul.Tensor", query, {read(table.scale())});
    const Argument::List rest{read(table.key()),
                              read(table.value()),
                              optional_input(table.mask(), real),
                              {0.0},
                              {false},
                              {1.0}};
    finish(table.output(),
           builder_.apply("aten.scaled_dot_product_attention.default", scaled, rest));
  }

  Argument channels_first(const Argument& x) { return builder_.permute(x, {0, 3, 1, 2}); }
  Argument channels_last(const Argument& x) { return builder_.permute(x, {0, 2, 3, 1}); }

  // Gives the padding that is left to the op, whose own is the same on both sides.
  template <typename Table>
  Argument take_uneven_padding(const Table& table, Argument& picture, double fill) {
    if (table.top() == table.bottom() && table.left() == table.right())
      return list_of({table.top(), table.left()});
    if (kind_ == Kind::ConvTranspose2d || kind_ == Kind::AvgPooling2d)
      refuse(" with uneven padding");
    picture = padded(picture, {table.left(), table.right(), table.top(), table.bottom()}, fill);
    return list_of({0, 0});
  }

  // In PyTorch's order of axes.
  Argument kernel_of(const xnnpack::Convolution& table, DType real) {
    const int64_t groups = table.groups();
    const int64_t inputs = table.group_inputs();
    const int64_t outputs = table.group_outputs();
    const int64_t height = table.height();
    const int64_t width = table.width();
    const int64_t channels = checked_multiply(groups, outputs);
    const bool is_depthwise = kind_ == Kind::DepthwiseConv2d;
    const Extents shape = values_.shape_of(table.weight());
    if (shape != (is_depthwise ? Extents{inputs, height, width, channels}
                               : Extents{channels, height, width, inputs})) {
      fail("it is damaged: an XNNPACK convolution does not suit its weight of shape {}", shape);
    }
    const Argument weight = values_.read(table.weight(), real);
    if (is_depthwise) return builder_.permute(weight, {3, 0, 1, 2});
    if (kind_ == Kind::Conv2d) return channels_first(weight);
    const auto viewed = [&](const Argument& x, const Extents& sizes) {
      return builder_.reshape(x, dense_type(real, sizes));
    };
    const Argument grouped = viewed(weight, {groups, outputs, height, width, inputs});
    return viewed(builder_.permute(grouped, {0, 4, 1, 2, 3}),
                  {checked_multiply(groups, inputs), outputs, height, width});
  }

  void convolve() {
    const auto& table = as<xnnpack::Convolution>();
    const DType real = values_.real_dtype({table.input(), table.output()});
    Argument picture = channels_first(input_of(table));
    const Argument padding = take_uneven_padding(table, picture, 0);
    const Argument::List arguments{kernel_of(table, real),
                                   optional_input(table.bias(), real),
                                   list_of({table.stride_y(), table.stride_x()}),
                                   padding,
                                   list_of({table.dilation_y(), table.dilation_x()}),
                                   {kind_ == Kind::ConvTranspose2d},
                                   list_of({table.extra_y(), table.extra_x()}),
                                   {int64_t{table.groups()}}};
    const Argument result = builder_.apply("aten.convolution.default", picture, arguments);
    finish_products(table.output(), channels_last(result), table.input(), table.weight());
  }

  // An average does not count the padding.
  void pool() {
    const auto& table = as<xnnpack::Pooling>(kKeepDims);
    Argument picture = channels_first(input_of(table));
    const Argument::List window{list_of({table.height(), table.width()}),
                                list_of({table.stride_y(), table.stride_x()}),
                                take_uneven_padding(table, picture, -HUGE_VAL)};
    const bool is_average = kind_ == Kind::AvgPooling2d;
    const Argument::List rest =
        is_average ? Argument::List{{false}, {false}}
                   : Argument::List{list_of({table.dilation_y(), table.dilation_x()})};
    const char* target = is_average ? "aten.avg_pool2d.default" : "aten.max_pool2d.default";
    finish(table.output(), channels_last(builder_.apply(target, picture, joined(window, rest))));
  }

  // Files from before there was a flag for it keep the axes too.
  void average() {
    const auto& table = as<xnnpack::Unary>(kKeepDims);
    if (have_fixed_grids({table.input(), table.output()})) {
      return finish_in_codes(table.output(), "xnnpack.average.default",
                             codes_and_grid(table.input()), 4);
    }
    finish(table.output(),
           builder_.apply("aten.mean.dim", input_of(table), {list_of({-3, -2}), {true}}));
  }

  void resize() {
    const auto& table = as<xnnpack::Resize>(kAlignCorners);
    const Argument::List arguments{
        list_of({table.height(), table.width()}), {table.flags() == kAlignCorners}, {}};
    finish(table.output(),
           channels_last(builder_.apply("aten.upsample_bilinear2d.vec",
                                        channels_first(input_of(table)), arguments)));
  }

  const xnnpack::Node& node_;
  Kind kind_;
  XnnpackValues& values_;
  Builder& builder_;
};

}  // namespace

std::string name_of(xnnpack::Kind kind) {
  const std::string name = xnnpack::EnumNameKind(kind);
  return name.empty() || kind == Kind::NONE ? fmt::format("kind {}", static_cast<int>(kind)) : name;
}

void add_xnnpack_node(const xnnpack::Node& node, XnnpackValues& values, Builder& builder) {
  NodeReader(node, values, builder).add();
}

}  // namespace pumice::pte
