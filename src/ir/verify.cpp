#include <algorithm>

#include "ir/decode.h"

namespace pumice {
namespace {

Shape with_size(Shape shape, int axis, const Expr& size) {
  shape.at(axis) = size;
  return shape;
}

// Each rule gives what is wrong with the node, or null.
class Rules {
 public:
  Rules(const Graph& graph, const Node& node)
      : graph_(graph), node_(node), shape_(node.type.shape) {}

  const char* operator()(const prim::Map& /*map*/) const {
    if (!have_shape(0, shape_)) return "its inputs differ in shape";
    const size_t count = node_.inputs.size();
    return count >= 2 && input(count - 1).dtype != input(count - 2).dtype
               ? "its inputs differ in dtype"
               : nullptr;
  }

  const char* operator()(const prim::View& view) const {
    if (std::ssize(view.source.coordinates) != input(0).rank()) return "it has the wrong rank";
    return view.inverse && view.inverse->coordinates.size() != shape_.size()
               ? "its inverse has the wrong rank"
               : nullptr;
  }

  const char* operator()(const prim::Concat& concat) const {
    if (!is_axis(concat.axis)) return "it has no such axis";
    int64_t total = 0;
    for (size_t i = 0; i < node_.inputs.size(); ++i) {
      if (input(i).shape.size() != shape_.size() || input(i).dtype != node_.type.dtype ||
          !agree(with_size(input(i).shape, concat.axis, shape_[concat.axis]), shape_))
        return "its inputs differ beside its axis";
      total += input(i).shape[concat.axis].hint();
    }
    return total != shape_[concat.axis].hint() ? "its inputs do not add up to it" : nullptr;
  }

  const char* operator()(const prim::Reduce& reduce) const {
    Shape kept = input(0).shape;
    int previous = -1;
    for (const int axis : reduce.axes) {
      if (axis <= std::exchange(previous, axis) || axis >= std::ssize(kept))
        return "its axes do not ascend within its rank";
      kept[axis] = 1;
    }
    return agree(kept, shape_) ? nullptr : "it does not keep its axes with size 1";
  }

  const char* operator()(const prim::Gather& gather) const {
    return fault_in_indices(gather.source, 1, shape_);
  }

  const char* operator()(const prim::Scatter& scatter) const {
    if (!agree(input(0).shape, shape_)) return "it differs from its base in shape";
    if (input(1).dtype != node_.type.dtype) return "its updates differ in dtype";
    return fault_in_indices(scatter.target, 2, input(1).shape);
  }

  const char* operator()(const prim::Scan& /*scan*/) const {
    return have_shape(0, shape_) ? nullptr : "it changes shape";
  }

  const char* operator()(const prim::Sort& sort) const {
    Shape kept = input(0).shape;
    if (kept.empty()) return "it needs an axis";
    kept.back() = sort.result_length(kept.back());
    return agree(kept, shape_) ? nullptr : "it changes shape";
  }

  const char* operator()(const prim::Radix& /*radix*/) const {
    if (node_.inputs.empty() || input(0).rank() == 0) return "it needs an axis";
    const bool moves = node_.inputs.size() == 2;
    const TensorType& counts = moves ? input(1) : node_.type;
    if (counts.dtype != DType::Int32 ||
        !agree(counts.shape, prim::Radix::shape_of_counts(input(0).shape)))
      return "its counts do not match";
    return !moves || (node_.type.dtype == DType::Int64 && agree(input(0).shape, shape_))
               ? nullptr
               : "its items do not match";
  }

  const char* operator()(const prim::Search& /*search*/) const {
    if (node_.inputs.size() != 2 || shape_.empty() || input(0).rank() != node_.type.rank())
      return "it needs sequences and values of its own rank";
    if (input(0).dtype != input(1).dtype) return "its operands differ in dtype";
    Shape sequences = shape_;
    sequences.back() = input(0).shape.back();
    return agree(input(0).shape, sequences) && have_shape(1, shape_) ? nullptr
                                                                     : "its operands do not match";
  }

