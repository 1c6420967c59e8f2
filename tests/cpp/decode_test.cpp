// The Decode primitive on graphs that no option makes: at other ranks, and before the passes.
#include "ir/decode.h"

#include <gtest/gtest.h>

#include "backends/cpu/blocks.h"
#include "backends/cpu/evaluate.h"
#include "compiler/passes/decoded_ranges.h"
#include "compiler/passes/pipeline.h"
#include "compiler/schedule/schedule.h"
#include "ir/encode.h"
#include "ir/weight_formats.h"
#include "kernels/glsl/shader.h"
#include "kernels/template.h"

namespace pumice {
namespace {

constexpr int kCodedGroup = 16;

WeightFormat counting_format(int bits) {
  return step_and_base_format(bits, kCodedGroup, DType::BFloat16);
}

// Counting through all rows, weight `i` has the code `i * 7`, and group `g` the step `g + 1` and
// the base `-g`.
Value counting_weights(Graph& graph, const Shape& shape, int bits, bool stays_coded = true) {
  const WeightFormat format = counting_format(bits);
  const Array codes = Array::allocate(DType::UInt8, evaluate(shape, {}));
  for (int i = 0; i < codes.size(); ++i) codes.as<uint8_t>()[i] = i * 7 % (1 << bits);
  const std::vector<TensorType> types = coded_types(format, shape);
  const Array scales = Array::allocate(DType::Float32, evaluate(types.back().shape, {}));
  for (int64_t group = 0; group < scales.size() / 2; ++group) {
    scales.as<float>()[2 * group] = static_cast<float>(group + 1);
    scales.as<float>()[2 * group + 1] = static_cast<float>(-group);
  }
  Values planes = pack_codes(constant(graph, codes), format, 0);
  planes.push_back(constant(graph, cpu::dense(scales, DType::BFloat16)));
  return decode({format, stays_coded}, planes, {DType::Float32, shape});
}

Value times_coded(Value x, const Shape& shape, int bits) {
  const Value weights = counting_weights(*x.graph, shape, bits, false);
  return matmul(x, transpose(weights, weights.rank() - 2, weights.rank() - 1));
}

TEST(Decode, GivesCodeTimesStepPlusBaseAtAnyRank) {
  for (const Shape& shape : {Shape{48}, Shape{3, 32}, Shape{2, 3, 32}, Shape{2, 1, 2, 16}}) {
    for (const int bits : {4, 5, 6, 8}) {
      Graph graph;
      const Value weights = counting_weights(graph, shape, bits, false);
      verify(graph, "the test");
      ASSERT_TRUE(weights.node().is_constant);
      const Array values = cpu::dense(cpu::evaluate_constant(graph, weights.id), DType::Float32);
      ASSERT_EQ(values.shape, evaluate(shape, {}));
      for (int i = 0; i < values.size(); ++i) {
        const int group = i / kCodedGroup;
        ASSERT_EQ(values.as<float>()[i], i * 7 % (1 << bits) * (group + 1) - group) << i;
      }
    }
  }
}

TEST(Decode, PrintsItsFormat) {
  Graph graph;
  graph.outputs = {counting_weights(graph, {3, 32}, 4).id};
  EXPECT_NE(to_string(graph).find("int4 in groups of 16 stays coded : float32[3, 32]\n"),
            std::string::npos)
      << to_string(graph);
}

TEST(Decode, IsVerifiedAgainstItsFormat) {
  const auto expect_fault = [](std::string_view fault, const std::function<void(Node&)>& spoil) {
    Graph graph;
    spoil(graph[counting_weights(graph, {3, 32}, 4).id]);
    try {
      verify(graph, "the test");
      ADD_FAILURE() << fault;
    } catch (const Error& error) {
      EXPECT_TRUE(std::string_view(error.what()).ends_with(fault)) << error.what();
    }
  };
  const auto format = [](Node& node) -> auto& {
    return std::get<prim::Decode>(node.primitive).format;
  };
  expect_fault("there is no such format", [&](Node& node) { format(node).code_bits = 16; });
  expect_fault("its codes do not match its format",
               [&](Node& node) { format(node).code_bits = 8; });
  expect_fault("its scales do not match its format",
               [&](Node& node) { format(node).group_size = 8; });
  expect_fault("it needs codes and scales", [](Node& node) { node.inputs.pop_back(); });
  expect_fault("it must give rows of floats", [](Node& node) { node.type.dtype = DType::Int32; });
}

// Two products of one input, whose results are read through views, are what merge_siblings joins.
TEST(Decode, SurvivesEveryPassAndItsCodesAreMultiplied) {
  const DeviceProfile profile = load_target("nvidia-hopper");
  for (const Shape& batch : {Shape{}, Shape{3}}) {
    for (const int bits : {4, 5, 6, 8}) {
      SCOPED_TRACE(fmt::format("{} bits, batch {}", bits, to_string(batch)));
      Graph graph;
      const Value x{&graph,
                    graph.add(prim::Input{0}, {DType::Float32, joined(batch, Shape{1, 64})}, {})};
      int64_t coded_bytes = 0;
      for (const int columns : {32, 64}) {
        const Shape shape = joined(batch, Shape{columns, 64});
        const Value y = times_coded(x, shape, bits);
        graph.outputs.push_back(reshape(y, {y.type().size()}).id);
        for (const TensorType& type : coded_types(counting_format(bits), shape))
          coded_bytes += round_up(type.nbytes().offset(), buffer_alignment(profile));
      }
      const Schedule schedule =
          make_schedule(passes::optimize_for_gpu(graph, profile, {}, {}), profile, {}, {});
      EXPECT_LE(total_of(schedule.weight_allocations), coded_bytes);
      std::vector<Kernel> products = schedule.kernels;
      std::erase_if(products, [](const Kernel& kernel) { return kernel.anchor == kNoNode; });
      ASSERT_EQ(products.size(), batch.empty() ? 1 : 2);
      for (const Kernel& kernel : products) {
        const Tile tile = kernel.kind->tiles(problem_of(kernel, {}), profile).front();
        const Shader shader = generate_shader(kernel, tile, schedule.buffers, profile, {});
        EXPECT_NE(shader.source.find(fmt::format("#define CODE_BITS {}\n", bits == 4 ? 4 : 8)),
                  std::string::npos);
      }
    }
  }
}

TEST(Decode, OnlyItsScalesAreCheckedAgainstHalfPrecision) {
  Graph graph;
  // The last of 256 groups reaches 255 * 256 - 255, and the last of 512 twice that.
  const Value small = counting_weights(graph, {256, kCodedGroup}, 8);
  const Value large = counting_weights(graph, {512, kCodedGroup}, 8);
  const Value lookalike = copy(large.input(1));
  const passes::DecodedRanges ranges(graph, {.half_precision = true});
  cpu::LoadCache cache;
  const auto fit = [&](Value x) {
    return ranges.fit_half(x.id, cpu::evaluate_constant(graph, x.id), cache);
  };
  EXPECT_TRUE(fit(small.input(1)));
  EXPECT_FALSE(fit(large.input(1)));
  EXPECT_TRUE(fit(large.input(0)));
  EXPECT_TRUE(fit(lookalike));
}

}  // namespace
}  // namespace pumice
