#include "backends/cpu/evaluate.h"

#include "graphs.h"

namespace pumice {
namespace {

using Evaluation = GraphTest;

TEST_F(Evaluation, AChainOfScattersCopiesItsBaseOnce) {
  const Value base = weight({4, 3}, 1);
  Value rows = base;
  for (int row = 1; row < 4; ++row)
    rows = scatter(rows, select(rows, 0, row - 1) * 2, {{Expr(row), Expr::index(0, 3)}}, {});
  cpu::Values values;
  std::vector<std::byte*> places;
  cpu::evaluate(graph, std::vector{rows.id, base.id}, {}, values, {},
                [&](NodeId id, const auto& job) {
                  job();
                  if (graph[id].is<prim::Scatter>()) places.push_back(values.at(id).data);
                });
  ASSERT_EQ(places.size(), 3);
  EXPECT_TRUE(places[0] == places[1] && places[1] == places[2]);
  EXPECT_EQ(values.at(rows.id).as<float>()[11], 8);
  EXPECT_EQ(values.at(base.id).as<float>()[11], 1);
}

}  // namespace
}  // namespace pumice
