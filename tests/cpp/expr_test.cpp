#include <gtest/gtest.h>

#include <random>

#include "frontends/size_expression.h"
#include "ir/value.h"

namespace pumice {
namespace {

// An expression, and the same computed with no simplifier.
struct Sample {
  Expr expr;
  std::function<int64_t(const Sizes&, const Extents&)> value;
};

Sample random_expression(std::mt19937& random, int depth) {
  using Kind = Atom::Kind;
  const Expr size = Expr::symbol(0, 1, 9, 4);
  const auto constant = [](int64_t n) { return Sample{n, [n](auto&, auto&) { return n; }}; };
  const Sample symbol{size, [](const Sizes& sizes, auto&) { return sizes[0]; }};
  if (depth == 0) {
    const int id = static_cast<int>(random() % 5);
    if (id >= 3) return id == 3 ? symbol : constant(static_cast<int64_t>(random() % 13) - 4);
    return {Expr::index(id, Shape{size, 4, size * 2 + 1}[id]),
            [id](auto&, const Extents& at) { return at[id]; }};
  }
  const Sample a = random_expression(random, depth - 1);
  const Sample b = random_expression(random, static_cast<int>(random() % depth));
  const Sample d = random() % 3 == 0 ? symbol : constant(Extents{2, 3, 4, 8, 12}[random() % 5]);
  const auto with = [&](Kind kind, const Expr& expr, const Sample& other) {
    return Sample{expr, [=](auto&... at) {
                    return evaluate_operation(kind, a.value(at...), other.value(at...));
                  }};
  };
  switch (random() % 8) {
    case 0: return with(Kind::FloorDiv, a.expr / d.expr, d);
    case 1: return with(Kind::Mod, a.expr % d.expr, d);
    case 2: return with(Kind::Min, min(a.expr, b.expr), b);
    case 3: return with(Kind::Max, max(a.expr, b.expr), b);
    case 4:
      return {less(a.expr, b.expr),
              [=](auto&... at) { return int64_t{a.value(at...) < b.value(at...)}; }};
    case 5: return {a.expr - b.expr, [=](auto&... at) { return a.value(at...) - b.value(at...); }};
    default:
      return {rejoin_digits(a.expr * d.expr + b.expr),
              [=](auto&... at) { return a.value(at...) * d.value(at...) + b.value(at...); }};
  }
}

TEST(Expr, SimplifyingKeepsEveryValueAndBound) {
  // NOLINTNEXTLINE(bugprone-random-generator-seed): a failure must repeat
  std::mt19937 random(1);
  for (int trial = 0; trial < 4000; ++trial) {
    const Sample sample = random_expression(random, 4);
    for (int point = 0; point < 12; ++point) {
      const auto below = [&](int64_t limit) { return static_cast<int64_t>(random() % limit); };
      const Sizes sizes{1 + below(9)};
      const Extents at{below(sizes[0]), below(4), below(2 * sizes[0] + 1)};
      const int64_t expected = sample.value(sizes, at);
      ASSERT_EQ(sample.expr.evaluate(sizes, at), expected) << to_string(sample.expr);
      ASSERT_EQ(sample.expr.with_sizes(sizes).evaluate({}, at), expected) << to_string(sample.expr);
      ASSERT_TRUE(sample.expr.min() <= expected && expected <= sample.expr.max())
          << to_string(sample.expr);
    }
  }
}

TEST(Expr, ReshapesOfDynamicShapesAreStridesAgain) {
  const Expr batch = Expr::symbol(0, 1, 64, 2);
  const Expr length = Expr::symbol(1, 1, 512, 16);
  for (const Shape& shape :
       {Shape{batch, length, 12, 64}, Shape{batch, (length - 1) / 2 + 1, length + 3, 8}}) {
    const Expr position = Expr::index(0, product(shape));
    EXPECT_EQ(to_string(flatten(unflatten(position, shape), shape)), "i0");
    EXPECT_EQ(to_string(unflatten(flatten(axes_of(shape), shape), shape)), "[i0, i1, i2, i3]");
  }
}

TEST(Expr, OverflowIsAnError) {
  EXPECT_THROW(Expr(int64_t{1} << 40) * Expr(int64_t{1} << 40), Error);
}

int64_t parsed(std::string_view text, int64_t size) {
  return parse_size_expression(text, [](const std::string&) { return Expr::symbol(0, 1, 100, 5); })
      .evaluate({size});
}

TEST(SizeExpression, ReadsSympyAndPython) {
  EXPECT_EQ(
      parsed("Add(Mul(Integer(2), Symbol('s10', positive=True, integer=True)), Integer(-1))", 7),
      13);
  EXPECT_EQ(parsed("TruncToInt(Mul(Float('1.5', precision=53), ToFloat(Symbol('s1'))))", 7), 10);
  EXPECT_EQ(parsed("(L['x'].size()[0] % 4) == 0", 8), 1);
  EXPECT_EQ(parsed("(L['x'].size()[0] % 4) == 0", 9), 0);
  EXPECT_EQ(parsed("max(1, -3 + L['a']['b'].size()[2] // 2) != 2 and not s0 > 20", 12), 1);
  EXPECT_EQ(parsed("math.ceil(s0 / 3) ** 2", 7), 9);
}

TEST(SizeExpression, RefusesWhatItCannotRead) {
  for (const std::string& text :
       {std::string("Sin(1)"), std::string("1 +"), std::string("(1"), std::string(100000, '(')}) {
    EXPECT_THROW(parsed(text, 1), Error);
  }
}

}  // namespace
}  // namespace pumice
