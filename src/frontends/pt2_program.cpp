// The signature: inputs, outputs, dynamic sizes and the conditions on them.
#include "frontends/pt2_program.h"

#include <map>
#include <set>

#include "frontends/description.h"
#include "frontends/pytree.h"
#include "frontends/size_expression.h"
#include "ir/limits.h"

namespace pumice {
namespace {

using Json = nlohmann::json;

constexpr int kSchemaMajor = 8;
constexpr int64_t kLargestSize = (int64_t{1} << 31) - 1;

// What a union holds, which is an object with one key.
const Json& held_by(const Json& tagged) {
  if (!tagged.is_object() || tagged.size() != 1) fail("its signature is damaged");
  return tagged.front();
}

// A value frozen into the graph, as plain JSON.
Json frozen_value(const Json& tagged) {
  // A float that is not finite is saved as text.
  return {{"value", tagged.contains("as_none") ? Json() : held_by(tagged)},
          {"is_real", tagged.contains("as_float")}};
}

class SignatureReader {
 public:
  SignatureReader(const Json& document, SourceProgram& program)
      : document_(document), module_(document.at("graph_module")), program_(program) {
    const Json& call = module_.at("module_call_graph").at(0).at("signature");
    const auto tree = [&](const char* key, std::vector<Leaf>& leaves) {
      return read_tree(parse_description(call.at(key).get<std::string>()).at(1),
                       module_.value("treespec_namedtuple_fields", Json()), {}, leaves);
    };
    convention_["arguments"] = tree("in_spec", input_leaves_);
    convention_["results"] = tree("out_spec", output_leaves_);
    convention_["argument_names"] = call.value("forward_arg_names", Json());
    convention_["metadata"] = module_.value("metadata", Json::object()).value("custom", Json());
    convention_["inputs"] = convention_["outputs"] = Json::array();
  }

  void read(const PayloadLookup& payload) {
    for (const Json& spec : module_.at("signature").at("input_specs")) find_symbols(spec);
    for (const Json& spec : module_.at("signature").at("input_specs")) read_input(spec);
    for (const Json& spec : module_.at("signature").at("output_specs")) read_output(spec);
    read_payloads(payload);
    if (program_.output_targets.size() != program_.graph.outputs.size()) {
      fail("its signature and its graph disagree on the outputs");
    }
    for (const Json& guard : document_.value("guards_code", Json::array())) {
      read_guard(guard.get<std::string>());
    }
    program_.calling_convention = convention_.dump();
  }

 private:
  // Those that the model never uses may be of any kind.
  void read_payloads(const PayloadLookup& payload) {
    std::set<std::string> used(program_.output_targets.begin(), program_.output_targets.end());
    collect_references({program_.graph.outputs}, used);
    for (const int op : program_.graph.ops) {
      for (const NamedArgument& given : program_.ops[op].arguments)
        collect_references(given.argument, used);
    }
    for (const auto& [qualified, name] : input_of_payload_) {
      if (used.contains(name)) {
        program_.payloads[name] = payload(qualified);
        program_.payload_names[name] = qualified;
        continue;
      }
      try {
        program_.unused_payloads[qualified] = payload(qualified);
      } catch (const Error&) {
        program_.unused_payloads[qualified] = std::nullopt;
      }
    }
  }

  // One input's size may be made of those of later ones, so all symbols are found first.
  void find_symbols(const Json& spec) {
    const Json& body = held_by(spec);
    if (spec.begin().key() != "user_input") return;
    const Json& graph = module_.at("graph");
    if (const Json& input = body.at("arg"); input.contains("as_tensor")) {
      const auto name = input.at("as_tensor").at("name").get<std::string>();
      for (const Json& size : graph.at("tensor_values").at(name).at("sizes"))
        find_symbol(size, true);
    } else if (input.contains("as_sym_int")) {
      const auto name = input.at("as_sym_int").at("as_name").get<std::string>();
      find_symbol(graph.at("sym_int_values").at(name), false);
    }
  }

  void read_input(const Json& spec) {
    const Json& body = held_by(spec);
    const std::string& kind = spec.begin().key();
    if (kind == "parameter" || kind == "buffer" || kind == "tensor_constant") {
      const auto name = body.at("arg").at("name").get<std::string>();
      const auto qualified = body.at(kind + "_name").get<std::string>();
      input_of_payload_[qualified] = name;
    } else if (kind == "constant_input") {
      convention_["inputs"].push_back(frozen_value(body.at("value")));
    } else if (kind == "user_input" && body.at("arg").contains("as_tensor")) {
      read_user_input(body.at("arg").at("as_tensor").at("name").get<std::string>());
    } else if (kind == "user_input" && body.at("arg").contains("as_sym_int")) {
      read_integer_input(body.at("arg").at("as_sym_int").at("as_name").get<std::string>());
    } else if (kind == "user_input") {
      fail("it takes a dynamic float or bool as an input. Pass it as a tensor, or fix its value");
    } else if (kind != "token") {
      fail("it has an input of kind {}, which is not supported", kind);
    }
  }

