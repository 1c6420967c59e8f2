#include "frontends/size_expression.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>
#include <cmath>
#include <vector>

#include "base/fail.h"

namespace pumice {
namespace {

// Sizes pass through floats only to be scaled and rounded, which a fraction can do.
struct Fraction {
  Expr top;
  Expr bottom = 1;

  Expr floor() const { return top / bottom; }
};

Fraction apply(std::string_view op, const Fraction& a, const Fraction& b) {
  constexpr int64_t kLargestPower = 8;
  constexpr int64_t kMostAtoms = 256;
  if (a.top.complexity() + a.bottom.complexity() + b.top.complexity() + b.bottom.complexity() >
      kMostAtoms) {
    fail("it is too long");
  }
  const Expr left = a.top * b.bottom;
  const Expr right = b.top * a.bottom;
  const Expr bottom = a.bottom * b.bottom;
  if (op == "+") return {left + right, bottom};
  if (op == "-") return {left - right, bottom};
  if (op == "*" || op == "and") return {a.top * b.top, bottom};
  if (op == "/" && right.min() >= 0) return {left, right};
  if (op == "//") return {left / right};
  if (op == "%") return {left % right, bottom};
  if (op == "min") return {min(left, right), bottom};
  if (op == "max" || op == "or") return {max(left, right), bottom};
  if (op == "<") return {less(left, right)};
  if (op == ">") return {less(right, left)};
  if (op == "<=") return {less(left, right + 1)};
  if (op == ">=") return {less(right, left + 1)};
  if (op == "==") return {equal(left, right)};
  if (op == "!=") return {1 - equal(left, right)};
  if (op == "**" && b.bottom == 1 && b.top.is_constant() && b.top.offset() >= 0 &&
      b.top.offset() <= kLargestPower) {
    Fraction power{1};
    for (int64_t i = 0; i < b.top.offset(); ++i) power = apply("*", power, a);
    return power;
  }
  fail("this use of {} is not supported", op);
}

Fraction call(std::string_view name, const std::vector<Fraction>& arguments) {
  using Pair = std::pair<std::string_view, std::string_view>;
  static constexpr auto kOperators = std::to_array<Pair>({{"Add", "+"},
                                                          {"Mul", "*"},
                                                          {"FloorDiv", "//"},
                                                          {"CleanDiv", "//"},
                                                          {"Mod", "%"},
                                                          {"PythonMod", "%"},
                                                          {"Min", "min"},
                                                          {"min", "min"},
                                                          {"Max", "max"},
                                                          {"max", "max"},
                                                          {"Pow", "**"},
                                                          {"PowByNatural", "**"},
                                                          {"Rational", "/"},
                                                          {"IntTrueDiv", "/"},
                                                          {"FloatTrueDiv", "/"},
                                                          {"sym_max", "max"},
                                                          {"sym_min", "min"}});
  const auto is = [&](auto... names) { return ((name == names) || ...); };
  if (arguments.empty()) fail("{} has no arguments", name);
  Fraction x = arguments[0];
  if (const auto found = std::ranges::find(kOperators, name, &Pair::first);
      found != kOperators.end()) {
    for (size_t i = 1; i < arguments.size(); ++i) x = apply(found->second, x, arguments[i]);
    return x;
  }
  if (is("Symbol", "Integer", "Float", "ToFloat", "Identity", "float", "sym_float")) return x;
  if (is("FloorToInt", "floor")) return {x.floor()};
  if (is("CeilToInt", "ceil")) return {ceil_div(x.top, x.bottom)};
  if (is("TruncToInt", "trunc", "int")) {
    return {max(x.top, 0) / x.bottom - max(-x.top, 0) / x.bottom};
  }
  if (is("abs")) return {max(x.top, -x.top), x.bottom};
  fail("the function {} is not supported", name);
}

// The side to which a product with the float64 of `top / bottom` can miss a whole number, or 0.
// An error of up to half of the last place is rounded away again.
int sign_of_error(int64_t top, int64_t bottom) {
  const auto dividend = static_cast<double>(top);
  const auto divisor = static_cast<double>(bottom);
  const double error = std::fma(dividend / divisor, divisor, -dividend);
  if (std::abs(error) <= dividend * 0x1p-54) return 0;
  return error < 0 ? -1 : 1;
}

class Parser {
 public:
  Parser(std::string_view text, const NameLookup& lookup, Rounding rounding)
      : rest_(text), lookup_(lookup), rounding_(rounding) {}

  Expr whole() {
    const Fraction value = binary(0);
    skip_spaces();
    if (!rest_.empty()) fail("unexpected \"{}\"", rest_.substr(0, 20));
    return value.floor();
  }

 private:
  static constexpr int kNotPrecedence = 3;
  static constexpr int kSignPrecedence = 6;
  static constexpr int kDeepest = 100;

