// Every axis of a dynamic input starts as a symbol of its own, whose example is its upper bound.
// Lowering then shows which can have no other value, and which must equal one another.
#include <algorithm>
#include <numeric>
#include <set>

#include "ops/executorch.h"
#include "ops/lower.h"

namespace pumice::ops {
namespace {

constexpr int kFixed = -1;

// Sizes below `bound` to try: all of them, or else those at both ends and its simple fractions.
Sizes smaller_sizes(int64_t bound, int64_t most) {
  std::set<int64_t> sizes;
  for (int64_t i = 1; i <= std::min(bound - 1, most / 2); ++i) {
    sizes.insert({i, bound - i, std::max<int64_t>(bound / (i + 1), 1)});
  }
  return {sizes.rbegin(), sizes.rend()};
}

// Tries a condition, which holds at the upper bounds, at other sizes.
class Probe {
 public:
  Probe(Expr condition, Sizes bounds)
      : condition_(std::move(condition)), bounds_(std::move(bounds)) {}

  bool can_shrink(int id) const { return holds_for_any(id, bounds_); }

  bool can_shrink_together(int first, int second) const {
    return std::ranges::any_of(smaller_sizes(bounds_[first], kFew), [&](int64_t size) {
      return holds_for_any(second, with(bounds_, first, size));
    });
  }

  bool needs_equal(int first, int second) const {
    return bounds_[first] == bounds_[second] && !can_shrink(first) && !can_shrink(second) &&
           std::ranges::all_of(smaller_sizes(bounds_[first], kFew), [&](int64_t size) {
             return condition_.evaluate(with(with(bounds_, first, size), second, size)) != 0;
           });
  }

 private:
  static constexpr int64_t kFew = 16;
  static constexpr int64_t kMany = 4096;

  static Sizes with(Sizes sizes, int id, int64_t size) {
    sizes[id] = size;
    return sizes;
  }

  bool holds_for_any(int id, Sizes sizes) const {
    return std::ranges::any_of(smaller_sizes(bounds_[id], kMany), [&](int64_t size) {
      sizes[id] = size;
      return condition_.evaluate(sizes) != 0;
    });
  }

  Expr condition_;
  Sizes bounds_;
};

class Settler {
 public:
  explicit Settler(SourceProgram& program) : program_(program) {}

  void run() {
    const std::vector<UserInput> inputs = program_.inputs;
    const std::vector<SizeSymbol> symbols = program_.symbols;
    substitute(std::vector<int>(symbols.size(), kFixed));
    if (!lowers_at_bounds()) return;
    program_.inputs = inputs;
    program_.symbols = symbols;

    while (!program_.symbols.empty()) {
      const std::optional<Lowered> lowered = try_lowering();
      const std::vector<int> next = lowered && lowered->unsupported.empty()
                                        ? follow_requirements(lowered->graph)
                                        : fix_one(failures_in(lowered));
      if (next == unchanged()) return;
      substitute(next);
    }
  }

 private:
  std::vector<int> unchanged() const {
    std::vector<int> ids(program_.symbols.size());
    std::iota(ids.begin(), ids.end(), 0);
    return ids;
  }

  // `targets` gives for each symbol itself, an earlier one that it equals, or kFixed.
  void substitute(const std::vector<int>& targets) {
    std::vector<SizeSymbol> kept;
    Shape sizes;
    for (int id = 0; id < std::ssize(targets); ++id) {
      const SizeSymbol& symbol = program_.symbols[id];
      if (targets[id] != id) {
        sizes.push_back(targets[id] == kFixed ? Expr(symbol.max) : sizes[targets[id]]);
        continue;
      }
      sizes.push_back(
          Expr::symbol(static_cast<int>(kept.size()), symbol.min, symbol.max, symbol.hint));
      kept.push_back(symbol);
    }
    for (UserInput& input : program_.inputs) {
      for (Expr& size : input.type.shape) size = size.atom() ? sizes[size.atom()->id] : size;
    }
    program_.symbols = std::move(kept);
  }

  std::optional<Lowered> try_lowering() const {
    try {
      return lower(program_);
    } catch (const Error&) {
      return std::nullopt;
    }
  }

  static size_t failures_in(const std::optional<Lowered>& lowered) {
    return lowered ? lowered->unsupported.size() : SIZE_MAX;
  }

  // A result may be below its own bound when the inputs are at theirs, as that of `nonzero` is.
  // Recorded shapes are then no check on lowerings.
  bool lowers_at_bounds() {
    if (failures_in(try_lowering()) == 0) return true;
    const SourceGraph recorded = program_.graph;
    for (const int position : program_.graph.ops) {
      for (const std::string& name : program_.ops[position].outputs) {
        const auto found = program_.graph.tensors.find(name);
        if (found != program_.graph.tensors.end()) std::ranges::fill(found->second.shape, -1);
      }
    }
    if (failures_in(try_lowering()) == 0) return true;
    program_.graph = recorded;
    return false;
  }

  // Some op needs a fixed size. Later axes are the likelier ones, and the batch the least likely.
  std::vector<int> fix_one(size_t failures) {
    std::multimap<int, int, std::greater<>> by_axis;
    for (const UserInput& input : program_.inputs) {
      for (int axis = 0; axis < input.type.rank(); ++axis) {
        if (const Atom* symbol = input.type.shape[axis].atom()) by_axis.emplace(axis, symbol->id);
      }
    }
    const auto fixing = [&](int id) {
      std::vector<int> targets = unchanged();
      targets[id] = kFixed;
      return targets;
    };
    constexpr int kMostTrials = 64;
    for (const auto& [axis, id] : by_axis) {
      if (++trials_ > kMostTrials) return std::vector<int>(program_.symbols.size(), kFixed);
      const std::vector<UserInput> inputs = program_.inputs;
      const std::vector<SizeSymbol> symbols = program_.symbols;
      substitute(fixing(id));
      const bool helps = failures_in(try_lowering()) < failures;
      program_.inputs = inputs;
      program_.symbols = symbols;
      if (helps) return fixing(id);
    }
    return fixing(by_axis.begin()->second);
  }

  // What neither fixes a size nor makes two equal stays a requirement, checked at each call.
  std::vector<int> follow_requirements(const Graph& graph) const {
    std::vector<int> targets = unchanged();
    for (const Requirement& requirement : graph.requirements) {
      if (!requirement.measured.empty()) continue;
      std::set<int> ids;
      collect_symbols(requirement.condition, ids);
      // Once its symbols have changed, it is looked at again in its new form.
      if (std::ranges::any_of(ids, [&](int id) { return targets[id] != id; })) continue;
      const Probe probe(requirement.condition, program_.example_sizes());
      if (ids.size() == 2 && probe.needs_equal(*ids.begin(), *ids.rbegin())) {
        targets[*ids.rbegin()] = *ids.begin();
        continue;
      }
      for (const int id : ids) {
        const auto makes_room = [&](int other) {
          return other != id && probe.can_shrink_together(id, other);
        };
        if (!probe.can_shrink(id) && std::ranges::none_of(ids, makes_room)) targets[id] = kFixed;
      }
    }
    return targets;
  }

  SourceProgram& program_;
  int trials_ = 0;
};

}  // namespace

SourceProgram settle_sizes(SourceProgram program) {
  if (program.sizes_are_bounds) Settler(program).run();
  program.sizes_are_bounds = false;
  return program;
}

}  // namespace pumice::ops