  const char* operator()(const prim::Matmul& /*matmul*/) const {
    if (!have_own_rank() || node_.inputs.size() != 2)
      return "it needs two matrices of its own rank";
    const Expr& depth = input(0).shape.back();
    return is_matrix(0, shape_.end()[-2], depth) && is_matrix(1, depth, shape_.back())
               ? nullptr
               : "its operands do not match";
  }

  const char* operator()(const prim::GroupedMatmul& /*matmul*/) const {
    if (node_.inputs.size() != 3 || shape_.size() != 2 || input(0).rank() != 2 ||
        input(2).rank() != 1 || input(2).dtype != DType::Int32)
      return "it needs rows, matrices and the ends of the runs";
    const Expr& depth = input(0).shape[1];
    return is_matrix(0, shape_[0], depth) &&
                   agree(input(1).shape, {input(2).shape[0], depth, shape_[1]})
               ? nullptr
               : "its operands do not match";
  }

  const char* operator()(const prim::Linalg& linalg) const {
    const size_t count = linalg.kind == prim::Linalg::Kind::Substitute ? 2 : 1;
    if (!have_own_rank() || node_.inputs.size() != count)
      return "it needs matrices of its own rank";
    if (!is_floating(node_.type.dtype) || is_half(node_.type.dtype))
      return "it needs float32 or float64";
    const bool fits = count == 1
                          ? is_matrix(0, input(0).shape.end()[-2], input(0).shape.back())
                          : is_matrix(0, shape_.back(), shape_.back()) && have_shape(1, shape_);
    return fits ? nullptr : "its operands do not match";
  }

  const char* operator()(const prim::Regions& /*regions*/) const {
    if (node_.inputs.size() != 4 || shape_.size() != 4 || input(0).rank() != 4)
      return "it needs pictures, two spans and an index";
    const bool fits = agree(input(1).shape, {shape_[0], shape_[1], prim::Regions::kSpanFields}) &&
                      agree(input(2).shape, {shape_[0], shape_[2], prim::Regions::kSpanFields}) &&
                      agree(input(3).shape, {shape_[0], 1}) && input(3).dtype == DType::Int32;
    return fits ? nullptr : "its inputs do not match";
  }

  const char* operator()(const prim::Suppress& /*suppress*/) const {
    if (node_.inputs.size() != 1 || shape_.size() != 1 || node_.type.dtype != DType::Bool)
      return "it needs one input, and gives a vector of bool";
    const Shape bits{ceil_div(shape_[0], prim::Suppress::kWordBits), shape_[0]};
    return agree(input(0).shape, is_floating(input(0).dtype) ? Shape{shape_[0], 4} : bits)
               ? nullptr
               : "its input does not match";
  }

  const char* operator()(const prim::Attention& attention) const {
    const size_t masks = attention.has_bias + attention.has_fills + 2 * attention.has_reach;
    if (node_.inputs.size() != prim::Attention::kFactors + masks ||
        (masks > 0 && !attention.has_bias) || !have_own_rank())
      return "its inputs are not those that it names";
    const Expr& queries = shape_.end()[-2];
    const Expr& keys = input(1).shape.end()[-2];
    const Expr& depth = input(0).shape.back();
    if (!is_matrix(0, queries, depth) || !is_matrix(1, keys, depth) ||
        !is_matrix(2, keys, shape_.back()))
      return "its factors do not match";
    const size_t bias = prim::Attention::kFactors;
    if (attention.has_bias && !is_matrix(bias, queries, keys)) return "its bias does not match";
    const size_t fills = bias + attention.has_bias;
    if (attention.has_fills &&
        (input(fills).dtype != DType::Bool || !is_matrix(fills, queries, keys)))
      return "its fills do not match";
    for (size_t reach = fills + attention.has_fills; reach < node_.inputs.size(); ++reach) {
      if (input(reach).dtype != DType::Int32 || !is_matrix(reach, queries, 1))
        return "its reach does not match";
    }
    return nullptr;
  }

  const char* operator()(const prim::Recurrence& /*recurrence*/) const {
    if (node_.inputs.size() != 4 || shape_.size() != 3 || node_.type.dtype != DType::Float32)
      return "it needs four inputs, and gives float32 of rank 3";
    const Expr& units = shape_[2];
    const Expr gates = units * prim::Recurrence::kGates;
    if (!units.is_constant() || units.offset() > prim::Recurrence::kMostUnits)
      return "it has too many units";
    return agree(input(0).shape, {shape_[0], shape_[1] - 1, gates}) &&
                   agree(input(1).shape, {units, gates}) && agree(input(2).shape, {gates}) &&
                   agree(input(3).shape, {shape_[0], 2, units})
               ? nullptr
               : "its operands do not match";
  }

