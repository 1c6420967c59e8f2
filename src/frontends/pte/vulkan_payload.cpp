#include "frontends/pte/vulkan_payload.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "frontends/pte/operators.h"

namespace pumice::pte {
namespace {

constexpr std::string_view kPrepack = "et_vk.prepack.default";

// Equal numbers share one value, so a `dim` of 1 may be saved as 1.0.
Argument number_of(double real) {
  const bool is_whole = real == std::floor(real) && std::abs(real) < 0x1p31;
  return is_whole ? Argument{static_cast<int64_t>(real)} : Argument{real};
}

std::vector<int64_t> operands_of(const vulkan::Call& call) {
  std::vector<int64_t> indices = items_of(call.arguments());
  if (indices.empty()) fail("it is damaged: a call has no result");
  indices.pop_back();
  return indices;
}

}  // namespace

VulkanPayload::VulkanPayload(File& file, const schema::Delegate& delegate, Builder& builder)
    : file_(file),
      builder_(builder),
      payload_(file.payload_of(delegate).bytes, "VH00"),
      graph_(verified<vulkan::Graph>(payload_.graph, "a Vulkan partition")) {
  builder.count_arguments(count_of(graph_.values()));
  for (const vulkan::Call* call : items_of(graph_.calls())) {
    builder.count_arguments(count_of(call->arguments()));
  }
  for (const schema::Setting* setting : items_of(delegate.settings())) {
    if (name_of(setting->key()) != "force_fp16") continue;
    forces_half_ = item_of(setting->value(), 0, "byte") != 0;
  }
  builder.program.prefers_half |= forces_half_;
}

const vulkan::Value& VulkanPayload::value(int64_t index) const {
  const vulkan::Value& found = *item_of(graph_.values(), index, "value");
  required(static_cast<const uint8_t*>(found.content()), "a value");
  return found;
}

const vulkan::Tensor* VulkanPayload::constant_at(int64_t index) const {
  const vulkan::Tensor* tensor = value(index).content_as_Tensor();
  return tensor && tensor->constant() >= 0 ? tensor : nullptr;
}

TracedTensor VulkanPayload::stored_type(const vulkan::Tensor& tensor) const {
  constexpr std::array kDtypes{DType::Bool,    DType::UInt8,   DType::Int8,    DType::Int32,
                               DType::Float16, DType::Float32, DType::Float64, DType::Int64};
  const auto code = static_cast<uint8_t>(tensor.dtype());
  return dense_type(code < kDtypes.size() ? std::optional(kDtypes.at(code)) : std::nullopt,
                    items_of(tensor.sizes()));
}

ResultType VulkanPayload::type_of(int64_t index) const {
  const vulkan::Tensor* tensor = value(index).content_as_Tensor();
  if (!tensor) return std::nullopt;
  TracedTensor type = stored_type(*tensor);
  if (type.dtype == DType::Int32) type.dtype = DType::Int64;
  if (type.dtype == DType::Float16 && forces_half_) type.dtype = DType::Float32;
  return type;
}

std::vector<ResultType> VulkanPayload::types_of(const std::vector<int64_t>& indices) const {
  std::vector<ResultType> types;
  for (const int64_t index : indices) types.push_back(type_of(index));
  return types;
}

std::vector<int64_t> VulkanPayload::results_of(const vulkan::Call& call) const {
  const int64_t last = item_of(call.arguments(), count_of(call.arguments()) - 1, "argument");
  const vulkan::List* several = value(last).content_as_List();
  if (!several) return {last};
  builder_.count_arguments(count_of(several->values()));
  return items_of(several->values());
}

StoredArray VulkanPayload::array_of(const vulkan::Tensor& tensor) {
  TracedTensor type = stored_type(tensor);
  const auto count = static_cast<uint64_t>(element_count(type.shape));
  if (count == 0 || !type.dtype) return array_in({}, type);
  const vulkan::Constant& constant = *item_of(graph_.constants(), tensor.constant(), "constant");
  const bool is_named = constant.offset() == UINT64_MAX;
  // Before 1.0, which names its constants, int64 was labelled int32 but saved as it was.
  if (!is_named && type.dtype == DType::Int32 && constant.size() == count * sizeof(int64_t))
    type.dtype = DType::Int64;
  if (constant.size() > count * size_of(*type.dtype)) {
    fail<Refusal>(
        "a Vulkan partition has a {} constant of shape {} in {} bytes, and the file does not say "
        "where in them it lies. Clone the weights that are views of larger tensors, and export "
        "the model again",
        pumice::name_of(*type.dtype), type.shape, constant.size());
  }
  return array_in(is_named
                      ? file_.named(flatbuffers::GetString(constant.key())).bytes
                      : part_of(payload_.constants, constant.offset(), constant.size(), "a weight"),
                  type);
}

// Caches are written through arguments. With `alias_buffer_mutations`, other buffers are results.
void VulkanPayload::find_written_constants() {
  const auto note = [&](int64_t index) {
    if (prepacked_.contains(index)) index = prepacked_.at(index);
    if (constant_at(index)) written_.insert(index);
  };
  for (const vulkan::Call* call : items_of(graph_.calls())) {
    const std::string target = vulkan_target(name_of(call->name()));
    const std::vector<int64_t> operands = operands_of(*call);
    const std::vector<int64_t> results = results_of(*call);
    if (target == kPrepack && operands.size() == 1 && results.size() == 1 &&
        constant_at(operands[0])) {
      prepacked_[results[0]] = operands[0];
      continue;
    }
    std::ranges::for_each(results, note);
    for (const size_t position : written_arguments(target)) {
      if (position < operands.size()) note(operands[position]);
    }
  }
}

std::set<int64_t> VulkanPayload::sources_of(int64_t index) {
  std::set<int64_t> sources{index};
  const std::vector<const vulkan::Call*> calls = items_of(graph_.calls());
  builder_.count_arguments(std::ssize(calls) / 16);
  for (auto call = calls.rbegin(); call != calls.rend(); ++call) {
    const auto is_source = [&](int64_t result) { return sources.contains(result); };
    if (std::ranges::none_of(results_of(**call), is_source)) continue;
    for (const int64_t operand : operands_of(**call)) {
      const vulkan::List* list = value(operand).content_as_List();
      if (!sources.insert(operand).second || !list) continue;
      for (const int64_t item : items_of(list->values())) sources.insert(item);
    }
  }
  return sources;
}

// Without `alias_buffer_mutations`, a buffer is saved as a constant, and its new value as an output
// that nothing takes. Which constant goes with which output is not saved, and neither their values
// nor their order tell. So every constant of an update's type must be a buffer.
std::map<int64_t, int64_t> VulkanPayload::match_buffers(const std::vector<int64_t>& updates) {
  if (updates.empty()) return {};
  std::map<std::pair<std::optional<DType>, Extents>, std::array<std::set<int64_t>, 2>> by_type;
  enum Role : uint8_t { kUpdates, kCandidates };
  const auto add = [&](int64_t index, Role role) {
    const ResultType type = type_of(index);
    if (!type) fail("it is damaged: a Vulkan partition has too many outputs");
    by_type[{type->dtype, type->shape}].at(role).insert(index);
  };
  for (const int64_t update : updates) add(update, kUpdates);
  for (int64_t index = 0; index < count_of(graph_.values()); ++index) {
    if (constant_at(index) && !written_.contains(index)) add(index, kCandidates);
  }

  std::map<int64_t, int64_t> buffers;
  for (const auto& [type, group] : by_type) {
    const std::set<int64_t>& candidates = group[kCandidates];
    std::set<int64_t> unclaimed = candidates;
    for (const int64_t update : group[kUpdates]) {
      // Among several, each must be computed from its own old value, and from none of the others.
      std::set<int64_t> own = candidates.size() == 1 ? candidates : sources_of(update);
      std::erase_if(own, [&](int64_t index) { return !candidates.contains(index); });
      const bool is_moved = constant_at(update) || prepacked_.contains(update);
      if (candidates.size() != group[kUpdates].size() || is_moved || own.size() != 1 ||
          unclaimed.erase(*own.begin()) == 0) {
        fail<Refusal>(
            "a Vulkan partition updates a buffer of shape {}, but the file does not say which of "
            "its {} constants of that type it is. Export it with VulkanPartitioner("
            "{{\"alias_buffer_mutations\": True}}), from ExecuTorch 1.5, or with no partitioner",
            type.second, candidates.size());
      }
      buffers[update] = *own.begin();
    }
  }
  return buffers;
}

Argument VulkanPayload::stored(int64_t index) {
  if (stored_.contains(index)) return stored_.at(index);
  const vulkan::Tensor* constant = constant_at(index);
  if (!constant) fail("it is damaged: a Vulkan partition reads value {} before it is set", index);
  if (!written_.contains(index)) return stored_[index] = builder_.constant(array_of(*constant));
  return stored_[index] = states_[index] = builder_.state(array_of(*constant));
}

Argument VulkanPayload::read(int64_t index, bool in_list) {
  if (prepacked_.contains(index) && written_.contains(prepacked_.at(index))) {
    index = prepacked_.at(index);
  }
  const vulkan::Value& found = value(index);
  Argument::List items;
  switch (found.content_type()) {
    case vulkan::Content::None: return {};
    case vulkan::Content::Integer: return {found.content_as_Integer()->value()};
    case vulkan::Content::Real: return number_of(found.content_as_Real()->value());
    case vulkan::Content::Boolean: return {found.content_as_Boolean()->value()};
    case vulkan::Content::Text: return {name_of(found.content_as_Text()->value())};
    case vulkan::Content::Size: return stored(index);
    case vulkan::Content::Tensor:
      if (!widened_.contains(index)) {
        const Argument wide = builder_.cast(stored(index), type_of(index)->dtype);
        widened_[index] = wide;
      }
      return widened_.at(index);
    default: break;
  }
  if (in_list) fail("it is damaged: a list holds a list");
  if (const auto* list = found.content_as_Integers()) {
    for (const int64_t item : items_of(list->items())) items.push_back({item});
  } else if (const auto* reals = found.content_as_Reals()) {
    for (const double item : items_of(reals->items())) items.push_back({item});
  } else if (const auto* flags = found.content_as_Booleans()) {
    for (const int64_t item : items_of(flags->items())) items.push_back({item != 0});
  } else {
    const vulkan::List& values = required(found.content_as_List(), "a value of a known kind");
    for (const int64_t item : items_of(values.values())) items.push_back(read(item, true));
  }
  builder_.count_arguments(std::ssize(items));
  return {std::move(items)};
}

void VulkanPayload::write(int64_t index, const Argument& result) {
  if (prepacked_.contains(index) && written_.contains(prepacked_.at(index))) {
    index = prepacked_.at(index);
  }
  if (written_.contains(index)) stored(index);
  stored_[index] = result;
  widened_.erase(index);
}

void VulkanPayload::add_call(const vulkan::Call& call) {
  const std::string target = vulkan_target(name_of(call.name()));
  std::vector<int64_t> operands = operands_of(call);
  std::vector<int64_t> results = results_of(call);
  if (target == kPrepack && operands.size() == 1 && written_.contains(operands[0])) return;
  std::vector<ResultType> types = types_of(results);

  const std::vector<size_t> written = written_arguments(target);
  Argument::List arguments;
  for (int64_t& index : operands) {
    if (std::ranges::count(written, arguments.size()) == 0) {
      arguments.push_back(read(index));
      continue;
    }
    // A cache keeps its dtype, since converting all of it would prevent writing in place.
    if (prepacked_.contains(index)) index = prepacked_.at(index);
    arguments.push_back(stored(index));
    results.push_back(index);
    types.emplace_back(required(builder_.type_of(arguments.back()), "a cache"));
  }
  const Argument::List values = builder_.call(target, std::move(arguments), types);
  for (size_t i = 0; i < results.size(); ++i) write(results[i], values[i]);
}

Argument::List VulkanPayload::call(const Argument::List& inputs, const ResultMatch& match) {
  const std::vector<int64_t> outputs = items_of(graph_.outputs());
  const auto first_result = outputs.begin() + static_cast<int64_t>(match.updates);
  find_written_constants();
  const std::map<int64_t, int64_t> buffers = match_buffers({outputs.begin(), first_result});
  for (const auto& [update, buffer] : buffers) written_.insert(buffer);

  for (int64_t i = 0; i < std::ssize(inputs); ++i) {
    const int64_t index = item_of(graph_.inputs(), i, "input");
    const bool becomes_number = !type_of(index) && builder_.type_of(inputs[i]);
    stored_[index] = becomes_number ? builder_.call("aten._local_scalar_dense.default", {inputs[i]},
                                                    {std::nullopt})[0]
                                    : inputs[i];
  }
  for (const vulkan::Call* call : items_of(graph_.calls())) add_call(*call);

  Argument::List results;
  for (const size_t output : match.outputs) results.push_back(read(outputs[output]));
  std::map<int64_t, Argument> updated;
  for (const auto& [update, buffer] : buffers) updated[buffer] = read(update);
  for (const auto& [buffer, update] : updated) write(buffer, update);
  for (const auto& [buffer, state] : states_) builder_.write_back(state, stored_.at(buffer));
  return results;
}

}  // namespace pumice::pte
