#include "ir/primitives.h"

#include <algorithm>
#include <array>
#include <cmath>

namespace pumice {

std::string_view name_of(MapOp op) {
  constexpr std::array kNames{
      "cast",   "reinterpret", "neg",   "abs",        "not",  "exp",  "expm1",      "log",
      "log1p",  "sqrt",        "rsqrt", "sin",        "cos",  "tanh", "erf",        "floor",
      "round",  "trunc",       "add",   "sub",        "mul",  "div",  "rem",        "pow",
      "atan2",  "min",         "max",   "and",        "or",   "xor",  "shift_left", "shift_right",
      "philox", "equal",       "less",  "less_equal", "where"};
  static_assert(kNames.size() == static_cast<size_t>(MapOp::Where) + 1);
  return kNames.at(static_cast<size_t>(op));
}

std::string_view name_of(const Primitive& primitive) {
  constexpr std::array kNames{
      "input",     "state",      "constant",       "literal", "iota",     "map",     "view",
      "concat",    "reduce",     "gather",         "scatter", "scan",     "sort",    "radix",
      "search",    "matmul",     "grouped_matmul", "linalg",  "suppress", "regions", "convolution",
      "attention", "recurrence", "decode",         "encode",  "panels",   "loop",    "missing"};
  static_assert(kNames.size() == std::variant_size_v<Primitive>);
  if (const auto* map = std::get_if<prim::Map>(&primitive)) return name_of(map->op);
  return kNames.at(primitive.index());
}

std::string_view name_of(prim::Recurrence::Cell cell) {
  constexpr std::array kNames{"lstm", "gru", "tanh", "relu"};
  return kNames.at(static_cast<size_t>(cell));
}

std::string_view name_of(prim::Linalg::Kind kind) {
  constexpr std::array kNames{"lu",         "cholesky", "substitute",      "unpivot", "householder",
                              "orthogonal", "svd",      "singular_values", "eigh"};
  return kNames.at(static_cast<size_t>(kind));
}

std::string_view name_of(ReduceOp op) {
  constexpr std::array kNames{"sum", "product", "min", "max"};
  return kNames.at(static_cast<size_t>(op));
}

MapOp step_of(ReduceOp op) {
  constexpr std::array kSteps{MapOp::Add, MapOp::Mul, MapOp::Min, MapOp::Max};
  return kSteps.at(static_cast<size_t>(op));
}

Number identity_of(ReduceOp op, DType dtype) {
  if (op == ReduceOp::Min) return highest(dtype);
  if (op == ReduceOp::Max) return lowest(dtype);
  return convert(int64_t{op == ReduceOp::Product}, dtype);
}

uint64_t philox(uint64_t key, uint64_t counter) {
  const auto low = [](uint64_t bits) { return static_cast<uint32_t>(bits); };
  std::array<uint32_t, 4> x{low(counter), low(counter >> 32)};
  std::array<uint32_t, 2> k{low(key), low(key >> 32)};
  for (int round = 0; round < 10; ++round, k = {k[0] + 0x9E3779B9, k[1] + 0xBB67AE85}) {
    const uint64_t a = uint64_t{0xD2511F53} * x[0];
    const uint64_t b = uint64_t{0xCD9E8D57} * x[2];
    x = {low(b >> 32) ^ x[1] ^ k[0], low(b), low(a >> 32) ^ x[3] ^ k[1], low(a)};
  }
  return uint64_t{x[1]} << 32 | x[0];
}

IndexMap IndexMap::after(const IndexMap& first) const {
  return {at(coordinates, first.coordinates), valid.at(first.coordinates) * first.valid};
}

bool IndexMap::is_strided() const {
  const auto is_linear = [](const Term& term) {
    int indices = 0;
    for (const AtomPtr& factor : term.factors) {
      if (factor->indices != 0) indices += factor->kind == Atom::Kind::Index ? 1 : 2;
    }
    return indices <= 1;
  };
  return valid == 1 && std::ranges::all_of(coordinates, [&](const Expr& at) {
           return std::ranges::all_of(at.terms(), is_linear);
         });
}

Shape prim::Radix::shape_of_counts(Shape keys) {
  keys.back() = kDigits * ceil_div(keys.back(), kSpan);
  return keys;
}

Expr prim::Sort::result_length(const Expr& length) const {
  if (kept >= span) return length;
  return span == kAll ? min(length, kept) : length / span * kept + min(length % span, kept);
}

bool prim::Literal::operator==(const Literal& other) const {
  return value == other.value &&
         std::signbit(as_double(value)) == std::signbit(as_double(other.value));
}

}  // namespace pumice
