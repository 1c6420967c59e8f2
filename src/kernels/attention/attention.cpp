// Attention, as a running softmax over blocks of keys.
#include "embedded_glsl.h"
#include "kernels/attention/tiles.h"
#include "kernels/glsl/holes.h"

namespace pumice::templates {
namespace {

std::string attention_operands(const Kernel& kernel, const Tile& tile, glsl::Memory& memory) {
  const auto& attention = std::get<prim::Attention>(kernel.primitive);
  const auto factor =
      tile.in_fragments || tile.is_vector ? glsl::operand_function : glsl::staged_operand_functions;
  std::string text;
  for (size_t i = 0; i < prim::Attention::kFactors; ++i) text += factor(kernel, memory, i);
  auto next = kernel.operands.begin() + prim::Attention::kFactors;
  if (attention.has_bias) text += glsl::lanes_function(kernel, memory, "load_bias", *next++);
  if (attention.has_fills) {
    glsl::Emitter out(kernel, memory, kernel.operand_lanes);
    glsl::Texts bits = out.all_lanes(*next++);
    for (size_t lane = 0; lane < bits.size(); ++lane)
      bits[lane] = fmt::format("uint({}) << {}", bits[lane], lane);
    out.line("return {};", fmt::join(bits, " | "));
    text += glsl::function("uint", "load_filled", "", out);
  }
  if (attention.has_reach) {
    text += glsl::element_function(kernel, memory, "load_reach_back", next[0]) +
            glsl::element_function(kernel, memory, "load_reach", next[1]);
  }
  return text;
}

constexpr int64_t kLeastShare = 512;  // keys, which take as long as joining the shares does

// Where there are too few queries to fill the cores, several workgroups share the keys of each.
void share_keys(Kernel& kernel, const KernelBuilder& builder) {
  // Some tiles have half as many. Even those have a counter each, since there are two shares or
  // more.
  constexpr int64_t kSmallTileRows = 16;
  const int64_t most_shares = std::max<int64_t>(32, ceil_div(int64_t{builder.cores}, 2));
  if (!kernel.features.workgroup_handoff) return;
  const Expr tiles = max(kernel.batch * ceil_div(kernel.rows, kSmallTileRows), 1);
  const Expr shares =
      max(min(min(builder.cores / tiles, kernel.keys / kLeastShare), most_shares), 1);
  // Bounds cannot tell that as many queries as keys are never few.
  if (shares == 1 || (kernel.rows == kernel.keys && !shares.is_constant())) return;
  kernel.shares = shares;
  // For each query, its results and then its largest score and total weight.
  const Expr fours =
      less(1, shares) * shares * kernel.batch * kernel.rows * (ceil_div(kernel.columns, 4) + 1);
  builder.buffers.push_back({{DType::Float32, {fours, 4}}, Arena::Activations, kNoNode});
  kernel.scratch.push_back(static_cast<BufferId>(builder.buffers.size()) - 1);
  kernel.scratch.push_back(builder.counters());
}

std::string sharing_definitions(const Kernel& kernel, const DeviceProfile& profile,
                                glsl::Memory& memory) {
  using glsl::define;
  std::string text = define("HAS_SHARES", static_cast<int>(!kernel.scratch.empty())) +
                     glsl::define_extent(kernel, memory, "SHARES", kernel.shares);
  if (kernel.scratch.empty()) return text;
  return text + define("LEAST_SHARE", kLeastShare) + define("COUNTERS", profile.cores) +
         define("PARTIAL(at)", memory.item(kernel.scratch[0], kVectorBytes, "at")) +
         define("COUNTER(at)", memory.item(kernel.scratch[1], sizeof(int32_t), "at"));
}

std::string text_of(const Tile& tile) {
  if (tile.is_vector) return std::string(embedded::operand_lanes) + embedded::attention_vector;
  if (!tile.in_fragments) return embedded::attention;
  return std::string(embedded::attention_weights) +
         (tile.shares_operands ? embedded::attention_long : embedded::attention_fragments);
}

class AttentionTemplate final : public TiledProduct {
  std::string_view name() const override { return "attention"; }

  Expr accepts(const Graph& graph, const Group& group) const override {
    return group.is_anchored_by<prim::Attention>(graph) ? 1 : 0;
  }

  Kernel build(const KernelBuilder& builder, const Group& group,
               const Destinations& destinations) const override {
    constexpr int kMostLanes = 4;
    Kernel kernel = outline_product(*this, builder, group, true);
    kernel.keys = builder.graph[builder.graph[group.anchor].inputs[1]].type.shape.end()[-2];
    kernel.flops = 2 * kernel.batch * kernel.rows * kernel.keys * (kernel.columns + kernel.depth);
    fill_product(kernel, builder, group, destinations, kMostLanes);
    share_keys(kernel, builder);
    return kernel;
  }

  std::vector<Tile> tiles(const Problem& problem, const DeviceProfile& profile) const override {
    const Product p(problem, profile);
    std::vector<Tile> found;
    if (p.may_use_fragments) found = fragment_attention_tiles(p, profile);
    return joined(vector_attention_tiles(p, profile),
                  found.empty() ? staged_attention_tiles(p, profile) : found);
  }

  Footprint footprint(const Problem& problem, const Tile& tile,
                      const DeviceProfile& profile) const override {
    return attention_footprint(Product(problem, profile), tile);
  }

  Expr grid(const Kernel& kernel, const Tile& tile) const override {
    return kernel.shares * kernel.batch * ceil_div(kernel.rows, tile.rows);
  }

  bool uses_subgroups(const Kernel& kernel, const Tile& tile,
                      const DeviceProfile& profile) const override {
    return tile.is_vector || TiledProduct::uses_subgroups(kernel, tile, profile);
  }

  std::string emit(const Kernel& kernel, const Tile& tile, const DeviceProfile& profile,
                   glsl::Memory& memory) const override {
    using glsl::define;
    const auto& attention = std::get<prim::Attention>(kernel.primitive);
    const int multiple = attention_head_multiple(
        fragment_of(kernel.uses_matrix_units, kernel.operand_lanes, profile), kernel.operand_lanes);
    return glsl::filled_holes(kernel, tile, profile, memory,
                              attention_operands(kernel, tile, memory)) +
           (tile.in_fragments ? embedded::fragments : "") +
           glsl::define_extent(kernel, memory, "KEYS", kernel.keys) +
           glsl::define_extent(kernel, memory, "BATCHES", kernel.batch) +
           define("PADDED_DEPTH", round_up(kernel.depth.offset(), multiple)) +
           define("PADDED_COLUMNS", round_up(kernel.columns.offset(), multiple)) +
           define("SCALE", glsl::literal(attention.scale, DType::Float32)) +
           define("CAUSAL", attention.causal) +
           define("HAS_BIAS", static_cast<int>(attention.has_bias)) +
           define("HAS_FILLS", static_cast<int>(attention.has_fills)) +
           define("HAS_REACH", static_cast<int>(attention.has_reach)) +
           sharing_definitions(kernel, profile, memory) + embedded::attention_keys + text_of(tile);
  }

  std::string variant(const Kernel& kernel, const Tile& tile) const override {
    return fmt::format("attention {} {}x{}{}{}", tile.is_vector ? "vector" : tier_of(kernel, tile),
                       tile.rows, tile.depth, path_of(tile),
                       kernel.scratch.empty() ? "" : " with keys split");
  }
};

}  // namespace

const Template& attention_template() {
  static const AttentionTemplate instance;
  return instance;
}

}  // namespace pumice::templates
