#include "runtime/inputs.h"

#include <algorithm>
#include <map>
#include <random>
#include <set>

#include "backends/cpu/blocks.h"
#include "runtime/conversion.h"

namespace pumice {
namespace {

// Finds the value of each symbol from the first size or integer that is a multiple of it alone.
struct SizeFinder {
  const std::vector<SizeSymbol>& symbols;
  Sizes sizes = Sizes(symbols.size());
  std::vector<std::string> sources{symbols.size()};
  bool knows_all = false;  // Until then, a size that is made of others is passed over.

  // Gives what `actual` should have been, or nothing if it is right.
  std::string match(const Expr& size, int64_t actual, const std::function<std::string()>& source) {
    if (size.is_constant()) return actual == size.offset() ? "" : std::to_string(size.offset());
    if (size.complexity() != 1 && !knows_all) return {};
    const int id = size.terms()[0].factors[0]->id;
    if (knows_all || !sources[id].empty()) {
      if (size.evaluate(sizes) == actual) return {};
      std::set<int> used;
      collect_symbols(size, used);
      std::vector<std::string> others;
      for (const int other : used) others.push_back(sources[other]);
      return fmt::format("{}, to agree with {}", size.evaluate(sizes), fmt::join(others, " and "));
    }
    const int64_t step = size.terms()[0].coefficient;
    const int64_t least = symbols[id].may_be_empty && step > 0 ? size.offset() : size.min();
    if (actual < least || actual > size.max())
      return fmt::format("between {} and {}", least, size.max());
    if ((actual - size.offset()) % step != 0)
      return fmt::format("{} plus a multiple of {}", size.offset(), step);
    sizes[id] = (actual - size.offset()) / step;
    sources[id] = source();
    return {};
  }

  void add(const UserInput& expected, const Array& given) {
    for (int axis = 0; axis < given.rank(); ++axis) {
      const std::string allowed = match(expected.type.shape[axis], given.shape[axis], [&] {
        return fmt::format("dimension {} of {}", axis, expected.name);
      });
      if (allowed.empty()) continue;
      fail("the input {} has shape {}, but its dimension {} must be {}. The model takes {}",
           expected.name, given.shape, axis, allowed, describe(expected));
    }
    if (!expected.number) return;
    const int64_t value = *cpu::dense(given, DType::Int64).as<int64_t>();
    const std::string allowed =
        match(*expected.number, value, [&] { return "the input " + expected.name; });
    if (!allowed.empty()) fail("the input {} is {}, but must be {}", expected.name, value, allowed);
  }
};

// For each input that is used as an index, the smallest size that it indexes.
std::map<int, int64_t> index_limits(const Graph& graph) {
  std::map<int, int64_t> limits;
  for (NodeId id = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    if (!node.is<prim::Gather, prim::Scatter>()) continue;
    const IndirectMap& map = node.is<prim::Gather>() ? node.as<prim::Gather>()->source
                                                     : node.as<prim::Scatter>()->target;
    auto index = node.inputs.end();
    for (size_t axis = map.coordinates.size(); axis-- > 0;) {
      if (map.coordinates[axis]) continue;
      if (const auto* input = graph[graph.base_of(*--index)].as<prim::Input>()) {
        const int64_t extent = graph[node.inputs[0]].type.shape[axis].hint();
        int64_t& limit = limits.try_emplace(input->position, extent).first->second;
        limit = std::min(limit, extent);
      }
    }
  }
  return limits;
}

}  // namespace

Array key_of_call(uint64_t seed, uint64_t earlier) {
  return cpu::filled(DType::Int64, {}, static_cast<int64_t>(philox(seed, earlier)));
}

std::vector<Array> random_inputs(const SourceProgram& program, const Graph& lowered) {
  const std::map<int, int64_t> limits = index_limits(lowered);
  // NOLINTNEXTLINE(bugprone-random-generator-seed): the inputs are meant to repeat
  std::mt19937 generator(0);
  std::vector<Array> inputs;
  for (const UserInput& input : program.inputs) {
    const TensorType type = as_real(input.type);
    const Array values =
        Array::allocate(DType::Float64, evaluate(type.shape, program.example_sizes()));
    const auto limit = limits.find(static_cast<int>(inputs.size()));
    std::generate_n(values.as<double>(), values.size(), [&]() -> double {
      if (input.number) return static_cast<double>(input.number->hint());
      if (is_floating(type.dtype)) return std::normal_distribution()(generator);
      // Other integers are mostly masks, for which ones are always valid.
      return limit == limits.end()
                 ? 1
                 : static_cast<double>(generator() % std::max<int64_t>(limit->second, 1));
    });
    inputs.push_back(
        cpu::dense(is_complex(input.type.dtype) ? as_complex(values) : values, input.type.dtype));
  }
  return inputs;
}

std::string describe(const UserInput& input) {
  return fmt::format("{}: {}", input.name, to_string(input.type));
}

bool has_empty_size(const SourceProgram& program, const Sizes& sizes) {
  for (size_t id = 0; id < sizes.size(); ++id) {
    if (program.symbols[id].may_be_empty && sizes[id] == 0) return true;
  }
  return false;
}

SourceProgram allowing_empty_sizes(SourceProgram program) {
  for (SizeSymbol& symbol : program.symbols) {
    if (std::exchange(symbol.may_be_empty, false)) symbol.min = 0;
  }
  const auto widen = [&](Expr& expr) {
    expr = expr.substitute([&](const Atom& variable) {
      const SizeSymbol& symbol = program.symbols.at(variable.id);
      return std::optional(Expr::symbol(variable.id, symbol.min, symbol.max, symbol.hint));
    });
  };
  for (UserInput& input : program.inputs) {
    std::ranges::for_each(input.type.shape, widen);
    if (input.number) widen(*input.number);
  }
  for (Requirement& requirement : program.requirements) widen(requirement.condition);
  return program;
}

Sizes check_inputs(const SourceProgram& program, const Graph& graph,
                   std::span<const Array> inputs) {
  if (inputs.size() != program.inputs.size()) {
    std::vector<std::string> expected;
    for (const UserInput& input : program.inputs) expected.push_back(describe(input));
    fail("the model takes {} input{} ({}), but got {}", expected.size(),
         expected.size() == 1 ? "" : "s", fmt::join(expected, "; "), inputs.size());
  }
  SizeFinder finder{program.symbols};
  const auto& [symbols, sizes, sources, knows_all] = finder;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const UserInput& expected = program.inputs[i];
    check_conversion(program, expected, inputs[i]);
    if (inputs[i].rank() != expected.type.rank()) {
      fail("the input {} has shape {}, but must have {} dimensions. The model takes {}",
           expected.name, inputs[i].shape, expected.type.rank(), describe(expected));
    }
    finder.add(expected, inputs[i]);
  }
  finder.knows_all = true;
  for (size_t i = 0; i < inputs.size(); ++i) finder.add(program.inputs[i], inputs[i]);
  if (has_empty_size(program, sizes)) return sizes;
  if (const Requirement* broken = graph.broken_requirement(sizes)) {
    std::vector<std::string> values;
    for (size_t id = 0; id < sizes.size(); ++id)
      values.push_back(fmt::format("s{} = {} ({})", id, sizes[id], sources[id]));
    fail("the model was exported for inputs with {}, which does not hold for {}",
         broken->description, fmt::join(values, ", "));
  }
  return sizes;
}

}  // namespace pumice
