#include "runtime/named_tensors.h"

#include <algorithm>
#include <cstring>

#include "backends/cpu/blocks.h"
#include "base/progress.h"
#include "runtime/conversion.h"

namespace pumice {
namespace {

bool overlap(const StoredArray& a, const StoredArray& b) {
  return a.bytes.place().first == b.bytes.place().first &&
         std::max(a.bytes.offset(), b.bytes.offset()) <
             std::min(a.bytes.offset() + a.bytes.size(), b.bytes.offset() + b.bytes.size());
}

}  // namespace

StoredArray as_weight(const Array& array) {
  StoredArray weight(array);
  weight.bytes = Blob::distinct(weight.bytes.read());
  return weight;
}

bool have_same_values(const StoredArray& a, const StoredArray& b) {
  checkpoint();
  if (a.dtype != b.dtype || a.shape != b.shape) return false;
  const Array first = cpu::dense(a.read());
  const Array second = cpu::dense(b.read());
  return first.size() == 0 || std::memcmp(first.data, second.data, first.nbytes()) == 0;
}

NamedWeights as_weights(const NamedArrays& arrays, Holding holding) {
  NamedWeights weights;
  for (const auto& [name, array] : arrays) {
    checkpoint();
    const bool is_kept = holding == Holding::Borrow && array.is_contiguous();
    Array own = is_kept ? array : Array::of(cpu::copy_of(array));
    own.strides = row_major_strides(own.shape);
    weights[name] = as_weight(own);
  }
  return weights;
}

std::vector<TensorInfo> describe_weights(const Executable& executable) {
  const SourceProgram& program = *executable.program;
  std::vector<TensorInfo> all;
  for (const auto& [input, name] : program.payload_names) {
    const StoredArray& array = program.payloads.at(input);
    const auto holds = [&](const StateSlot& state) { return overlap(state.initial, array); };
    if (std::ranges::none_of(executable.lowered->graph.states, holds))
      all.push_back({name, array.dtype, array.shape});
  }
  std::ranges::sort(all, {}, &TensorInfo::name);
  return all;
}

NamedWeights states_by_name(const Executable& executable) {
  const NamedWeights payloads = named_payloads(*executable.program);
  NamedWeights all;
  for (const StateSlot& state : executable.lowered->graph.states) {
    const StoredArray& own = state.initial;
    auto named = std::ranges::find(payloads, own, &NamedWeights::value_type::second);
    // Buffers that share memory are one flat state.
    if (named == payloads.end())
      named =
          std::ranges::find_if(payloads, [&](auto& entry) { return overlap(entry.second, own); });
    all.emplace(named == payloads.end() ? fmt::format("state_{}", all.size()) : named->first, own);
  }
  return all;
}

std::vector<TensorInfo> describe_states(const Executable& executable) {
  std::vector<TensorInfo> all;
  for (const auto& [name, state] : states_by_name(executable))
    all.push_back({name, state.dtype, state.shape});
  return all;
}

Array fitted(const std::string& name, const Array& value, const StoredArray& outline) {
  const bool converts = (is_floating(value.dtype) && is_floating(outline.dtype)) ||
                        (is_complex(value.dtype) && is_complex(outline.dtype));
  if (value.shape != outline.shape || (value.dtype != outline.dtype && !converts)) {
    fail("{} must be {}{}; it got {}{}", name, name_of(outline.dtype), outline.shape,
         name_of(value.dtype), value.shape);
  }
  if (promote(value.dtype, outline.dtype) != outline.dtype) {
    if (const std::optional<Number> lost = value_that_is_lost(value, outline.dtype))
      fail("{} must be {}, which cannot hold its value {}", name, name_of(outline.dtype),
           as_double(*lost));
  }
  return cpu::dense(value, outline.dtype);
}

NamedWeights named_payloads(const SourceProgram& program) {
  NamedWeights all;
  for (const auto& [input, name] : program.payload_names) all[name] = program.payloads.at(input);
  for (const auto& [name, array] : program.unused_payloads) {
    if (array) all[name] = *array;
  }
  return all;
}

Replacements find_replacements(const SourceProgram& program, const NamedWeights& weights) {
  const NamedWeights payloads = named_payloads(program);
  Replacements replacements;
  for (auto [name, next] : weights) {
    if (!payloads.contains(name)) {
      for (const auto& [input, coded] : program.coded_weights) {
        if (coded.name == name)
          fail("{} is packed in few bits, so it cannot be replaced. Load the file that was packed",
               name);
      }
      if (program.unused_payloads.contains(name)) continue;
      if (payloads.empty()) fail("it names none of its weights, so none can be replaced");
      fail("the method {} has no weight {}. Its names are those of the module, such as {}",
           program.name, name, payloads.begin()->first);
    }
    const StoredArray& old = payloads.at(name);
    if (next.dtype != old.dtype || next.shape != old.shape)
      next = as_weight(fitted(name, next.read(), old));
    if (old.size() == 0) continue;
    if (is_entangled(program, old))
      fail("{} is a view of another tensor of the model, so it cannot be replaced", name);
    const StoredArray* tied = replacements.find(old);
    if (tied && !have_same_values(*tied, next))
      fail("{} is tied to another weight, which was given other values", name);
    replacements.add(old, next);
  }
  return replacements;
}

bool is_entangled(const SourceProgram& program, const StoredArray& array) {
  return std::ranges::any_of(program.payloads, [&](const auto& entry) {
    return overlap(entry.second, array) && entry.second != array;
  });
}

}  // namespace pumice
