// Nodes and their arguments.
#include <algorithm>
#include <limits>
#include <numeric>
#include <set>

#include "frontends/pt2_program.h"
#include "frontends/size_expression.h"
#include "ir/limits.h"

namespace pumice {
namespace {

using Json = nlohmann::json;

double read_float(const Json& value) {
  if (!value.is_string()) return value.get<double>();
  if (value == "NaN") return std::numeric_limits<double>::quiet_NaN();
  return std::numeric_limits<double>::infinity() * (value == "-Infinity" ? -1 : 1);
}

Argument read_argument(const Json& tagged, std::vector<SourceOp>& ops, int depth);

Argument read_value(const std::string& tag, const Json& value, std::vector<SourceOp>& ops,
                    int depth) {
  if (depth > limits::kNesting) fail("it nests deeper than the limit of {}", limits::kNesting);
  if (value.is_array()) {
    // The items of "as_ints" are tagged "as_int", and those of "as_int_lists" "as_ints".
    std::string item_tag = tag.substr(0, tag.size() - 1);
    if (tag.ends_with("_lists")) item_tag = tag.substr(0, tag.rfind('_')) + "s";
    Argument::List items;
    for (const Json& item : value) items.push_back(read_value(item_tag, item, ops, depth + 1));
    return {std::move(items)};
  }
  if (tag == "as_none") return {};
  if (tag == "as_bool") return {value.get<bool>()};
  if (tag == "as_int" || tag == "as_memory_format" || tag == "as_layout") {
    return {read_integer(value)};
  }
  if (tag == "as_float") return {read_float(value)};
  if (tag == "as_complex")
    return {std::complex<double>(read_float(value.at("real")), read_float(value.at("imag")))};
  if (tag == "as_string" || tag == "as_operator") return {value.get<std::string>()};
  if (tag == "as_name") return {Reference{value.get<std::string>()}};
  if (tag == "as_tensor") return {Reference{value.at("name").get<std::string>()}};
  if (tag.starts_with("as_sym_") || tag == "as_optional_tensor") {
    return read_argument(value, ops, depth + 1);
  }
  if (tag == "as_graph") {
    return {std::make_shared<const SourceGraph>(read_pt2_graph(value.at("graph"), ops, depth + 1))};
  }
  if (tag == "as_scalar_type") {
    if (const auto dtype = pt2_dtype(value)) return {*dtype};
    return {Opaque{"dtype that Pumice lacks: 8-bit float, wide unsigned or complex32"}};
  }
  return {Opaque{tag.substr(tag.find('_') + 1)}};
}

Argument read_argument(const Json& tagged, std::vector<SourceOp>& ops, int depth) {
  if (!tagged.is_object() || tagged.size() != 1) fail("an argument is damaged");
  return read_value(tagged.begin().key(), tagged.begin().value(), ops, depth);
}

void append_names(const Argument& argument, std::vector<std::string>& names) {
  if (const auto* items = argument.as<Argument::List>()) {
    for (const Argument& item : *items) append_names(item, names);
  } else {
    names.push_back(argument.as<Reference>() ? argument.as<Reference>()->name : "");
  }
}

// Entries are "key,path,class", joined by ';'. Names are not escaped, so a path may hold either
// mark; but an entry ends only at a class name, and its key ends with its path.
std::vector<Module> read_modules(std::string_view stack) {
  constexpr int kMostMarks = 16;
  std::vector<Module> modules;
  for (size_t start = 0, end = 0; end < stack.size(); ++end) {
    end = std::min(stack.find(';', end), stack.size());
    const std::string_view entry = stack.substr(start, end - start);
    const size_t last = entry.rfind(',');
    if (std::ranges::count(entry, ',') + std::ranges::count(entry, ';') > kMostMarks) break;
    if (last == std::string_view::npos || entry.find(',') == last) continue;
    const auto ends_key = [&](size_t comma) {
      const std::string_view key = entry.substr(0, comma);
      return key.substr(0, key.rfind('@')).ends_with(entry.substr(comma + 1, last - comma - 1));
    };
    size_t first = entry.find(',');
    if (entry.find(',', first + 1) != last) {
      while (first < last && !ends_key(first)) first = entry.find(',', first + 1);
      if (first == last && entry.find(';') != std::string_view::npos && end < stack.size())
        continue;
      if (first == last) first = entry.find(',');
    }
    modules.push_back({std::string(entry.substr(first + 1, last - first - 1)),
                       std::string(entry.substr(last + 1))});
    start = end + 1;
  }
  return modules;
}

// The innermost frame outside torch.nn, which is the line that the model's author wrote.
std::string read_location(std::string_view trace) {
  constexpr std::string_view kFile = "File \"";
  constexpr std::string_view kLine = "\", line ";
  std::string location;
  for (size_t at = trace.find(kFile); at != std::string_view::npos; at = trace.find(kFile, at)) {
    at += kFile.size();
    const size_t end = trace.find(kLine, at);
    if (end == std::string_view::npos) break;
    const std::string_view path = trace.substr(at, end - at);
    at = end;
    if (!location.empty() && path.find("/torch/") != std::string_view::npos) continue;
    const std::string_view line = trace.substr(end + kLine.size());
    location = fmt::format("{}:{}", path.substr(path.find_last_of("/\\") + 1),
                           line.substr(0, line.find_first_not_of("0123456789")));
  }
  return location;
}

std::string short_target(const std::string& name) {
  constexpr std::string_view kPrefix = "torch.ops.";
  return name.starts_with(kPrefix) ? name.substr(kPrefix.size()) : name;
}

// A tensor's sizes and strides, if each symbol is a number that its name gives.
std::optional<std::pair<Extents, Extents>> stand_in_for(const Json& meta) {
  const NameLookup arbitrary = [](const std::string& name) {
    return std::accumulate(name.begin(), name.end(), 0,
                           [](int sum, uint8_t c) { return (sum + c) * 37 % 211; }) +
           7;
  };
  const auto values_of = [&](const Json& list) {
    Extents values;
    for (const Json& item : list) {
      const std::string text = item.value("/as_expr/expr_str"_json_pointer, "");
      values.push_back(text.empty() ? pt2_example_value(item).value_or(-1)
                                    : parse_size_expression(text, arbitrary).hint());
    }
    return values;
  };
  try {
    return std::pair{values_of(meta.at("sizes")), values_of(meta.at("strides"))};
  } catch (const Error&) {
    return std::nullopt;
  }
}

// A slice whose start is data gets a symbol for its offset in memory, and assertions of that
// symbol's range. They hold anyway, and layouts are ours to choose.
void settle_bounds_of_offsets(const SourceGraph& graph, std::vector<SourceOp>& ops) {
  std::set<std::string> offsets;
  for (const int position : graph.ops) {
    SourceOp& op = ops[position];
    if (op.target == "aten.sym_storage_offset.default")
      offsets.insert(op.outputs.begin(), op.outputs.end());
    if ((op.target != "_operator.ge" && op.target != "_operator.le") || op.arguments.size() != 2)
      continue;
    const auto* bounded = op.arguments[0].argument.as<Reference>();
    if (bounded && offsets.contains(bounded->name) && op.arguments[1].argument.as<int64_t>())
      op.arguments[0].argument = op.arguments[1].argument;
  }
}

// The op takes and gives a token, which only keeps it in order. All ops run in order anyway.
void unwrap_effects(SourceOp& op) {
  const auto* inner =
      op.arguments.size() > 1 ? op.arguments[1].argument.as<std::string>() : nullptr;
  if (!inner || op.outputs.empty()) fail("an op with effects is damaged");
  op.target = short_target(*inner);
  op.arguments.erase(op.arguments.begin(), op.arguments.begin() + 2);
  op.outputs.erase(op.outputs.begin());
}

SourceOp read_op(const Json& node, std::vector<SourceOp>& ops, int depth) {
  constexpr int kKeyword = 2;
  SourceOp op;
  op.target = short_target(node.at("target").get<std::string>());
  for (const Json& input : node.at("inputs")) {
    const bool is_no_bound = op.target == "_operator.le" && input.at("arg").contains("as_int") &&
                             is_beyond_int64(input.at("arg").at("as_int"));
    op.arguments.push_back(
        {input.at("name").get<std::string>(),
         is_no_bound ? Argument{int64_t{1} << 62} : read_argument(input.at("arg"), ops, depth),
         !input.contains("kind") || input.at("kind") != kKeyword});
  }
  for (const Json& output : node.at("outputs")) {
    append_names(read_argument(output, ops, depth), op.outputs);
  }
  if (op.target == "higher_order.with_effects") unwrap_effects(op);
  if (node.contains("name") && node.at("name").is_string()) {
    op.name = node.at("name").get<std::string>();
  } else {
    op.name = op.outputs.empty() ? fmt::format("node_{}", ops.size()) : op.outputs[0];
  }
  const Json& metadata = node.at("metadata");
  op.modules = read_modules(metadata.value("nn_module_stack", ""));
  op.location = read_location(metadata.value("stack_trace", ""));
  return op;
}

}  // namespace

bool is_beyond_int64(const Json& value) {
  return value.is_number() && value.get<double>() >= 0x1p63;
}

int64_t read_integer(const Json& value) {
  if (!value.is_number_integer()) fail("it has {:.40} where an integer belongs", value.dump());
  return value.get<int64_t>();
}

std::optional<DType> pt2_dtype(const Json& code) {
  switch (read_integer(code)) {
    case 1: return DType::UInt8;
    case 2: return DType::Int8;
    case 3: return DType::Int16;
    case 4: return DType::Int32;
    case 5: return DType::Int64;
    case 6: return DType::Float16;
    case 7: return DType::Float32;
    case 8: return DType::Float64;
    case 10: return DType::Complex64;
    case 11: return DType::Complex128;
    case 12: return DType::Bool;
    case 13: return DType::BFloat16;
    default: return std::nullopt;
  }
}

std::optional<int64_t> pt2_example_value(const Json& integer) {
  const Json& known = integer.contains("as_expr") ? integer.at("as_expr").at("hint") : integer;
  if (known.is_null()) return std::nullopt;
  return read_integer(known.at("as_int"));
}

TracedTensor pt2_tensor(const std::string& name, const Json& meta) {
  const auto values_of = [&](const Json& list) {
    if (list.size() > kMaxRank)
      fail("{} has rank {}, above the limit of {}", name, list.size(), kMaxRank);
    Extents values;
    for (const Json& item : list) values.push_back(pt2_example_value(item).value_or(-1));
    return values;
  };
  TracedTensor tensor{pt2_dtype(meta.at("dtype")), values_of(meta.at("sizes")),
                      values_of(meta.at("strides"))};
  if (std::ranges::count(joined(tensor.shape, tensor.strides), -1) > 0)
    tensor.stand_in = stand_in_for(meta);
  double bytes = static_cast<double>(size_of(tensor.dtype.value_or(DType::UInt8)));
  for (const int64_t size : tensor.shape) {
    if (size < -1) fail("{} has the impossible shape {}", name, tensor.shape);
    bytes *= static_cast<double>(std::max<int64_t>(size, 1));
  }
  if (bytes > limits::kTensorBytes) {
    fail("{} has shape {}, which is larger than the limit of {} GiB", name, tensor.shape,
         limits::kTensorBytes >> 30);
  }
  return tensor;
}

SourceGraph read_pt2_graph(const Json& graph, std::vector<SourceOp>& ops, int depth) {
  SourceGraph result;
  for (const Json& input : graph.at("inputs")) {
    append_names(read_argument(input, ops, depth), result.inputs);
  }
  for (const Json& node : graph.at("nodes")) {
    SourceOp op = read_op(node, ops, depth);
    if (std::ssize(ops) == limits::kOps) fail("it has more than the limit of {} ops", limits::kOps);
    result.ops.push_back(static_cast<int>(ops.size()));
    ops.push_back(std::move(op));
  }
  settle_bounds_of_offsets(result, ops);
  for (const Json& output : graph.at("outputs")) {
    result.outputs.push_back(read_argument(output, ops, depth));
  }
  for (const auto& [name, meta] : graph.at("tensor_values").items()) {
    result.tensors[name] = pt2_tensor(name, meta);
  }
  return result;
}

}  // namespace pumice
