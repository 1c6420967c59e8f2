#include "ir/source.h"

namespace pumice {

Sizes SourceProgram::example_sizes() const {
  Sizes sizes;
  for (const SizeSymbol& symbol : symbols) sizes.push_back(symbol.hint);
  return sizes;
}

std::string describe(const SourceOp& op) {
  std::string text = fmt::format("{} (node {}", op.target, op.name);
  if (!op.modules.empty() && !op.modules.back().path.empty()) {
    text += " in " + op.modules.back().path;
  }
  if (!op.location.empty()) text += ", " + op.location;
  return text + ")";
}

void collect_references(const Argument& argument, std::set<std::string>& names) {
  if (const auto* reference = argument.as<Reference>()) names.insert(reference->name);
  if (const auto* items = argument.as<Argument::List>()) {
    for (const Argument& item : *items) collect_references(item, names);
  }
}

}  // namespace pumice