  void read_user_input(const std::string& name) {
    const Json& meta = module_.at("graph").at("tensor_values").at(name);
    const auto [dtype, example, strides, stand_in] = pt2_tensor(name, meta);
    if (!dtype) fail("the input {} has an 8-bit float, wide unsigned or complex32 dtype", name);
    element_count(example);
    TensorType type{*dtype};
    for (const Json& size : meta.at("sizes")) type.shape.push_back(read_size(size));
    for (const std::string& source : guard_sources(convention_["inputs"].size())) {
      for (int axis = 0; axis < type.rank(); ++axis) {
        names_[fmt::format("{}.size()[{}]", source, axis)] = type.shape[axis];
      }
    }
    program_.inputs.push_back({name, type});
    convention_["inputs"].push_back(nullptr);
  }

  void read_integer_input(const std::string& name) {
    const Expr value = read_size(module_.at("graph").at("sym_int_values").at(name));
    for (const std::string& source : guard_sources(convention_["inputs"].size()))
      names_[source] = value;
    program_.inputs.push_back({name, {DType::Int64}, value});
    convention_["inputs"].push_back(nullptr);
  }

  // The ways in which a guard may spell the input at `position`.
  std::vector<std::string> guard_sources(size_t position) {
    constexpr size_t kGroup = std::string_view("[0]").size();
    std::vector<std::string> sources{fmt::format("L['flat_args'][{}]", position)};
    if (position >= input_leaves_.size() || input_leaves_[position].subscripts.size() <= kGroup) {
      return sources;
    }
    const Leaf& leaf = input_leaves_[position];
    const std::string path = leaf.subscripts.substr(kGroup);
    if (leaf.subscripts.starts_with("[1]")) {
      return joined(sources, std::vector{"L" + path, "L['kwargs']" + path});
    }
    sources.push_back("L['args']" + path);
    const auto argument = static_cast<size_t>(std::strtoll(path.c_str() + 1, nullptr, 10));
    if (const Json& names = convention_["argument_names"]; argument < names.size()) {
      const auto name = names[argument].get<std::string>();
      const std::string rest = path.substr(path.find(']') + 1);
      sources.push_back(fmt::format("L['{}']{}", name, rest));
      // The items of `*inputs` are named inputs_0, inputs_1 and so on.
      if (const size_t mark = name.rfind('_'); mark != std::string::npos) {
        sources.push_back(
            fmt::format("L['{}'][{}]{}", name.substr(0, mark), name.substr(mark + 1), rest));
      }
    }
    return sources;
  }

  static int64_t example_of(const Json& size) {
    const std::optional<int64_t> example = pt2_example_value(size);
    if (!example) fail("the size of an input has no example");
    return *example;
  }

  // The example of a size that is a multiple of one symbol plus a constant gives that symbol's.
  void find_symbol(const Json& given, bool is_extent) {
    if (!given.contains("as_expr")) return;
    std::set<std::string> mentioned;
    const int id = static_cast<int>(program_.symbols.size());
    const Expr size = parse_size_expression(given.at("as_expr").at("expr_str").get<std::string>(),
                                            [&](const std::string& name) {
                                              mentioned.insert(name);
                                              return Expr::symbol(id, 0, kLargestSize, 0);
                                            });
    if (mentioned.size() != 1 || size.complexity() != 1) return;
    const std::string& name = *mentioned.begin();
    if (names_.contains(name)) return;
    if (id == limits::kSymbols) fail("it has more than the limit of {} dynamic sizes", id);
    const Expr hint = (Expr(example_of(given)) - size.offset()) / size.terms()[0].coefficient;
    const SizeSymbol& symbol =
        program_.symbols.emplace_back(read_range(name, hint.offset(), is_extent));
    names_[name] = Expr::symbol(id, symbol.min, symbol.max, symbol.hint);
  }

  Expr read_size(const Json& given) const {
    const int64_t example = example_of(given);
    if (!given.contains("as_expr")) return example;
    const auto text = given.at("as_expr").at("expr_str").get<std::string>();
    Expr size = parse_size_expression(text, [&](const std::string& name) {
      if (!names_.contains(name)) fail("no size of an input is a multiple of {:.40} alone", name);
      return names_.at(name);
    });
    if (size.hint() != example) fail("the input size {:.200} disagrees with its example", text);
    return size;
  }

