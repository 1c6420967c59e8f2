// The passes that write one node as several that kernels can run.
#include "passes.h"

namespace pumice {
namespace {

struct ExpandConvolutions : PassTest {
  Graph pass(const Graph& given) const override { return passes::expand_convolutions(given); }

  // Of two channels of 6 elements, with windows of 3.
  Value convolution(int64_t outputs, int64_t groups) {
    return add_node(prim::Convolution{{1}, {0}, {1}, groups}, {DType::Float32, {1, outputs, 4}},
                    {exp(input({1, 2, 6})), weight({outputs, 2 / groups, 3})});
  }
};

TEST_F(ExpandConvolutions, ADenseOneIsAProductOfPatches) {
  EXPECT_EQ(after_pass({convolution(8, 1)}), R"(
%0 = input 0 : float32[1, 2, 6]
%1 = exp %0 : float32[1, 2, 6]
%2 = view %1 at [0, i1, i2 + i3] : float32[1, 2, 4, 3]
%3 = view %2 at [0, i2, i3, i4] : float32[1, 1, 2, 4, 3]
%4 = view %3 at [0, 0, i4, i2, i3] : float32[1, 1, 4, 3, 2]
%5 = view %4 at [0, 0, i1, (i2 // 2), (i2 % 2)] : float32[1, 4, 6]
%6 = constant : float32[8, 2, 3]
%7 = view %6 at [i1, i2, i3] : float32[1, 8, 2, 3], at load
%8 = view %7 at [0, i1, i3, i2] : float32[1, 8, 3, 2], at load
%9 = view %8 at [0, i1, (i2 // 2), (i2 % 2)] : float32[1, 8, 6], at load
%10 = view %9 at [0, i2, i1] : float32[1, 6, 8], at load
%11 = matmul %5 %10 : float32[1, 4, 8]
%12 = view %11 at [0, i2, i3] : float32[1, 1, 4, 8]
%13 = view %12 at [0, 0, i3, i2] : float32[1, 1, 8, 4]
%14 = view %13 at [0, 0, i1, i2] : float32[1, 8, 4]
return %14
)");
}

TEST_F(ExpandConvolutions, ADepthwiseOneIsADirectSum) {
  EXPECT_EQ(after_pass({convolution(2, 2)}), R"(
%0 = input 0 : float32[1, 2, 6]
%1 = exp %0 : float32[1, 2, 6]
%2 = view %1 at [0, i1, i2 + i3] : float32[1, 2, 4, 3]
%3 = view %2 at [0, i2, i1, i4] : float32[1, 4, 2, 1, 3]
%4 = constant : float32[2, 1, 3]
%5 = view %4 at [i2, 0, i1] : float32[1, 3, 2], at load
%6 = cast %5 : float32[1, 3, 2], at load
%7 = view %6 at [0, i2, i0] : float32[2, 1, 3], at load
%8 = view %7 at [i2, 0, i4] : float32[1, 4, 2, 1, 3], at load
%9 = mul %3 %8 : float32[1, 4, 2, 1, 3]
%10 = reduce %9 sum over [4] : float32[1, 4, 2, 1, 1]
%11 = view %10 at [0, i1, i2, 0, 0] : float32[1, 4, 2]
%12 = view %11 at [0, i2, i1] : float32[1, 2, 4]
return %12
)");
}

TEST_F(ExpandConvolutions, LeavesOneOnTheCpu) {
  begin_op(0, Unit::Cpu);
  expect_unchanged({convolution(8, 1)});
}

struct SplitLargeWeights : PassTest {
  SplitLargeWeights() { profile.limits.binding_bytes = 400; }
  Graph pass(const Graph& given) const override {
    return passes::split_large_weights(given, profile, settings);
  }
};

TEST_F(SplitLargeWeights, AProductIsCutByColumns) {
  const Value x = input({2, 8});
  EXPECT_EQ(after_pass({matmul(x, weight({8, 16}))}), R"(
%0 = input 0 : float32[2, 8]
%1 = constant : float32[8, 16]
%2 = view %1 at [i1, i0] : float32[16, 8], at load
%3 = view %2 at [i0, i1] : float32[8, 8], at load
%4 = cast %3 : float32[8, 8], at load
%5 = view %4 at [i1, i0] : float32[8, 8], at load
%6 = matmul %0 %5 : float32[2, 8]
%7 = view %2 at [i0 + 8, i1] : float32[8, 8], at load
%8 = cast %7 : float32[8, 8], at load
%9 = view %8 at [i1, i0] : float32[8, 8], at load
%10 = matmul %0 %9 : float32[2, 8]
%11 = concat %6 %10 along 1 : float32[2, 16]
return %11
)");
}

TEST_F(SplitLargeWeights, ATableIsCutByRows) {
  const Value ids = input({3, 8}, DType::Int32);
  EXPECT_EQ(
      after_pass({gather(weight({16, 8}), {3, 8}, {{std::nullopt, Expr::index(1, 8)}}, {ids})}), R"(
%0 = literal 8 : int32[3, 8]
%1 = iota i0 : int32[16]
%2 = input 0 : int32[3, 8]
%3 = gather %1 %2 at [?] : int32[3, 8]
%4 = less_equal %0 %3 : bool[3, 8]
%5 = constant : float32[16, 8]
%6 = view %5 at [i0 + 8, i1] : float32[8, 8], at load
%7 = cast %6 : float32[8, 8], at load
%8 = literal 8 : int32[3, 8]
%9 = sub %3 %8 : int32[3, 8]
%10 = literal 0 : int32[3, 8]
%11 = max %9 %10 : int32[3, 8]
%12 = literal 7 : int32[3, 8]
%13 = min %11 %12 : int32[3, 8]
%14 = gather %7 %13 at [?, i1] : float32[3, 8]
%15 = view %5 at [i0, i1] : float32[8, 8], at load
%16 = cast %15 : float32[8, 8], at load
%17 = literal 0 : int32[3, 8]
%18 = sub %3 %17 : int32[3, 8]
%19 = literal 0 : int32[3, 8]
%20 = max %18 %19 : int32[3, 8]
%21 = literal 7 : int32[3, 8]
%22 = min %20 %21 : int32[3, 8]
%23 = gather %16 %22 at [?, i1] : float32[3, 8]
%24 = where %4 %14 %23 : float32[3, 8]
return %24
)");
}

TEST_F(SplitLargeWeights, LeavesWeightsThatFitOnceTheyAreHalves) {
  settings.half_precision = true;
  const Value x = input({2, 8});
  expect_unchanged({matmul(x, weight({8, 16}))});
}

struct ExpandProducts : PassTest {
  Graph pass(const Graph& given) const override { return passes::expand_products(given, profile); }

  Value product(int64_t depth, DType dtype) {
    const Value a = input({2, depth}, dtype);
    return matmul(a, input({depth, 3}, dtype));
  }

  Value attention(int64_t head) {
    const Value x = input({2, head});
    return add_node(prim::Attention{.scale = 0.5}, x.type(), {x, x, x});
  }
};

TEST_F(ExpandProducts, IntegersAreSummed) {
  EXPECT_EQ(after_pass({product(4, DType::Int32)}), R"(
%0 = input 0 : int32[2, 4]
%1 = view %0 at [i0, i2] : int32[2, 1, 4]
%2 = view %1 at [i0, 0, i2] : int32[2, 3, 4]
%3 = input 1 : int32[4, 3]
%4 = view %3 at [i1, i0] : int32[3, 4]
%5 = view %4 at [i1, i2] : int32[1, 3, 4]
%6 = view %5 at [0, i1, i2] : int32[2, 3, 4]
%7 = mul %2 %6 : int32[2, 3, 4]
%8 = reduce %7 sum over [2] : int32[2, 3, 1]
%9 = view %8 at [i0, i1, 0] : int32[2, 3]
return %9
)");
}

TEST_F(ExpandProducts, AnOuterProductIsElementwise) {
  EXPECT_EQ(after_pass({product(1, DType::Float32)}), R"(
%0 = input 0 : float32[2, 1]
%1 = view %0 at [i0, 0] : float32[2, 1, 1]
%2 = view %1 at [i0, 0, 0] : float32[2, 3, 1]
%3 = input 1 : float32[1, 3]
%4 = view %3 at [0, i0] : float32[3, 1]
%5 = view %4 at [i1, 0] : float32[1, 3, 1]
%6 = view %5 at [0, i1, 0] : float32[2, 3, 1]
%7 = mul %2 %6 : float32[2, 3, 1]
%8 = view %7 at [i0, i1, 0] : float32[2, 3]
return %8
)");
}

TEST_F(ExpandProducts, AttentionWithVeryWideHeadsIsWrittenOut) {
  EXPECT_EQ(after_pass({attention(257)}), R"(
%0 = input 0 : float32[2, 257]
%1 = view %0 at [i1, i0] : float32[257, 2]
%2 = matmul %0 %1 : float32[2, 2]
%3 = literal 0.5 : float32[2, 2]
%4 = mul %2 %3 : float32[2, 2]
%5 = reduce %4 max over [1] : float32[2, 1]
%6 = literal -inf : float32[2, 1]
%7 = equal %5 %6 : bool[2, 1]
%8 = view %7 at [i0, 0] : bool[2, 2]
%9 = literal 0 : float32[2, 2]
%10 = view %5 at [i0, 0] : float32[2, 2]
%11 = sub %4 %10 : float32[2, 2]
%12 = exp %11 : float32[2, 2]
%13 = reduce %12 sum over [1] : float32[2, 1]
%14 = view %13 at [i0, 0] : float32[2, 2]
%15 = div %12 %14 : float32[2, 2]
%16 = where %8 %9 %15 : float32[2, 2]
%17 = matmul %16 %0 : float32[2, 257]
return %17
)");
}

TEST_F(ExpandProducts, LeavesWhatATemplateRuns) {
  expect_unchanged({product(4, DType::Float32), attention(256)});
}

struct SplitDeepProducts : PassTest {
  Graph pass(const Graph& given) const override {
    return passes::split_deep_products(given, DeviceProfile(), settings);
  }

  Value product(int64_t depth) {
    const Value a = input({2, depth});
    return matmul(a, input({depth, 3}));
  }
};

TEST_F(SplitDeepProducts, TheDepthIsPaddedAndSummedInRuns) {
  EXPECT_EQ(after_pass({product(65537)}), R"(
%0 = input 0 : float32[2, 65537]
%1 = view %0 at [i0, i1] if (i1 + -65537 < 0) else 0 : float32[2, 67456]
%2 = view %1 at [i0, 3968*i1 + i2] : float32[2, 17, 3968]
%3 = view %2 at [i1, i0, i2] : float32[17, 2, 3968]
%4 = input 1 : float32[65537, 3]
%5 = view %4 at [i0, i1] if (i0 + -65537 < 0) else 0 : float32[67456, 3]
%6 = view %5 at [3968*i0 + i1, i2] : float32[17, 3968, 3]
%7 = matmul %3 %6 : float32[17, 2, 3]
%8 = reduce %7 sum over [0] : float32[1, 2, 3]
%9 = view %8 at [0, i0, i1] : float32[2, 3]
return %9
)");
}

TEST_F(SplitDeepProducts, LeavesTheDeepestPlainProduct) { expect_unchanged({product(32768)}); }

TEST_F(SplitDeepProducts, LeavesADeeperOneOfHalves) {
  settings.half_precision = true;
  expect_unchanged({product(32769)});
}

struct SplitDepth : PassTest {
  Graph pass(const Graph& given) const override {
    return passes::split_depth(given, profile, settings);
  }

  // Its depth has no other divisor that the pass tries than 2.
  Value product() {
    const Value a = input({16, 128 * 101});
    return matmul(a, input({128 * 101, 32}));
  }
};

TEST_F(SplitDepth, FewResultsAreSharedBetweenCores) {
  EXPECT_EQ(after_pass({product()}), R"(
%0 = input 0 : float32[16, 12928]
%1 = view %0 at [i0, 6464*i1 + i2] : float32[16, 2, 6464]
%2 = view %1 at [i1, i0, i2] : float32[2, 16, 6464]
%3 = input 1 : float32[12928, 32]
%4 = view %3 at [6464*i0 + i1, i2] : float32[2, 6464, 32]
%5 = matmul %2 %4 : float32[2, 16, 32]
%6 = view %5 at [0, i1, i2] : float32[1, 16, 32]
%7 = view %6 at [0, i0, i1] : float32[16, 32]
%8 = view %5 at [1, i1, i2] : float32[1, 16, 32]
%9 = view %8 at [0, i0, i1] : float32[16, 32]
%10 = add %7 %9 : float32[16, 32]
return %10
)");
}

TEST_F(SplitDepth, LeavesAProductWhereAnotherDispatchCostsMore) {
  profile.costs["split_depth.dispatch"] = 1000;
  expect_unchanged({product()});
}

struct BoundAttention : PassTest {
  Graph pass(const Graph& given) const override { return passes::bound_attention(given); }

  Value masked_attention(Value keys) {
    const Value queries = input({2, 8});
    return add_node(prim::Attention{.scale = 1, .has_bias = true}, queries.type(),
                    {queries, keys, keys, input({2, 16})});
  }
};

TEST_F(BoundAttention, OverACacheItGainsAReach) {
  EXPECT_EQ(after_pass({masked_attention(state({16, 8}))}), R"(
%0 = input 0 : float32[2, 8]
%1 = state 0 : float32[16, 8]
%2 = input 1 : float32[2, 16]
%3 = view %2 at [i0, i2] : float32[2, 1, 16]
%4 = view %3 at [i0, 0, i2] : float32[2, 2, 16]
%5 = reduce %2 max over [1] : float32[2, 1]
%6 = literal 3e+38 : float32[2, 1]
%7 = sub %5 %6 : float32[2, 1]
%8 = view %7 at [i0, 0] : float32[2, 1, 1]
%9 = view %8 at [i0, 0, 0] : float32[2, 2, 16]
%10 = less %4 %9 : bool[2, 2, 16]
%11 = literal 0 : int32[2, 2, 16]
%12 = iota 2*i1*i2 + -15*i1 + -1*i2 + 16 : int32[2, 2, 16]
%13 = where %10 %11 %12 : int32[2, 2, 16]
%14 = reduce %13 max over [2] : int32[2, 2, 1]
%15 = view %14 at [i0, 0, 0] : int32[2, 1, 1]
%16 = view %15 at [i0, 0, 0] : int32[2, 1]
%17 = view %14 at [i0, 1, 0] : int32[2, 1, 1]
%18 = view %17 at [i0, 0, 0] : int32[2, 1]
%19 = attention %0 %1 %1 %2 %16 %18 scale 1 bias reach : float32[2, 8]
state 0 = %1, on the cpu
return %19
)");
}

TEST_F(BoundAttention, LeavesKeysThatAreNoCache) {
  expect_unchanged({masked_attention(input({16, 8}))});
}

}  // namespace
}  // namespace pumice
