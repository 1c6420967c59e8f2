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

}  // namespace pumice
