// Each test starts from a node that is right, and breaks it in one way at a time.
#include <functional>

#include "graphs.h"

namespace pumice {
namespace {

struct Verify : GraphTest {
  void expect_refused(Value x, const std::function<void(Node&)>& damage, const std::string& why) {
    verify(graph, "the test");
    Graph broken = graph;
    damage(broken[x.id]);
    try {
      verify(broken, "a_pass");
      ADD_FAILURE() << "accepted, although " << why;
    } catch (const Error& error) {
      const std::string message = error.what();
      EXPECT_TRUE(message.starts_with(fmt::format("internal error: after a_pass, node {} ({}", x.id,
                                                  name_of(x.node().primitive))) &&
                  message.ends_with(why))
          << message;
    }
  }

  static std::function<void(Node&)> with_input(size_t position, Value other) {
    return [=](Node& node) { node.inputs.at(position) = other.id; };
  }
  static std::function<void(Node&)> with_shape(const Shape& shape) {
    return [=](Node& node) { node.type.shape = shape; };
  }
  static std::function<void(Node&)> with_primitive(const Primitive& primitive) {
    return [=](Node& node) { node.primitive = primitive; };
  }
  static void drop_last_input(Node& node) { node.inputs.pop_back(); }

  Value matrix = input({2, 3});
  Value square = input({3, 3});
  Value vector = input({3});
  Value integers = input({2, 3}, DType::Int32);
  IndirectMap by_row{{std::nullopt, Expr::index(1, 3)}};
};

TEST_F(Verify, AnyNode) {
  const Value x = transpose(matrix, 0, 1);
  expect_refused(x, with_input(0, x), "an input does not come before it");
  expect_refused(x, with_input(0, {&graph, kNoNode}), "an input does not come before it");
  expect_refused(x, with_input(0, integers), "it changes dtype");
}

TEST_F(Verify, AnOpenBranch) {
  graph.current_predicate = input({}, DType::Bool).id;
  EXPECT_THROW(verify(graph, "a_pass"), Error);
}

TEST_F(Verify, Map) {
  const Value x = matrix + matrix;
  expect_refused(x, with_input(1, square), "its inputs differ in shape");
  expect_refused(x, with_input(1, integers), "its inputs differ in dtype");
}

TEST_F(Verify, View) {
  const Value x = transpose(matrix, 0, 1);
  expect_refused(x, with_input(0, vector), "it has the wrong rank");
  expect_refused(x, with_shape({6}), "its inverse has the wrong rank");
}

TEST_F(Verify, Concat) {
  const Value x = concat({matrix, square}, 0);
  expect_refused(x, with_primitive(prim::Concat{2}), "it has no such axis");
  expect_refused(x, with_primitive(prim::Concat{1}), "its inputs differ beside its axis");
  expect_refused(x, with_input(1, vector), "its inputs differ beside its axis");
  expect_refused(x, with_input(1, integers), "its inputs differ beside its axis");
  expect_refused(x, with_input(1, matrix), "its inputs do not add up to it");
}

TEST_F(Verify, Reduce) {
  const Value x = reduce(ReduceOp::Sum, matrix, {1});
  for (const std::vector<int>& axes : {std::vector{1, 0}, {1, 1}, {2}, {-1}}) {
    expect_refused(x, with_primitive(prim::Reduce{ReduceOp::Sum, axes}),
                   "its axes do not ascend within its rank");
  }
  expect_refused(x, with_shape({2}), "it does not keep its axes with size 1");
}

TEST_F(Verify, Gather) {
  const Value x = gather(square, {2, 3}, by_row, {integers});
  expect_refused(x, with_input(0, vector), "its coordinates do not match its inputs");
  expect_refused(x, drop_last_input, "its coordinates do not match its inputs");
  expect_refused(x, with_shape({3, 3}), "its indices differ in shape");
}

TEST_F(Verify, Scatter) {
  const Value x = scatter(square, matrix, by_row, {integers});
  expect_refused(x, with_shape({2, 3}), "it differs from its base in shape");
  expect_refused(x, with_input(1, integers), "its updates differ in dtype");
  expect_refused(x, drop_last_input, "its coordinates do not match its inputs");
  expect_refused(x, with_input(1, square), "its indices differ in shape");
}

TEST_F(Verify, ScanAndSort) {
  expect_refused(scan(ReduceOp::Sum, matrix, 1), with_input(0, square), "it changes shape");
  expect_refused(argsort(matrix, 1, false), with_input(0, square), "it changes shape");
}

TEST_F(Verify, Search) {
  const Value x = search(matrix, matrix, false);
  expect_refused(x, drop_last_input, "it needs sequences and values of its own rank");
  expect_refused(x, with_input(1, integers), "its operands differ in dtype");
  expect_refused(x, with_input(1, square), "its operands do not match");
}

TEST_F(Verify, Matmul) {
  const Value x = matmul(matrix, square);
  expect_refused(x, with_input(1, vector), "it needs two matrices of its own rank");
  expect_refused(x, drop_last_input, "it needs two matrices of its own rank");
  expect_refused(x, with_input(1, matrix), "its operands do not match");
  expect_refused(x, with_shape({3, 3}), "its operands do not match");
}

TEST_F(Verify, Radix) {
  const Value counts = add_node(prim::Radix{}, {DType::Int32, {2, 256}}, {matrix});
  expect_refused(counts, with_shape({2, 512}), "its counts do not match");
  const Value items = add_node(prim::Radix{}, {DType::Int64, matrix.shape()}, {matrix, counts});
  expect_refused(items, with_input(1, matrix), "its counts do not match");
  expect_refused(items, with_shape({2, 2}), "its items do not match");
}

TEST_F(Verify, Attention) {
  const Value fills = input({2, 3}, DType::Bool);
  const Value reach = input({2, 1}, DType::Int32);
  const prim::Attention masked{.has_bias = true, .has_fills = true, .has_reach = true};
  const Value x =
      add_node(masked, matrix.type(), {matrix, square, square, matrix, fills, reach, reach});
  expect_refused(x, drop_last_input, "its inputs are not those that it names");
  expect_refused(x, with_input(2, matrix), "its factors do not match");
  expect_refused(x, with_input(3, square), "its bias does not match");
  expect_refused(x, with_input(4, matrix), "its fills do not match");
  expect_refused(x, with_input(5, integers), "its reach does not match");
  expect_refused(x, with_input(6, integers), "its reach does not match");

  const Value biased =
      add_node(prim::Attention{.has_bias = true}, matrix.type(), {matrix, square, square, matrix});
  expect_refused(biased, with_primitive(prim::Attention{.has_fills = true}),
                 "its inputs are not those that it names");
}

}  // namespace
}  // namespace pumice