  void skip_spaces() {
    while (rest_.starts_with(' ')) rest_.remove_prefix(1);
  }

  bool take(std::string_view token) {
    skip_spaces();
    const bool found = rest_.starts_with(token);
    if (found) rest_.remove_prefix(token.size());
    return found;
  }

  void expect(std::string_view token) {
    if (!take(token)) fail("expected \"{}\"", token);
  }

  Fraction binary(int weakest) {
    using Operator = std::pair<std::string_view, int>;
    static constexpr auto kOperators = std::to_array<Operator>({{"**", 7},
                                                                {"//", 5},
                                                                {"*", 5},
                                                                {"/", 5},
                                                                {"%", 5},
                                                                {"+", 4},
                                                                {"-", 4},
                                                                {"<=", 3},
                                                                {">=", 3},
                                                                {"==", 3},
                                                                {"!=", 3},
                                                                {"<", 3},
                                                                {">", 3},
                                                                {"and", 2},
                                                                {"or", 1}});
    if (++depth_ > kDeepest) fail("it is nested too deeply");
    Fraction value = operand();
    for (;;) {
      skip_spaces();
      const auto next = std::ranges::find_if(
          kOperators, [&](const Operator& op) { return rest_.starts_with(op.first); });
      if (next == kOperators.end() || next->second < weakest) break;
      rest_.remove_prefix(next->first.size());
      value = apply(next->first, value, binary(next->second + 1));
    }
    --depth_;
    return value;
  }

  Fraction operand() {
    if (take("-")) return apply("-", {}, binary(kSignPrecedence));
    if (take("not ")) return apply("==", {}, binary(kNotPrecedence));
    for (const auto& [open, close] : {std::pair{"(", ")"}, std::pair{"'", "'"}}) {
      if (!take(open)) continue;
      Fraction inner = binary(0);
      expect(close);
      return inner;
    }
    if (!rest_.empty() && std::isdigit(static_cast<unsigned char>(rest_[0]))) return number();
    const std::string word = name();
    if (word == "True" || word == "False") return {word == "True"};
    if (take("=")) {
      if (!rest_.starts_with('=')) return binary(0);  // a keyword argument, such as integer=True
      rest_ = {rest_.data() - 1, rest_.size() + 1};
    }
    if (!take("(")) return {lookup_(word)};
    std::vector<Fraction> arguments{binary(0)};
    while (take(",")) arguments.push_back(binary(0));
    expect(")");
    return call(std::string_view(word).substr(word.rfind('.') + 1), arguments);
  }

  // With its attributes and subscripts, as in L['x'].size()[0].
  std::string name() {
    size_t end = 0;
    while (end < rest_.size()) {
      const char next = rest_[end];
      if (std::isalnum(static_cast<unsigned char>(next)) || next == '_' || next == '.') {
        ++end;
      } else if (rest_.substr(end).starts_with("()")) {
        end += 2;
      } else if (next == '[' && rest_.find(']', end) != std::string_view::npos) {
        end = rest_.find(']', end) + 1;
      } else {
        break;
      }
    }
    if (end == 0) fail("expected a name or a number");
    std::string word(rest_.substr(0, end));
    rest_.remove_prefix(end);
    return word;
  }

  Fraction number() {
    constexpr size_t kMostDecimals = 9;
    constexpr int64_t kFinestScale = 1'000'000'000;
    const auto digits = [&] {
      const std::string_view all = rest_.substr(0, rest_.find_first_not_of("0123456789"));
      rest_.remove_prefix(all.size());
      return all;
    };
    std::string text(digits());
    std::string_view decimals = take(".") ? digits() : "";
    decimals = decimals.substr(0, decimals.find_last_not_of('0') + 1);
    int64_t scale = 1;
    for (const char digit : decimals.substr(0, kMostDecimals)) {
      text += digit;
      scale *= 10;
    }
    int64_t value = 0;
    if (std::from_chars(text.data(), text.data() + text.size(), value).ec != std::errc()) {
      fail("{} is too large", text);
    }
    if (decimals.size() > kMostDecimals) return {Expr(value) + (rounding_ == Rounding::Up), scale};
    const int error = scale == 1 ? 0 : sign_of_error(value, scale);
    if (error == 0 || rounding_ != (error < 0 ? Rounding::Down : Rounding::Up))
      return {value, scale};
    return {Expr(value) * (kFinestScale / scale) + error, kFinestScale};
  }

  std::string_view rest_;
  const NameLookup& lookup_;
  Rounding rounding_;
  int depth_ = 0;
};

}  // namespace

Expr parse_size_expression(std::string_view text, const NameLookup& lookup, Rounding rounding) {
  try {
    return Parser(text, lookup, rounding).whole();
  } catch (const Error& error) {
    fail("cannot read the size expression {}: {}", text.substr(0, 200), error.what());
  }
}

}  // namespace pumice
