// How arguments and results nest, as PyTorch saves it in both .pt2 and .pte files.
#pragma once

#include <nlohmann/json.hpp>
#include <string>
#include <vector>

namespace pumice {

struct Leaf {
  std::string subscripts;  // as Python reaches it: "['a'][0].field"
  std::string dotted;      // "a.0"
};

/// Turns a pytree spec into {"kind", "keys", "children"} or null, and lists its leaves.
nlohmann::json read_tree(const nlohmann::json& spec, const nlohmann::json& named_tuples,
                         const Leaf& path, std::vector<Leaf>& leaves, int depth = 0);

}  // namespace pumice
