// Which format each weight gets, and whether its columns are scaled.
#include <algorithm>
#include <cmath>
#include <queue>

#include "compiler/passes/layer_weights.h"
#include "compiler/passes/rewrite.h"
#include "ir/decode.h"
#include "ir/encode.h"
#include "ir/weight_formats.h"

namespace pumice::passes {
namespace {

// The weights that multiply one input. They get one format and one set of column scales, so that
// they can still be one product.
struct WeightFamily {
  std::vector<LayerWeight*> members;
  Values matrices;  // of the members, with the depth last
  std::vector<NodeId> products;
  int bits = 4;

  int64_t depth() const { return matrices[0].shape(-1).offset(); }
  int64_t size() const {
    int64_t total = 0;
    for (const Value matrix : matrices) total += matrix.type().size().offset();
    return total;
  }
  int64_t columns() const {
    int64_t total = 0;
    for (const Value matrix : matrices) total += matrix.shape(-2).offset();
    return total;
  }
};

std::vector<WeightFamily> find_weight_families(Graph& graph, std::vector<LayerWeight>& weights,
                                               bool payloads) {
  std::vector<WeightFamily> families;
  std::map<std::pair<NodeId, int64_t>, size_t> positions;  // by input and depth
  for (LayerWeight& weight : weights) {
    if (weight.is_payload != payloads) continue;
    Value matrix{&graph, weight.source};
    if (weight.is_transposed) matrix = transpose(matrix, matrix.rank() - 2, matrix.rank() - 1);
    std::vector<NodeId> products = weight.readers;
    std::erase_if(products, [&](NodeId id) { return graph[id].is<prim::Gather>(); });
    const std::pair key{
        products.empty() ? weight.source : graph.base_of(graph[products[0]].inputs[0]),
        matrix.shape(-1).offset()};
    if (positions.try_emplace(key, families.size()).second) families.emplace_back();
    WeightFamily& family = families[positions.at(key)];
    family.members.push_back(&weight);
    family.matrices.push_back(matrix);
    family.products = joined(family.products, products);
  }
  return families;
}

// A table of tokens that is a layer too, or a last layer that is as wide as one. Nothing after it
// evens its errors out.
bool gives_logits(const WeightFamily& family, const std::vector<WeightFamily>& all) {
  if (family.products.empty() || family.members.size() > 1) return false;
  if (family.members[0]->readers.size() > family.products.size()) return true;
  return &family == &all.back() && all.size() > 2 && family.columns() > 2 * family.depth();
}

// The bits below are no more than llama.cpp's Q4_K_M takes, so that a model fits wherever it does
// in that. It takes a quarter for each weight beyond 4.5, and more in rows that its blocks do not
// divide. Those are the rows of small language models, which lose the most by rounding.
bool gets_further_bit(const WeightFamily& family) {
  constexpr int64_t kBlock = 256;
  return !family.products.empty() && family.depth() > 2 * kBlock && family.depth() % kBlock != 0;
}

// Each matrix adds about as much error to a model's result, whatever its size, and one that narrows
// its input twice that. A bit quarters the error. So further bits go where they cost least.
void spend_bits(std::vector<WeightFamily>& families) {
  constexpr int kLogitBits = 6;
  const auto next_bits = [](const WeightFamily& family) {
    return family.bits == 6 ? 8 : family.bits + 1;
  };
  const auto cost = [&](const WeightFamily& family) {
    return family.size() * (next_bits(family) - family.bits);
  };
  std::priority_queue<std::pair<double, int>>
      offers;  // the gain for each bit, and minus the position
  const auto offer = [&](const WeightFamily& family) {
    double matrices = 0;
    for (const Value matrix : family.matrices)
      matrices += matrix.shape(-2).offset() < family.depth() ? 2 : 1;
    const double gain = matrices * (std::pow(4, -family.bits) - std::pow(4, -next_bits(family)));
    if (family.bits < 8)
      offers.emplace(gain / static_cast<double>(cost(family)), families.data() - &family);
  };
  int64_t spare = 0;
  for (WeightFamily& family : families) {
    if (gives_logits(family, families)) {
      family.bits = kLogitBits;
      if (gets_further_bit(family)) spare += family.size();  // which the layers need more
      continue;
    }
    if (gets_further_bit(family)) ++family.bits;
    if (!family.products.empty()) spare += family.size() / 4;
    offer(family);
  }
  while (!offers.empty()) {
    WeightFamily& family = families[-offers.top().second];
    offers.pop();
    if (cost(family) > spare) continue;
    spare -= cost(family);
    family.bits = next_bits(family);
    offer(family);
  }
}

// Whether the kernel that makes `id` can scale it, since only these products read it.
bool only_feeds(const Graph& graph, const std::vector<std::vector<NodeId>>& consumers, NodeId id,
                const std::set<NodeId>& products) {
  return std::ranges::all_of(consumers[id], [&](NodeId reader) {
    return products.contains(reader) || (reader != kNoNode && graph[reader].is<prim::View>() &&
                                         only_feeds(graph, consumers, reader, products));
  });
}

// The root of the mean square of each element of `x`, if it is the result of a norm, which ends
// with a gain and perhaps a shift.
Value likely_sizes(Value x) {
  Graph& graph = *x.graph;
  const Expr length = x.shape(-1);
  Value squares = full(graph, {length}, 0.0, DType::Float32);
  while (true) {
    x = {&graph, graph.base_of(x.id)};
    if (x.rank() == 0 || x.shape(-1) != length) break;
    if (x.node().is(MapOp::Cast)) {
      x = x.input(0);
      continue;
    }
    if (!x.node().is(MapOp::Add) && !x.node().is(MapOp::Mul)) break;
    const int side = constant_along(x.input(0), x.rank() - 1) ? 0 : 1;
    const std::optional<Value> vector = constant_along(x.input(side), x.rank() - 1);
    if (!vector) break;
    const Value own = cast(*vector, DType::Float32);
    squares = squares + own * own;
    if (x.node().is(MapOp::Mul)) return sqrt(squares);
    x = x.input(1 - side);
  }
  return full(graph, {length}, 1.0, DType::Float32);
}

std::optional<Value> column_scales_for(const WeightFamily& family,
                                       const std::vector<std::vector<NodeId>>& consumers) {
  constexpr int64_t kFewestColumns = 64;  // from which a spread can be told
  Graph& graph = *family.matrices[0].graph;
  const std::set<NodeId> products(family.products.begin(), family.products.end());
  const auto is_free = [&](NodeId product) {
    const NodeId input = graph.base_of(graph[product].inputs[0]);
    return graph[input].computes() && only_feeds(graph, consumers, input, products);
  };
  if (products.empty() || family.columns() < kFewestColumns || family.depth() < kCodesInRun ||
      !std::ranges::all_of(products, is_free))
    return std::nullopt;
  return column_scales(family.matrices,
                       likely_sizes({&graph, graph[family.products[0]].inputs[0]}));
}

}  // namespace

std::vector<LayerWeight> round_layer_weights(Graph& graph, const Settings& settings) {
  const auto consumers = graph.consumers();
  std::vector<LayerWeight> weights = find_layer_weights(graph, settings);
  const bool is_int4 = settings.weight_bits == 4;
  for (const bool payloads : {true, false}) {
    std::vector<WeightFamily> families = find_weight_families(graph, weights, payloads);
    if (is_int4) spend_bits(families);
    for (const WeightFamily& family : families) {
      const WeightFormat format =
          is_int4 && family.bits < 8
              ? fitted_format(family.bits, settings.weight_group_size)
              : step_and_base_format(8, settings.weight_group_size, DType::BFloat16);
      const auto scales = is_int4 ? column_scales_for(family, consumers) : std::nullopt;
      for (size_t i = 0; i < family.members.size(); ++i) {
        const Value matrix = family.matrices[i];
        family.members[i]->rounded =
            decode({format}, round_weights(matrix, format, scales), matrix.type());
        family.members[i]->column_scales = scales;
      }
    }
  }
  return weights;
}

}  // namespace pumice::passes
