#include "backends/cpu/evaluate.h"

#include <algorithm>
#include <map>

#include "backends/cpu/kernels.h"
#include "backends/cpu/loop.h"
#include "base/progress.h"
#include "ir/decode.h"

namespace pumice::cpu {
namespace {

template <typename... Cases>
struct Overloaded : Cases... {
  using Cases::operator()...;
};

Array run_decode(const prim::Decode& how, Arrays inputs, const Extents& shape, DType dtype) {
  const Decoding decoding = define_decoding(how.format, Shape(shape.begin(), shape.end()));
  Values known;
  for (size_t i = 0; i < inputs.size(); ++i) known[decoding.inputs[i]] = inputs[i];
  evaluate(decoding.graph, {&decoding.weight, 1}, {}, known);
  return dense(known.at(decoding.weight), dtype);
}

// Drops the oldest of `held`, from where they would exceed `most_bytes`.
template <typename Item>
void trim(std::deque<Item>& held, size_t most_bytes, const auto& array_of) {
  size_t bytes = 0;
  const auto exceeds = [&](const Array& array) { return (bytes += array.nbytes()) > most_bytes; };
  held.erase(std::ranges::find_if(held, exceeds, array_of), held.end());
}

class Evaluation {
 public:
  Evaluation(const Graph& graph, const Sizes& sizes, Values& known, const BodyRunner& run_body,
             LoadCache* cache, Journal* journal)
      : graph_(graph),
        sizes_(sizes),
        known_(known),
        run_body_(run_body),
        cache_(cache),
        journal_(journal) {}

  void run(std::span<const NodeId> targets, const NodeRunner& run_node) {
    find_needed(targets);
    if (!graph_.measured.empty()) sizes_ = with_known_measures(graph_, sizes_, known_);
    for (auto& [id, need] : needed_) {
      if (need.fused || known_.contains(id)) continue;
      if (note_if_stored(id) && !need.is_target) {
        release_inputs(id);
        continue;
      }
      checkpoint();
      try {
        const auto job = [this, node = id] { known_[node] = compute(node); };
        run_node ? run_node(id, job) : job();
        bind_if_measured(id);
      } catch (const DeviceError&) {
        throw;
      } catch (const Error& error) {
        throw NodeError(error.what(), id);
      }
      release_inputs(id);
    }
  }

 private:
  struct Need {
    int readers = 0;
    bool is_target = false;
    bool fused = false;  // computed a part at a time inside its only reader
    int depth = 0;
  };

  // A weight is read when it is used, and through a view only in part, so that the host need not
  // hold all the weights at once, nor read a stack of them for each.
  bool note_if_stored(NodeId id) {
    const Node& node = graph_[id];
    if (const auto* weight = node.as<prim::Constant>()) {
      stored_[id] = as_real(weight->array);
    } else if (node.is<prim::View>() && stored_.contains(node.inputs[0])) {
      const Extents shape = pumice::evaluate(node.type.shape, sizes_);
      if (element_count(shape) == 0) return false;
      auto part = view_in_place(*node.as<prim::View>(), stored_.at(node.inputs[0]), shape, sizes_);
      if (part && part->bytes.size() <= 2 * part->size() * size_of(part->dtype)) {
        stored_[id] = std::move(*part);
      } else if (part && cache_) {
        hold(value_of(node.inputs[0]));
      }
    }
    return stored_.contains(id);
  }

  void hold(const Array& weight) {
    constexpr size_t kMostBytes = 256 << 20;
    std::erase_if(cache_->sliced, [&](const Array& held) { return held.owner == weight.owner; });
    trim(cache_->sliced, kMostBytes, std::identity());
    cache_->sliced.push_front(weight);
  }