  const char* operator()(const prim::Decode& how) const {
    if (!is_possible(how.format)) return "there is no such format";
    if (!is_floating(node_.type.dtype) || shape_.empty()) return "it must give rows of floats";
    const std::vector<TensorType> types = coded_types(how.format, shape_);
    if (node_.inputs.size() != types.size()) return "it needs codes and scales";
    for (int i = 0; i < std::ssize(types); ++i) {
      if (input(i).dtype == types[i].dtype && agree(input(i).shape, types[i].shape)) continue;
      return i < how.format.code_planes() ? "its codes do not match its format"
                                          : "its scales do not match its format";
    }
    return nullptr;
  }

  const char* operator()(const prim::Encode& /*how*/) const {
    return node_.is_constant ? nullptr : "its inputs must be known at load";
  }

  const char* operator()(const prim::Panels& /*how*/) const {
    return node_.origin.unit == Unit::Cpu ? nullptr : "it has no kernel";
  }

  const char* operator()(const auto& /*other*/) const { return nullptr; }

 private:
  const TensorType& input(size_t position) const { return graph_[node_.inputs.at(position)].type; }
  bool is_axis(int axis) const { return axis >= 0 && axis < std::ssize(shape_); }

  bool have_shape(size_t first, const Shape& shape) const {
    return std::all_of(node_.inputs.begin() + first, node_.inputs.end(),
                       [&](NodeId id) { return agree(graph_[id].type.shape, shape); });
  }

  bool have_own_rank() const {
    return shape_.size() >= 2 && std::ranges::all_of(node_.inputs, [&](NodeId id) {
             return graph_[id].type.shape.size() == shape_.size();
           });
  }

  // With the node's own batch axes.
  bool is_matrix(size_t position, const Expr& rows, const Expr& columns) const {
    return agree(input(position).shape,
                 joined(part(shape_, 0, node_.type.rank() - 2), Shape{rows, columns}));
  }

  const char* fault_in_indices(const IndirectMap& map, size_t first, const Shape& shape) const {
    const auto loaded = static_cast<size_t>(
        std::ranges::count_if(map.coordinates, [](const auto& at) { return !at; }));
    if (std::ssize(map.coordinates) != input(0).rank() || first + loaded != node_.inputs.size())
      return "its coordinates do not match its inputs";
    return have_shape(first, shape) ? nullptr : "its indices differ in shape";
  }

  bool agree(const Shape& a, const Shape& b) const {
    return std::ranges::equal(a, b,
                              [&](const Expr& x, const Expr& y) { return graph_.may_agree(x, y); });
  }

  const Graph& graph_;
  const Node& node_;
  const Shape& shape_;
};

const char* fault_in(const Graph& graph, NodeId id) {
  const Node& node = graph[id];
  if (std::ranges::any_of(node.inputs, [&](NodeId input) { return input < 0 || input >= id; }))
    return "an input does not come before it";
  if (!node.is<prim::Map, prim::Sort, prim::Radix, prim::Search, prim::Suppress, prim::Decode,
               prim::Encode, prim::Panels, prim::Loop, prim::Missing>() &&
      !node.multiplies_bytes() && !node.inputs.empty() &&
      graph[node.inputs[0]].type.dtype != node.type.dtype)
    return "it changes dtype";
  return std::visit(Rules(graph, node), node.primitive);
}

}  // namespace

void verify(const Graph& graph, std::string_view maker) {
  if (graph.current_predicate != kNoNode) fail("internal error: {} left a branch open", maker);
  for (NodeId id = 0; id < graph.size(); ++id) {
    if (const char* fault = fault_in(graph, id)) {
      fail("internal error: after {}, node {} ({} giving {}) is invalid: {}", maker, id,
           name_of(graph[id].primitive), to_string(graph[id].type), fault);
    }
  }
}

}  // namespace pumice
