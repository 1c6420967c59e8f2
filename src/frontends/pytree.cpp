#include "frontends/pytree.h"

#include "base/fail.h"
#include "frontends/description.h"
#include "ir/limits.h"

namespace pumice {
namespace {

using Json = nlohmann::json;

// A dataclass lists its fields, and then those that are None.
bool is_dataclass(const Json& spec) {
  const Json& context = spec.at("context");
  return spec.at("type") != "builtins.dict" && context.is_string() &&
         context.get<std::string>().starts_with("[[");
}

bool is_named_tuple(const Json& spec, const Json& named_tuples) {
  const Json& context = spec.at("context");
  return context.is_string() && named_tuples.contains(context.get<std::string>());
}

// Each kind of container keeps the names of its items in its own way, if it has any.
Json keys_of(const Json& spec, const Json& named_tuples) {
  Json context = spec.at("context");
  if (context.is_object()) return context.value("dict_context", Json());  // a defaultdict
  if (!context.is_string()) return context;
  const auto text = context.get<std::string>();
  if (is_named_tuple(spec, named_tuples)) return named_tuples.at(text).at("field_names");
  if (!text.starts_with('[')) return nullptr;
  context = parse_description(text);
  return is_dataclass(spec) ? context.at(0) : context;
}

}  // namespace

Json read_tree(const Json& spec, const Json& named_tuples, const Leaf& path,
               std::vector<Leaf>& leaves, int depth) {
  constexpr size_t kLongestPath = 1024;
  if (depth > limits::kNesting)
    fail("its arguments or results nest deeper than the limit of {}", limits::kNesting);
  if (path.subscripts.size() > kLongestPath)
    fail("an argument or result has a name longer than the limit of {}", kLongestPath);
  if (std::ssize(leaves) == limits::kOps)
    fail("it has more than the limit of {} arguments or results", limits::kOps);
  if (spec.at("type").is_null()) {
    leaves.push_back(path);
    return nullptr;
  }
  const Json& children = spec.at("children_spec");
  const Json keys = keys_of(spec, named_tuples);
  const bool named = keys.is_array() && keys.size() == children.size() &&
                     std::all_of(keys.begin(), keys.end(), std::mem_fn(&Json::is_primitive));
  Json tree = {{"kind", is_dataclass(spec) ? "dataclass" : spec.at("type")},
               {"keys", named ? keys : Json()}};
  tree["children"] = Json::array();
  const bool has_fields = is_dataclass(spec) || is_named_tuple(spec, named_tuples);
  for (size_t i = 0; i < children.size(); ++i) {
    const Json key = named ? keys[i] : Json(i);
    const std::string word = key.is_string() ? key.get<std::string>() : key.dump();
    std::string step = key.is_string() ? "['" + word + "']" : "[" + word + "]";
    if (named && has_fields) step = "." + word;
    const Leaf child{path.subscripts + step, path.dotted.empty() ? word : path.dotted + "." + word};
    tree["children"].push_back(read_tree(children.at(i), named_tuples, child, leaves, depth + 1));
  }
  return tree;
}

}  // namespace pumice