  // Its weights are read a piece at a time.
  Array encode(NodeId id, const Extents& shape) {
    constexpr size_t kMostBytes = 64 << 20;
    using enum prim::Encode::Kind;
    const Node& node = graph_[id];
    const prim::Encode& how = *node.as<prim::Encode>();
    if (how.kind == Bounded) return value_of(node.inputs[0]);
    if (how.kind == Plane) {
      const Array& whole = value_of(node.inputs[0]);
      return {node.type.dtype, shape, row_major_strides(shape), whole.element(how.start),
              whole.owner};
    }
    std::vector<StoredArray> inputs;
    for (const NodeId input : node.inputs)
      inputs.push_back(stored_.contains(input) ? stored_.at(input) : dense(value_of(input)));
    const Array result = run_encode(how, inputs);
    if (cache_) {
      trim(cache_->encoded, kMostBytes, &std::pair<NodeId, Array>::second);
      cache_->encoded.emplace_front(id, result);
    }
    return result;
  }

  const Array& value_of(NodeId id) {
    if (!known_.contains(id)) known_[id] = stored_.at(id).read();
    return known_.at(id);
  }

  void find_needed(std::span<const NodeId> targets) {
    constexpr int kDeepestExpression = 16;
    for (const NodeId id : targets) {
      if (!known_.contains(id)) needed_[id].is_target = true;
    }
    // From the last node back, so that all readers of a node are counted before it is reached.
    for (auto at = needed_.end(); at != needed_.begin();) {
      auto& [id, need] = *--at;
      const Node& node = graph_[id];
      need.fused = need.fused && need.readers == 1 && !need.is_target;
      for (const NodeId size : node.measures) {
        if (!known_.contains(size)) needed_[size].is_target = true;
      }
      for (const NodeId input : node.inputs) {
        if (known_.contains(input)) continue;
        Need& source = needed_[input];
        ++source.readers;
        source.depth = need.fused ? need.depth + 1 : 1;
        const bool attends = node.is<prim::Attention>() || (need.fused && node.is<prim::View>());
        source.fused = attends ? is_picked(input)
                               : node.is<prim::Map>() && graph_[input].is<prim::Map>() &&
                                     source.depth < kDeepestExpression;
      }
    }
  }

  // Whether it is some of the rows of a stack, such as a cache, of which each can be read in place.
  bool is_picked(NodeId id) const {
    const Node& node = graph_[id];
    const auto* view = node.as<prim::View>();
    if (!view) return graph_.picks_matrices(id);
    return node.type.rank() > 2 && is_picked(node.inputs[0]) && view->source.is_strided() &&
           view->source.coordinates[0] == axes_of(node.type.shape)[0];
  }

  // One place along the first axis, which remains with a size of 1.
  Array row_of(NodeId id, int64_t row) {
    const Node& node = graph_[id];
    const Extents shape = pumice::evaluate(node.type.shape, sizes_);
    Array array;
    if (known_.contains(id) || stored_.contains(id)) {
      array = value_of(id);
    } else if (const auto* view = node.as<prim::View>()) {
      Array repeated = row_of(node.inputs[0], row);
      repeated.shape[0] = shape[0];
      array = run_view(*view, repeated, shape, sizes_);
    } else {
      array = value_of(node.inputs[0]);
      row = picked_row(*node.as<prim::Gather>(), array, row_of(node.inputs[1], row));
    }
    array.data = array.element(row * std::exchange(array.strides[0], 0));
    array.shape = shape;
    array.shape[0] = 1;
    return array;
  }

  Array attend_by_rows(const Node& node, const Extents& shape) {
    const Extents of_one = joined(Extents{1}, part(shape, 1, std::ssize(shape)));
    std::vector<Array> rows;
    for (int64_t row = 0; row < shape[0]; ++row) {
      std::vector<Array> inputs;
      inputs.reserve(node.inputs.size());
      for (const NodeId input : node.inputs) inputs.push_back(row_of(input, row));
      rows.push_back(run_attention(*node.as<prim::Attention>(), inputs, of_one));
    }
    return run_concat({0}, rows, shape);
  }

