#include "kernels/products/weights.h"

#include "ir/decode.h"
#include "kernels/glsl/holes.h"
#include "kernels/products/product.h"

namespace pumice::templates {

const DecodedWeight* codes_in_order(const Kernel& kernel) {
  const DecodedWeight* decoded = kernel.find_decoded(&DecodedWeight::weight, kernel.operands[1]);
  if (!decoded) return nullptr;
  const auto is_shared = [&](ScalarId id) { return !kernel.scalars[id].uses(index_id::kLane); };
  const Expr lane = Expr::index(index_id::kLane, kernel.weight_lanes);
  const bool in_order = decoded->shift == shift_of_field(lane, decoded->code_bits);
  return in_order && is_shared(decoded->step) && is_shared(decoded->base) ? decoded : nullptr;
}

std::optional<Kernel> with_codes(const Kernel& outline, int weight_lanes,
                                 const KernelBuilder& builder, const Group& group,
                                 const Destinations& destinations) {
  if (!outline.features.matrix_registers || outline.operand_dtype != DType::Float16 ||
      !outline.depth.is_constant() || outline.depth.offset() % weight_lanes != 0 ||
      !is_checked_at_load(builder.graph, builder.graph[group.anchor].inputs[1]))
    return std::nullopt;
  Kernel kernel = outline;
  kernel.weight_lanes = weight_lanes;
  fill_product(kernel, builder, group, destinations, builder.widest_lanes(destinations));
  return codes_in_order(kernel) ? std::optional(std::move(kernel)) : std::nullopt;
}

std::string weight_functions(const Kernel& kernel, glsl::Memory& memory) {
  const DecodedWeight* codes = codes_in_order(kernel);
  glsl::Emitter out(kernel, memory, kernel.weight_lanes);
  out.load_early();
  const bool has_bytes = kernel.operand_dtype == DType::Int8;
  std::string parameters = ", Weights early";
  if (codes) {
    parameters += ", out int words[WEIGHT_LANES], out float step, out float base";
    out.line("words = int[]({});", fmt::join(out.all_lanes(codes->word), ", "));
    out.line("step = {}, base = {};", out.value(codes->step, 0), out.value(codes->base, 0));
  } else if (has_bytes) {
    out.line("return uvec4({});", fmt::join(out.words(kernel.operands[1], DType::Int8), ", "));
  } else {
    parameters += ", out float lanes[WEIGHT_LANES]";
    out.line("lanes = float[]({});", fmt::join(out.all_lanes(kernel.operands[1]), ", "));
  }
  return glsl::define("CODE_BITS", codes ? codes->code_bits : 0) +
         glsl::define("LARGEST_CODE", codes ? codes->largest_code : 0) +
         glsl::define("KEEPS_SUBNORMALS", static_cast<int>(kernel.features.matrix_registers)) +
         glsl::early_loads("Weights", "load_weights", out) +
         glsl::function(has_bytes ? "uvec4" : "void", "decode", parameters, out);
}

}  // namespace pumice::templates
