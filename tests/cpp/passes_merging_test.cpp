// The passes that make fewer nodes of many.
#include "passes.h"

namespace pumice {
namespace {

struct ShareDuplicates : PassTest {
  Graph pass(const Graph& given) const override { return passes::share_duplicates(given); }
};

TEST_F(ShareDuplicates, EqualNodesBecomeOneThatServesBothOps) {
  const Value x = input({4});
  begin_op(0);
  const Value first = exp(x);
  begin_op(1);
  const Value second = exp(x);
  EXPECT_EQ(after_pass({first + second}), R"(
%0 = input 0 : float32[4]
%1 = exp %0 : float32[4]  # op 0, 1
%2 = add %1 %1 : float32[4]  # op 1
return %2
)");
}

TEST_F(ShareDuplicates, LeavesNodesOfOtherUnitsAndOtherWeights) {
  const Value x = input({4});
  const Value first = x * weight({4});
  const Value second = x * weight({4});
  const Value on_gpu = exp(x);
  begin_op(1, Unit::Cpu);
  expect_unchanged({first, second, on_gpu, exp(x)});
}

struct RecognizeAttention : PassTest {
  Graph pass(const Graph& given) const override { return passes::recognize_attention(given); }

  static Value softmax(Value scores) {
    const Value powers = exp(scores - reduce(ReduceOp::Max, scores, {1}));
    return powers / reduce(ReduceOp::Sum, powers, {1});
  }

  Value queries = input({3, 8});
  Value keys = input({8, 5});
  Value values = input({5, 6});
};

TEST_F(RecognizeAttention, TakesTheScaleAndTheOpsOfAllItsParts) {
  begin_op(0);
  const Value scores = matmul(queries, keys) / 4;
  begin_op(1);
  const Value weights = softmax(scores);
  begin_op(2);
  EXPECT_EQ(after_pass({matmul(weights, values)}), R"(
%0 = input 0 : float32[3, 8]
%1 = input 1 : float32[8, 5]
%2 = view %1 at [i1, i0] : float32[5, 8]  # op 0, 1, 2
%3 = input 2 : float32[5, 6]
%4 = attention %0 %2 %3 scale 0.25 : float32[3, 6]  # op 0, 1, 2
return %4
)");
}

TEST_F(RecognizeAttention, AWhollyMaskedRowStillGivesNan) {
  const Value mask = input({3, 5});
  EXPECT_EQ(after_pass({matmul(softmax(matmul(queries, keys) + mask), values)}), R"(
%0 = input 3 : float32[3, 5]
%1 = reduce %0 max over [1] : float32[3, 1]
%2 = literal -inf : float32[3, 1]
%3 = equal %1 %2 : bool[3, 1]
%4 = view %3 at [i0, 0] : bool[3, 6]
%5 = literal nan : float32[3, 6]
%6 = input 0 : float32[3, 8]
%7 = input 1 : float32[8, 5]
%8 = view %7 at [i1, i0] : float32[5, 8]
%9 = input 2 : float32[5, 6]
%10 = attention %6 %8 %9 %0 scale 1 bias : float32[3, 6]
%11 = where %4 %5 %10 : float32[3, 6]
return %11
)");
}

TEST_F(RecognizeAttention, LeavesWeightsThatAreAnOutputToo) {
  const Value weights = softmax(matmul(queries, keys));
  expect_unchanged({matmul(weights, values), weights});
}

struct SinkViews : PassTest {
  Graph pass(const Graph& given) const override { return passes::sink_views(given); }
};

TEST_F(SinkViews, ElementwiseWorkMovesOntoItsProducer) {
  const Value product = exp(input({2, 3}));
  EXPECT_EQ(after_pass({abs(transpose(product, 0, 1))}), R"(
%0 = input 0 : float32[2, 3]
%1 = exp %0 : float32[2, 3]
%2 = abs %1 : float32[2, 3]
%3 = view %2 at [i1, i0] : float32[3, 2]
return %3
)");
}

TEST_F(SinkViews, LeavesASliceAndAViewOfAnInput) {
  const Value x = input({2, 3});
  const Value sliced = abs(slice(exp(x), 1, 0, 2));
  expect_unchanged({sliced, abs(transpose(x, 0, 1))});
}

struct FoldBatchNorms : PassTest {
  Graph pass(const Graph& given) const override {
    return passes::fold_batch_norms(given, settings);
  }