  // Requirements are checked as soon as their sizes are known, so before anything relies on them.
  void bind_if_measured(NodeId id) {
    const auto found = std::ranges::lower_bound(graph_.measured, id);
    if (found == graph_.measured.end() || *found != id) return;
    const auto position = static_cast<int>(found - graph_.measured.begin());
    const int64_t size = *known_.at(id).as<int64_t>();
    const MeasuredSize& range = graph_.measured_sizes[position];
    if (size < range.least || size > range.most)
      fail("{} is no size here: it must be from {} to {}", size, range.least, range.most);
    sizes_.at(graph_.first_measured_symbol + position) = size;
    const auto is_known = [&](int other) { return known_.contains(graph_.measured[other]); };
    for (const auto& [condition, description, used] : graph_.requirements) {
      if (std::ranges::binary_search(used, position) && std::ranges::all_of(used, is_known) &&
          condition.evaluate(sizes_) == 0)
        fail("these values break a condition of the model: {}", description);
    }
  }

  std::vector<Array> run_body(const Graph& body, const std::vector<Array>& inputs) const {
    if (run_body_) return run_body_(body, inputs);
    Values values;
    for (NodeId id = 0; id < body.size(); ++id) {
      if (const auto* input = body[id].as<prim::Input>()) values[id] = inputs[input->position];
    }
    evaluate(body, body.answers(), part(sizes_, 0, body.first_measured_symbol), values);
    for (const Assertion& assertion : body.assertions) {
      if (*values.at(assertion.holds).as<uint8_t>() == 0) fail("{}", assertion.failure);
    }
    std::vector<Array> outputs;
    for (const NodeId id : body.outputs) outputs.push_back(values.at(id));
    return outputs;
  }

  // The loop runs once for all of its results.
  Array run_loop(const prim::Loop& loop, const std::vector<Array>& inputs) {
    if (!loops_.contains(loop.body.get())) {
      loops_[loop.body.get()] =
          cpu::run_loop(loop, inputs, sizes_,
                        std::bind_front(&Evaluation::run_body, this, std::cref(*loop.body)));
    }
    return loops_.at(loop.body.get())[loop.result];
  }

  void release_inputs(NodeId id) {
    for (const NodeId input : graph_[id].inputs) {
      const auto need = needed_.find(input);
      if (need == needed_.end()) continue;
      if (need->second.fused) release_inputs(input);
      if (--need->second.readers == 0 && !need->second.is_target) known_.erase(input);
    }
  }

  int add_steps(NodeId id, std::vector<MapStep>& steps) {
    const Node& node = graph_[id];
    MapStep step{node.type.dtype};
    if (const auto* literal = node.as<prim::Literal>(); literal && is_half(step.dtype)) {
      // Lowering has rounded the numbers that PyTorch rounds. A factor is not one of them.
      step.leaf.emplace(filled(DType::Float32, known_.at(id).shape, literal->value));
    } else if (known_.contains(id) || stored_.contains(id)) {
      step.leaf.emplace(value_of(id));
    } else {
      step.op = node.as<prim::Map>()->op;
      for (const NodeId input : node.inputs) step.operands.push_back(add_steps(input, steps));
    }
    steps.push_back(std::move(step));
    return static_cast<int>(steps.size()) - 1;
  }

  // Whether an earlier scatter made it, for the node in hand alone.
  bool may_overwrite(NodeId id) const {
    const auto need = needed_.find(id);
    return graph_[id].is<prim::Scatter>() && need != needed_.end() && need->second.readers == 1 &&
           !need->second.is_target && known_.at(id).owner.use_count() == 1;
  }

