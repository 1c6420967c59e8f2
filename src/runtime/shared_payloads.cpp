#include "runtime/shared_payloads.h"

#include <algorithm>
#include <set>

#include "runtime/named_tensors.h"

namespace pumice {
namespace {

bool uses(const SourceProgram& method, const StoredArray& array) {
  return std::ranges::any_of(method.payloads,
                             [&](const auto& entry) { return entry.second == array; });
}

}  // namespace

// Those that a method does not use are shared too, since weights may be given through it.
std::vector<Rivals> share_payloads(SourceProgram& program, const SourceProgram& earlier) {
  const NamedWeights known = named_payloads(earlier);
  NamedWeights owned = named_payloads(program);
  const auto holds = [](const NamedWeights& all, const StoredArray& array) {
    return std::ranges::count(all, array, &NamedWeights::value_type::second) != 0;
  };
  std::vector<Rivals> rivals;
  Replacements shared;
  for (const auto& [name, entry] : owned) {
    const StoredArray own = entry;
    if (!known.contains(name) || known.at(name) == own) continue;
    const StoredArray& theirs = known.at(name);
    // Tensors that are tied, or apart, must stay so.
    if (holds(owned, theirs) || holds(known, own) || is_entangled(program, own) ||
        is_entangled(earlier, theirs) || !have_same_values(own, theirs)) {
      if (uses(program, own) && uses(earlier, theirs))
        rivals.push_back({name, {earlier.name, program.name}, {theirs, own}});
      continue;
    }
    shared.add(own, theirs);
    for (auto& [tied, array] : owned) {
      if (array == own) array = theirs;
    }
  }
  program = replace_weights(std::move(program), shared);
  return rivals;
}

void require_one_module(const std::vector<Rivals>& rivals,
                        const std::vector<SourceProgram>& methods,
                        const Replacements& replacements) {
  const auto is_used_by = [&](const std::string& method, const StoredArray& array) {
    return uses(*std::ranges::find(methods, method, &SourceProgram::name), array);
  };
  std::set<std::array<std::string, 2>> tried;
  for (const auto& [name, pair, arrays] : rivals) {
    if (!tried.insert(pair).second) continue;
    for (const auto& [old, next] : replacements.pairs()) {
      if (!is_used_by(pair[0], old) || !is_used_by(pair[1], old)) continue;
      fail(
          "the methods {} and {} differ in {} but are equal in a weight that is given, so the file "
          "does not say whether they share that. Load each by itself, with the option method",
          pair[0], pair[1], name);
    }
  }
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

void require_told_apart(const SourceProgram& writer, const SourceProgram& other,
                        const std::vector<StoredArray>& written) {
  const auto is_written = [&](const StoredArray& array) {
    return std::ranges::count(written, array) != 0;
  };
  for (const auto& [input, own] : writer.payloads) {
    if (!is_written(own) || uses(other, own)) continue;
    for (const auto& [other_input, theirs] : other.payloads) {
      const bool are_named =
          writer.payload_names.contains(input) && other.payload_names.contains(other_input);
      if (are_named || theirs.dtype != own.dtype || theirs.shape != own.shape ||
          !(is_written(theirs) || have_same_values(own, theirs)))
        continue;
      fail(
          "the method {} writes to a buffer of {}{}, and the file does not say whether {} has the "
          "same one. Export it with share_mutable_buffers and no partitioner, or load each by "
          "itself, with the option method",
          writer.name, name_of(own.dtype), own.shape, other.name);
    }
  }
}

}  // namespace pumice