  Value scaled_layer(float scale) {
    const Value x = input({2, 4});
    const Value product = matmul(x, weight({4, 3}));
    return product * weight({3}, scale);
  }
};

TEST_F(FoldBatchNorms, TheScaleGoesIntoTheWeightsAtLoad) {
  const Value scaled = scaled_layer(2);
  EXPECT_EQ(after_pass({scaled + weight({3})}), R"(
%0 = input 0 : float32[2, 4]
%1 = constant : float32[4, 3]
%2 = constant : float32[3]
%3 = view %2 at [i1] : float32[1, 3], at load
%4 = view %3 at [0, i1] : float32[4, 3], at load
%5 = mul %1 %4 : float32[4, 3], at load
%6 = matmul %0 %5 : float32[2, 3]
%7 = constant : float32[3]
%8 = view %7 at [i1] : float32[1, 3], at load
%9 = view %8 at [0, i1] : float32[2, 3], at load
%10 = add %6 %9 : float32[2, 3]
return %10
)");
}

TEST_F(FoldBatchNorms, LeavesAScaleWithNoShift) { expect_unchanged({scaled_layer(2)}); }

TEST_F(FoldBatchNorms, LeavesAScaleThatHalfWeightsCouldNotHold) {
  settings.half_precision = true;
  const Value scaled = scaled_layer(1e-6F);
  expect_unchanged({scaled + weight({3})});
}

struct MergeSiblings : PassTest {
  Graph pass(const Graph& given) const override { return passes::merge_siblings(given, settings); }

  Value x = input({2, 4});
};

TEST_F(MergeSiblings, ProjectionsBecomeSlicesOfOneProduct) {
  const Value first = transpose(matmul(x, weight({4, 8})), 0, 1);
  const Value second = transpose(matmul(x, weight({4, 16})), 0, 1);
  EXPECT_EQ(after_pass({first, second}), R"(
%0 = input 0 : float32[2, 4]
%1 = constant : float32[4, 8]
%2 = view %1 at [i1, i0] : float32[8, 4], at load
%3 = constant : float32[4, 16]
%4 = view %3 at [i1, i0] : float32[16, 4], at load
%5 = concat %2 %4 along 0 : float32[24, 4], at load
%6 = view %5 at [i1, i0] : float32[4, 24], at load
%7 = matmul %0 %6 : float32[2, 24]
%8 = view %7 at [i0, i1] : float32[2, 8]
%9 = view %8 at [i1, i0] : float32[8, 2]
%10 = view %7 at [i0, i1 + 8] : float32[2, 16]
%11 = view %10 at [i1, i0] : float32[16, 2]
return %9 %11
)");
}

TEST_F(MergeSiblings, AGateIsInterleavedWithWhatItMultiplies) {
  const Value gate = matmul(x, weight({4, 8}));
  EXPECT_EQ(after_pass({gate * matmul(x, weight({4, 8}))}), R"(
%0 = input 0 : float32[2, 4]
%1 = constant : float32[4, 8]
%2 = view %1 at [i1, i0] : float32[8, 4], at load
%3 = view %2 at [i0, i2] : float32[8, 1, 4], at load
%4 = constant : float32[4, 8]
%5 = view %4 at [i1, i0] : float32[8, 4], at load
%6 = view %5 at [i0, i2] : float32[8, 1, 4], at load
%7 = concat %3 %6 along 1 : float32[8, 2, 4], at load
%8 = view %7 at [(i0 // 2), (i0 % 2), i1] : float32[16, 4], at load
%9 = view %8 at [i1, i0] : float32[4, 16], at load
%10 = matmul %0 %9 : float32[2, 16]
%11 = view %10 at [i0, 2*i1] : float32[2, 8]
%12 = view %10 at [i0, 2*i1 + 1] : float32[2, 8]
%13 = mul %11 %12 : float32[2, 8]
return %13
)");
}

TEST_F(MergeSiblings, LeavesProductsWithEpiloguesOfTheirOwn) {
  const Value first = exp(matmul(x, weight({4, 8})));
  expect_unchanged({first, abs(matmul(x, weight({4, 8})))});
}

}  // namespace
}  // namespace pumice