  Array compute(NodeId id) {
    const Node& node = graph_[id];
    const DType dtype = node.type.dtype;
    const Extents shape = pumice::evaluate(node.type.shape, sizes_);
    if (element_count(shape) == 0) return Array::allocate(dtype, shape);
    if (stored_.contains(id)) return stored_.at(id).read();
    if (node.is<prim::Encode>()) return encode(id, shape);
    if (node.is<prim::Map>()) {
      constexpr size_t kUsualSteps = 12;
      std::vector<MapStep> steps;
      steps.reserve(kUsualSteps);
      add_steps(id, steps);
      const bool only_copies = steps.size() == 2 && node.is(MapOp::Cast) && steps[0].dtype == dtype;
      return only_copies ? Array::of(copy_of(value_of(node.inputs[0]))) : run_maps(steps, shape);
    }
    const auto is_fused = [&](NodeId input) {
      return needed_.contains(input) && needed_.at(input).fused;
    };
    if (node.is<prim::Attention>() && std::ranges::any_of(node.inputs, is_fused))
      return attend_by_rows(node, shape);
    const bool is_scatter = node.is<prim::Scatter>();
    Journal* journal =
        is_scatter && journal_ && journal_->may_overwrite(node.inputs[0]) ? journal_ : nullptr;
    const bool in_place = journal || (is_scatter && may_overwrite(node.inputs[0]));
    std::vector<Array> in;
    in.reserve(node.inputs.size());
    for (const NodeId input : node.inputs) in.push_back(value_of(input));
    return std::visit(
        Overloaded{
            [&](const prim::Literal& p) { return filled(dtype, shape, p.value); },
            [&](const prim::Iota& p) { return run_iota(p, dtype, shape, sizes_); },
            [&](const prim::View& p) { return run_view(p, in[0], shape, sizes_); },
            [&](const prim::Concat& p) { return run_concat(p, in, shape); },
            [&](const prim::Reduce& p) { return run_reduce(p, in[0], shape); },
            [&](const prim::Gather& p) { return run_gather(p, in, shape, sizes_); },
            [&](const prim::Scatter& p) { return run_scatter(p, in, sizes_, in_place, journal); },
            [&](const prim::Scan& p) { return run_scan(p, in[0]); },
            [&](const prim::Sort& p) { return run_sort(p, in[0], shape); },
            [&](const prim::Search& p) { return run_search(p, in[0], in[1]); },
            [&](const prim::Matmul& p) {
              return (p.widens ? run_byte_matmul : run_matmul)(in[0], in[1], shape);
            },
            [&](const prim::GroupedMatmul&) { return run_grouped_matmul(in, shape); },
            [&](const prim::Linalg& p) { return run_linalg(p, in, shape); },
            [&](const prim::Suppress& p) { return run_suppress(p, in[0]); },
            [&](const prim::Regions& p) { return run_regions(p, in, shape); },
            [&](const prim::Convolution& p) { return run_convolution(p, in, shape); },
            [&](const prim::Attention& p) { return run_attention(p, in, shape); },
            [&](const prim::Recurrence& p) { return run_recurrence(p, in, shape); },
            [&](const prim::Decode& p) { return run_decode(p, in, shape, dtype); },
            [&](const prim::Panels& p) { return run_panels(p, in, shape, dtype); },
            [&](const prim::Loop& p) { return run_loop(p, in); },
            [&](const auto&) -> Array {
              fail("internal error: {} has no value", name_of(node.primitive));
            }},
        node.primitive);
  }

  const Graph& graph_;
  Sizes sizes_;
  Values& known_;
  const BodyRunner& run_body_;
  LoadCache* cache_;
  Journal* journal_;
  std::map<const Graph*, std::vector<Array>> loops_;
  std::map<NodeId, Need> needed_;
  std::map<NodeId, StoredArray> stored_;
};

}  // namespace

void evaluate(const Graph& graph, std::span<const NodeId> targets, const Sizes& sizes,
              Values& known, const BodyRunner& run_body, const NodeRunner& run_node,
              Journal* journal) {
  Evaluation(graph, sizes, known, run_body, nullptr, journal).run(targets, run_node);
}

Sizes with_known_measures(const Graph& graph, Sizes sizes, const Values& known) {
  sizes.resize(graph.first_measured_symbol);
  for (const NodeId id : graph.measured)
    sizes.push_back(known.contains(id) ? *known.at(id).as<int64_t>() : 0);
  return sizes;
}

Array evaluate_constant(const Graph& graph, NodeId id, LoadCache* cache) {
  Values known;
  if (cache) known.insert(cache->encoded.begin(), cache->encoded.end());
  Evaluation(graph, {}, known, {}, cache, nullptr).run({&id, 1}, {});
  return known.at(id);
}

}  // namespace pumice::cpu
