// What is said of a method in JSON: how it is called, and how it is split.
#include "frontends/description.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "base/os/paths.h"
#include "frontends/pte/method.h"
#include "frontends/pte/xnnpack_nodes.h"
#include "frontends/pytree.h"
#include "schemas/vulkan.h"

namespace pumice::pte {
namespace {

using Json = nlohmann::json;

std::string dump(const Json& document) {
  return document.dump(-1, ' ', false, Json::error_handler_t::replace);
}

Json container(std::string_view kind, Json children, Json keys = nullptr) {
  return {{"kind", kind}, {"keys", std::move(keys)}, {"children", std::move(children)}};
}

// Lists the dotted path of each leaf. Some builds of ExecuTorch write the nesting in a notation of
// their own, which gives nothing here.
std::optional<Json> read_nesting(const flatbuffers::String* saved,
                                 std::vector<std::string>& paths) {
  const std::string_view text = flatbuffers::GetStringView(saved);
  if (!text.starts_with('[')) return std::nullopt;
  try {
    std::vector<Leaf> leaves;
    Json tree = read_tree(parse_description(text).at(1), nullptr, {}, leaves);
    for (const Leaf& leaf : leaves) paths.push_back(leaf.dotted);
    return tree;
  } catch (const Json::exception& error) {
    fail("its description of arguments or results is damaged: {}", error.what());
  }
}

bool is_call_tree(const Json& tree) {
  if (tree.is_null() || tree["children"].size() != 2) return false;
  const Json& positional = tree["children"][0];
  const Json& keyword = tree["children"][1];
  return !positional.is_null() && !keyword.is_null() && !keyword["keys"].is_null();
}

Json frozen(const Argument& argument) {
  if (const auto* flag = argument.as<bool>()) return {{"value", *flag}};
  if (const auto* integer = argument.as<int64_t>()) return {{"value", *integer}};
  if (const auto* real = argument.as<double>()) {
    // JSON has no numbers that are not finite.
    const Json value = std::isfinite(*real) ? Json(*real) : Json(fmt::to_string(*real));
    return {{"value", value}, {"is_real", true}};
  }
  if (const auto* text = argument.as<std::string>()) return {{"value", *text}};
  return {{"value", nullptr}};
}

void add_one(Json& counts, const std::string& op) { counts[op] = counts.value(op, 0) + 1; }

template <typename Constant>
uint64_t total_size(const flatbuffers::Vector<flatbuffers::Offset<Constant>>* constants) {
  uint64_t total = 0;
  for (const Constant* constant : items_of(constants)) total += constant->size();
  return total;
}

void look_into_vulkan(const Blob& bytes, Json& partition) {
  const Payload payload(bytes, "VH00");
  const auto& graph = verified<vulkan::Graph>(payload.graph, "a Vulkan partition");
  Json& ops = partition["ops"] = Json::object();
  for (const vulkan::Call* call : items_of(graph.calls())) add_one(ops, name_of(call->name()));
  partition["weight_bytes"] = total_size(graph.constants());
}

void look_into_xnnpack(const Blob& bytes, Json& partition) {
  const Payload payload(bytes, "XH00");
  const auto& graph = verified<xnnpack::Graph>(payload.graph, "an XNNPACK partition");
  Json& ops = partition["ops"] = Json::object();
  for (const xnnpack::Node* node : items_of(graph.nodes()))
    add_one(ops, name_of(node->kind_type()));
  partition["weight_bytes"] = total_size(graph.constants());
}

Json describe_partition(File& file, const schema::Delegate& delegate) {
  constexpr std::string_view kShared = "CMJR";
  const std::string backend = name_of(delegate.backend());
  Located payload = file.payload_of(delegate);
  Json partition = {
      {"backend", backend}, {"ops", nullptr}, {"weight_bytes", nullptr}, {"function", nullptr}};
  if (backend == kVulkanBackend) look_into_vulkan(payload.bytes, partition);
  if (backend == kXnnpackBackend) look_into_xnnpack(payload.bytes, partition);
  // Methods that share weights each name a function of one Core ML package.
  if (backend == "CoreMLBackend" && payload.bytes.peek(0, kShared.size()).text() == kShared) {
    const Json link =
        Json::parse(payload.bytes.peek(kShared.size(), UINT64_MAX).text(), nullptr, false);
    if (!link.contains("key") || !link["key"].is_string()) fail("a Core ML partition is damaged");
    if (link.contains("functionName") && link["functionName"].is_string()) {
      partition["function"] = link["functionName"];
    }
    payload = file.named(link["key"].get<std::string>());
  }
  partition.update({{"file", utf8(payload.path)},
                    {"offset", payload.bytes.offset()},
                    {"bytes", payload.bytes.size()}});
  return partition;
}

}  // namespace

Signature::Signature(const schema::Method& method) {
  const schema::Nesting* nesting = method.nesting();
  const auto inputs = static_cast<size_t>(count_of(method.inputs()));
  const auto outputs = static_cast<size_t>(count_of(method.outputs()));
  const auto flat = [](size_t count) { return container("builtins.tuple", Json::array_t(count)); };

  std::optional<Json> tree = read_nesting(nesting ? nesting->arguments() : nullptr, input_paths_);
  if (!tree || !is_call_tree(*tree) || input_paths_.size() != inputs) {
    input_paths_.assign(inputs, "");
    const Json no_keywords = container("builtins.dict", Json::array(), Json::array());
    tree = container("builtins.tuple", Json::array({flat(inputs), no_keywords}));
  }
  arguments_ = dump(*tree);

  tree = read_nesting(nesting ? nesting->results() : nullptr, result_paths_);
  if (!tree || result_paths_.size() > outputs) {
    result_paths_.assign(outputs, "");
    tree = outputs == 1 ? Json() : flat(outputs);
  }
  results_ = dump(*tree);
}

std::string Signature::input_name(size_t position) const {
  constexpr std::string_view kKeywords = "1.";
  const std::string& path = input_paths_.at(position);
  return path.starts_with(kKeywords) ? path.substr(kKeywords.size())
                                     : fmt::format("input_{}", position);
}

void Signature::describe(const Argument::List& inputs, const Argument::List& results,
                         SourceProgram& program) const {
  Json convention = {{"arguments", Json::parse(arguments_)},
                     {"results", Json::parse(results_)},
                     {"argument_names", Json::array()},
                     {"inputs", Json::array()},
                     {"outputs", Json::array()}};
  for (size_t i = 0; i < convention["arguments"]["children"][0]["children"].size(); ++i) {
    convention["argument_names"].push_back(fmt::format("input_{}", i));
  }
  for (const Argument& input : inputs) {
    convention["inputs"].push_back(input.as<Reference>() ? Json() : frozen(input));
  }
  for (size_t i = 0; i < results.size(); ++i) {
    const auto* reference = results[i].as<Reference>();
    if (!reference) {
      convention["outputs"].push_back(frozen(results[i]));
      continue;
    }
    const std::string& path = result_paths_[i];
    program.output_names.push_back(path.find_first_not_of("0123456789.") == std::string::npos
                                       ? fmt::format("output_{}", program.output_names.size())
                                       : path);
    convention["outputs"].push_back(program.graph.tensors.contains(reference->name) ? Json()
                                                                                    : "number");
  }
  program.calling_convention = dump(convention);
}

std::string describe_delegation(File& file, const schema::Method& method) {
  Json partitions = Json::array();
  Json outside = Json::object();
  // Identical partitions share a payload.
  std::map<std::pair<std::string, uint64_t>, Json> known;
  for (const schema::Instruction* instruction : instructions_of(method)) {
    if (const auto* call = instruction->action_as_KernelCall()) {
      const schema::Kernel& kernel = *item_of(method.kernels(), call->kernel(), "kernel");
      const std::string overload = name_of(kernel.overload());
      add_one(outside, name_of(kernel.name()) + (overload.empty() ? "" : ".") + overload);
    } else if (const auto* delegated = instruction->action_as_DelegateCall()) {
      const schema::Delegate& delegate =
          *item_of(method.delegates(), delegated->delegate(), "delegate");
      Json& partition =
          known[{name_of(delegate.backend()), file.payload_of(delegate).bytes.offset()}];
      if (partition.is_null()) partition = describe_partition(file, delegate);
      partitions.push_back(partition);
    }
  }
  return dump({{"partitions", partitions}, {"ops_outside", outside}});
}

}  // namespace pumice::pte