  SizeSymbol read_range(const std::string& name, int64_t hint, bool is_extent) const {
    const Json range = document_.at("range_constraints").value(name, Json::object());
    const auto limit = [&](const char* key, int64_t otherwise) {
      const Json value = range.value(key, Json());
      if (is_beyond_int64(value)) return kLargestSize;
      return value.is_null() ? otherwise
                             : std::clamp(read_integer(value), -kLargestSize, kLargestSize);
    };
    const int64_t least = limit("min_val", -kLargestSize);
    SizeSymbol symbol{least, limit("max_val", kLargestSize), hint};
    // PyTorch reports a least value of 2 where it accepts 0 and 1, and of 0 for any integer.
    if (least == 2 || (is_extent && least < 1)) symbol = {1, symbol.max, hint, is_extent};
    if (!is_extent && hint < 0) symbol.min = -kLargestSize;
    if (hint < symbol.min || hint > symbol.max)
      fail("its example has {} = {}, outside the range {} to {}", name, hint, symbol.min,
           symbol.max);
    return symbol;
  }

  void read_output(const Json& spec) {
    const Json& body = held_by(spec);
    const std::string& kind = spec.begin().key();
    std::string target;
    std::vector<Argument>& outputs = program_.graph.outputs;
    if (kind == "token" && outputs.size() > program_.output_targets.size()) {
      outputs.erase(outputs.begin() + std::ssize(program_.output_targets));
      return;
    }
    if (kind == "buffer_mutation" || kind == "parameter_mutation") {
      const auto name = body.at(kind.substr(0, kind.find('_')) + "_name").get<std::string>();
      if (!input_of_payload_.contains(name)) fail("it writes to {}, which it does not have", name);
      target = input_of_payload_.at(name);
    } else if (kind == "user_input_mutation") {
      target = body.at("user_input_name").get<std::string>();
    } else if (kind != "user_output") {
      fail("it has an output of kind {}: it was exported for training", kind);
    } else if (program_.graph.outputs.size() > program_.output_targets.size() &&
               program_.graph.outputs[program_.output_targets.size()].as<Reference>()) {
      const size_t leaf = convention_["outputs"].size();
      const std::string path = leaf < output_leaves_.size() ? output_leaves_[leaf].dotted : "";
      const bool named = path.find_first_not_of("0123456789.") != std::string::npos;
      program_.output_names.push_back(
          named ? path : fmt::format("output_{}", program_.output_names.size()));
      convention_["outputs"].push_back(body.at("arg").contains("as_tensor") ? Json()
                                                                            : Json("number"));
    } else {
      convention_["outputs"].push_back(frozen_value(body.at("arg")));
    }
    program_.output_targets.push_back(target);
  }

  Expr has_example_sizes() const {
    Expr differences = 0;
    for (int id = 0; id < std::ssize(program_.symbols); ++id) {
      const auto [min, max, hint, may_be_empty] = program_.symbols[id];
      differences = differences + 1 - equal(Expr::symbol(id, min, max, hint), hint);
    }
    return less(differences, 1);
  }

  void read_guard(const std::string& guard) {
    const NameLookup lookup = [&](const std::string& name) {
      if (!names_.contains(name)) fail("{} is not the size of an input", name);
      return names_.at(name);
    };
    Requirement requirement{1, guard};
    try {
      const Expr low = parse_size_expression(guard, lookup, Rounding::Down);
      const Expr high = parse_size_expression(guard, lookup, Rounding::Up);
      // Sizes at which the rounding of a float decides are refused, bar those that were traced.
      requirement.condition = low == high ? low : max(low * high, has_example_sizes());
    } catch (const Error&) {
      // The guard may be the only record of a branch, and only the example is known to pass it.
      requirement = {has_example_sizes(),
                     fmt::format("the example's sizes, as {} cannot be checked", guard)};
      if (std::exchange(is_held_to_example_, true)) return;
    }
    program_.requirements.push_back(requirement);
  }

  const Json& document_;
  const Json& module_;
  SourceProgram& program_;
  Json convention_;
  bool is_held_to_example_ = false;
  std::vector<Leaf> input_leaves_;
  std::vector<Leaf> output_leaves_;
  std::map<std::string, Expr> names_;
  std::map<std::string, std::string> input_of_payload_;
};

}  // namespace

SourceProgram read_pt2_program(const Json& document, const PayloadLookup& payload) {
  const int64_t major = read_integer(document.at("schema_version").at("major"));
  if (major != kSchemaMajor) {
    fail("it has schema version {}, and this release reads version {}", major, kSchemaMajor);
  }
  SourceProgram program;
  program.graph = read_pt2_graph(document.at("graph_module").at("graph"), program.ops);
  SignatureReader(document, program).read(payload);
  return program;
}

}  // namespace pumice
