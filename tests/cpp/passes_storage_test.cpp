// The passes that decide where and how values are stored.
#include "passes.h"

namespace pumice {
namespace {

struct PackWeights : PassTest {
  Graph pass(const Graph& given) const override {
    return passes::pack_weights(given, profile, settings);
  }
};

TEST_F(PackWeights, WeightsLieAlongAPaddedDepth) {
  const Value x = input({2, 5});
  EXPECT_EQ(after_pass({matmul(x, weight({5, 3}))}), R"(
%0 = input 0 : float32[2, 5]
%1 = view %0 at [i0, i1] if (i1 + -5 < 0) else 0 : float32[2, 8]
%2 = constant : float32[5, 3]
%3 = view %2 at [i1, i0] : float32[3, 5], at load
%4 = view %3 at [i0, i1] if (i1 + -5 < 0) else 0 : float32[3, 8], at load
%5 = cast %4 : float32[3, 8], at load
%6 = view %5 at [i1, i0] : float32[8, 3], at load
%7 = matmul %1 %6 : float32[2, 3]
return %7
)");
}

TEST_F(PackWeights, ForMatrixRegistersColumnsLieInPairs) {
  settings.half_precision = true;
  const Value x = input({2, 64});
  EXPECT_EQ(after_pass({matmul(x, weight({64, 6}))}), R"(
%0 = input 0 : float32[2, 64]
%1 = constant : float32[64, 6]
%2 = view %1 at [i1, i0] : float32[6, 64], at load
%3 = view %2 at [2*i0 + i1, 32*i2 + i3] : float32[3, 2, 2, 32], at load
%4 = view %3 at [i0, i2, i1, i3] : float32[3, 2, 2, 32], at load
%5 = cast %4 : float32[3, 2, 2, 32], at load
%6 = view %5 at [i0, i2, i1, i3] : float32[3, 2, 2, 32], at load
%7 = view %6 at [(i0 // 2), (i0 % 2), (i1 // 32), (i1 % 32)] : float32[6, 64], at load
%8 = view %7 at [i1, i0] : float32[64, 6], at load
%9 = matmul %0 %8 : float32[2, 6]
return %9
)");
}

TEST_F(PackWeights, LeavesAProductOfActivations) {
  const Value x = input({5, 5});
  expect_unchanged({matmul(x, x)});
}

struct PlaceState : PassTest {
  Graph pass(const Graph& given) const override { return passes::place_state(given); }
};

TEST_F(PlaceState, StateThatTheGpuWritesLivesThere) {
  const Value total = state({4});
  graph.states[0].next = (total + input({4})).id;
  EXPECT_EQ(after_pass({}), R"(
%0 = state 0 : float32[4]
%1 = input 0 : float32[4]
%2 = add %0 %1 : float32[4]
%3 = cast %2 : float32[4]
state 0 = %3, on the gpu
return
)");
}

TEST_F(PlaceState, StateThatTheGpuReadsLivesThereThoughTheCpuWritesIt) {
  const Value total = state({4});
  const Value read = exp(total);
  begin_op(1, Unit::Cpu);
  graph.states[0].next = abs(total).id;
  EXPECT_EQ(after_pass({read}), R"(
%0 = state 0 : float32[4]
%1 = exp %0 : float32[4]
%2 = abs %0 : float32[4], cpu  # op 1
%3 = cast %2 : float32[4]
state 0 = %3, on the gpu
return %1
)");
}

TEST_F(PlaceState, LeavesStateThatOnlyTheCpuTouches) {
  const Value total = state({4});
  begin_op(0, Unit::Cpu);
  graph.states[0].next = abs(total).id;
  expect_unchanged({});
}

struct ChooseHalfStorage : PassTest {
  ChooseHalfStorage() { settings.half_precision = true; }
  Graph pass(const Graph& given) const override {
    return passes::choose_half_storage(given, profile, settings);
  }

  Value x = input({8, 8});
};

TEST_F(ChooseHalfStorage, WhatOnlyProductsReadIsStoredAsHalves) {
  const Value hidden = abs(matmul(x, weight({8, 8})));
  EXPECT_EQ(after_pass({matmul(hidden, weight({8, 8}))}), R"(
%0 = input 0 : float32[8, 8], stored as half
%1 = constant : float32[8, 8], stored as half
%2 = matmul %0 %1 : float32[8, 8], stored as half, multiplies halves
%3 = abs %2 : float32[8, 8], stored as half
%4 = constant : float32[8, 8], stored as half
%5 = matmul %3 %4 : float32[8, 8], multiplies halves
return %5
)");
}

TEST_F(ChooseHalfStorage, AnOperandThatIsAnOutputTooGetsACopy) {
  const Value powers = exp(x);
  EXPECT_EQ(after_pass({matmul(powers, weight({8, 8})), powers}), R"(
%0 = input 0 : float32[8, 8]
%1 = exp %0 : float32[8, 8], half copy
%2 = constant : float32[8, 8], stored as half
%3 = matmul %1 %2 : float32[8, 8], multiplies halves
return %3 %1
)");
}

TEST_F(ChooseHalfStorage, LeavesAProductThatKeepsFloat32) {
  settings.float32_ops = {0};
  begin_op(0);
  expect_unchanged({matmul(x, weight({8, 8}))});
}

}  // namespace
}  // namespace pumice
