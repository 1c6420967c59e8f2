#include "runtime/shared_payloads.h"

#include <algorithm>

#include "base/progress.h"
#include "runtime/named_tensors.h"

namespace pumice {
namespace {

bool have_same_values(const StoredArray& a, const StoredArray& b) {
  checkpoint();
  return a.dtype == b.dtype && a.shape == b.shape && a.strides == b.strides &&
         a.bytes.read().text() == b.bytes.read().text();
}

}  // namespace

std::vector<Rivals> share_payloads(SourceProgram& program, const SourceProgram& earlier) {
  std::map<std::string, const StoredArray*> known;
  for (const auto& [input, name] : earlier.payload_names) known[name] = &earlier.payloads.at(input);
  std::vector<Rivals> rivals;
  for (const auto& [input, name] : program.payload_names) {
    const StoredArray own = program.payloads.at(input);
    if (!known.contains(name) || *known.at(name) == own) continue;
    const StoredArray& theirs = *known.at(name);
    const auto holds = [](const SourceProgram& method, const StoredArray& array) {
      return std::ranges::any_of(method.payloads,
                                 [&](const auto& entry) { return entry.second == array; });
    };
    // Tensors that are tied, or apart, must stay so.
    if (holds(program, theirs) || holds(earlier, own) || is_entangled(program, own) ||
        is_entangled(earlier, theirs) || !have_same_values(own, theirs)) {
      rivals.push_back({name, {earlier.name, program.name}, {theirs, own}});
      continue;
    }
    for (auto& [tied, array] : program.payloads) {
      if (array == own) array = theirs;
    }
    for (auto& [tied, array] : program.unused_payloads) {
      if (array == own) array = theirs;
    }
  }
  return rivals;
}

void require_unwritten(const std::vector<Rivals>& rivals, const std::vector<StoredArray>& written) {
  for (const auto& [name, methods, arrays] : rivals) {
    if (std::ranges::find_first_of(arrays, written) == arrays.end()) continue;
    fail(
        "the methods {} and {} cannot share the buffer {}, which is written to: it was saved with "
        "different types or values, or as a view of another. Load each by itself, with the option "
        "method",
        methods[0], methods[1], name);
  }
}

}  // namespace pumice
