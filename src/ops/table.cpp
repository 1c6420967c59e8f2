#include "ops/table.h"

#include <algorithm>
#include <sstream>

#include "ops/executorch.h"
#include "ops/quantized.h"

namespace pumice::ops {
namespace {

std::vector<std::string> words_of(std::string_view text) {
  std::istringstream stream{std::string(text)};
  return {std::istream_iterator<std::string>(stream), {}};
}

std::string target_of(std::string_view overload) {
  if (overload.starts_with(':')) return std::string(overload.substr(1));
  const bool has_overload = overload.find('.') != std::string::npos;
  return fmt::format("aten.{}{}", overload, has_overload ? "" : ".default");
}

Bound parse_default(const std::string& text) {
  if (text == "None") return {};
  if (text == "True" || text == "False") return {text == "True"};
  if (text == "[]") return {Bound::List()};
  if (text.starts_with('\'')) return {text.substr(1, text.size() - 2)};
  if (text.find_first_of(".e") == std::string::npos) return {int64_t{std::stoll(text)}};
  std::istringstream stream(text);
  stream.imbue(std::locale::classic());
  double real = 0;
  stream >> real;
  return {real};
}

}  // namespace

const Table& Table::instance() {
  static const Table table = [] {
    Table all;
    for (const auto define : {define_activations,
                              define_attention,
                              define_convolutions,
                              define_creation,
                              define_einsum,
                              define_elementwise,
                              define_ggml_blocks,
                              define_gradients,
                              define_indexing,
                              define_joining,
                              define_linear,
                              define_losses,
                              define_normalization,
                              define_norms,
                              define_padding,
                              define_pooling,
                              define_rearrangement,
                              define_recurrent,
                              define_reductions,
                              define_resample,
                              define_scalars,
                              define_scans,
                              define_sorting,
                              define_special,
                              define_views,
                              define_selection,
                              define_quantized,
                              define_executorch,
                              define_assertions,
                              define_bessel,
                              define_bits,
                              define_cuda,
                              define_decompositions,
                              define_detection,
                              define_fourier,
                              define_histograms,
                              define_polynomials,
                              define_random,
                              define_solving,
                              define_spectrograms,
                              define_unique,
                              define_torchao,
                              define_fake_quantization}) {
      define(all);
    }
    define_complex_numbers(all);  // which builds on the others
    return all;
  }();
  return table;
}

void Table::define(std::string_view overloads, std::string_view schema, const Lowering& lower,
                   Aliasing aliasing) {
  Definition definition{{}, lower, aliasing};
  for (const std::string& word : words_of(schema)) {
    const size_t equals = word.find('=');
    definition.parameters.push_back({word.substr(0, equals)});
    if (equals != std::string::npos) {
      definition.parameters.back().fallback = parse_default(word.substr(equals + 1));
    }
  }
  for (const std::string& overload : words_of(overloads)) {
    const std::string target = target_of(overload);
    if (!definitions_.emplace(target, definition).second) {
      fail("internal error: {} is defined twice", target);
    }
  }
}

void Table::define_complex(std::string_view overloads, std::string_view schema,
                           const Lowering& lower, Aliasing aliasing) {
  define(overloads, schema, lower, aliasing);
  for (const std::string& overload : words_of(overloads))
    definitions_.at(target_of(overload)).on_complex = lower;
}

void Table::extend_to_complex(std::string_view overloads,
                              const std::function<Results(const Call&, const Definition&)>& lower) {
  for (const std::string& overload : words_of(overloads)) {
    const std::string target = target_of(overload);
    if (!definitions_.contains(target)) fail("internal error: {} is not defined", target);
    Definition& definition = definitions_.at(target);
    definition.on_complex = [lower, real = definition](const Call& call) {
      return lower(call, real);
    };
  }
}

void Table::define_copies(std::string_view overloads) {
  for (const std::string& overload : words_of(overloads)) {
    std::string target = target_of(overload);
    Definition definition = definitions_.at(target);
    definition.aliasing = Aliasing::Never;
    definitions_.emplace(target.insert(target.rfind('.'), "_copy"), std::move(definition));
  }
}

const Definition* Table::find(const std::string& target) const {
  auto found = definitions_.find(target);
  if (const auto twin = out_of_place_twin(target); twin && found == definitions_.end()) {
    found = definitions_.find(*twin);
  }
  return found == definitions_.end() ? nullptr : &found->second;
}

Values invoke(Graph& graph, std::string_view overload, const std::vector<Bound>& positional) {
  const Definition& definition = Table::instance().definitions().at(target_of(overload));
  Call::Arguments arguments;
  for (const Parameter& parameter : definition.parameters) {
    const size_t i = arguments.size();
    arguments.emplace_back(parameter.name, i < positional.size()
                                               ? positional[i]
                                               : parameter.fallback.value_or(Bound()));
  }
  return definition.lower({graph, std::move(arguments)}).tensors;
}

std::optional<std::string> out_of_place_twin(const std::string& target) {
  constexpr std::string_view kAugmented = "aten.__i";
  if (!target.starts_with("aten.")) return std::nullopt;
  std::string twin = target;
  if (target.starts_with(kAugmented)) return twin.erase(kAugmented.size() - 1, 1);
  const size_t mark = target.rfind("_.");
  if (mark == std::string::npos || target[mark - 1] == '_') return std::nullopt;
  return twin.erase(mark, 1);
}

}  // namespace pumice::ops
