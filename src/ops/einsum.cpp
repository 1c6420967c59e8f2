// Contractions over named axes, as batched matrix products.
#include <algorithm>
#include <map>

#include "ops/functions.h"
#include "ops/table.h"

namespace pumice::ops {
namespace {

// Letters name themselves. The axes under an ellipsis are negative, counted from its end.
using Labels = std::vector<int>;

struct Factor {
  Value value;
  Labels labels;
};

bool has(const Labels& labels, int label) { return std::ranges::count(labels, label) > 0; }

int axis_of(const Labels& labels, int label) {
  return static_cast<int>(std::ranges::find(labels, label) - labels.begin());
}

Labels parse_labels(std::string_view text, int hidden_axes) {
  Labels labels;
  while (!text.empty()) {
    const bool ellipsis = text.starts_with("...");
    if (ellipsis) labels = joined(labels, axis_range(-hidden_axes, 0));
    if (!ellipsis) labels.push_back(static_cast<unsigned char>(text[0]));
    text.remove_prefix(ellipsis ? 3 : 1);
  }
  return labels;
}

// Takes the diagonal where a label repeats. Axes of size 1 broadcast, so they are dropped.
Factor with_distinct_labels(Value x, const Labels& labels) {
  if (std::ssize(labels) != x.rank()) fail("its equation does not match the rank of an operand");
  Labels distinct;
  Shape shape;
  Coordinates source;
  const Coordinates axes = axes_of(x.shape());
  IndexMap inverse;
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (x.shape(axis) == 1) {
      source.emplace_back(0);
      continue;
    }
    if (!has(distinct, labels[axis])) {
      distinct.push_back(labels[axis]);
      shape.push_back(x.shape(axis));
      inverse.coordinates.push_back(axes[axis]);
    }
    const int own = axis_of(distinct, labels[axis]);
    require_equal(*x.graph, shape[own], x.shape(axis), "the sizes of a repeated label");
    source.push_back(Expr::index(own, shape[own]));
    inverse.valid = inverse.valid * equal(inverse.coordinates[own], axes[axis]);
  }
  return {
      product(shape) == x.type().size() ? reshape(x, shape) : view(x, shape, {{source}, inverse}),
      distinct};
}

Factor sum_all_but(const Factor& factor, const Labels& needed) {
  Labels kept;
  std::vector<int> axes;
  for (int axis = 0; axis < factor.value.rank(); ++axis) {
    const int label = factor.labels[axis];
    has(needed, label) ? kept.push_back(label) : axes.push_back(axis);
  }
  if (axes.empty()) return factor;
  const DType dtype = factor.value.dtype();
  const Value total = sum(is_floating(dtype) ? widen(factor.value) : factor.value, axes);
  return {squeeze(cast(total, dtype), axes), kept};
}

Value arranged(const Factor& factor, const Labels& labels) {
  std::vector<int> order;
  for (const int label : labels) order.push_back(axis_of(factor.labels, label));
  return permute(factor.value, order);
}

Shape sizes_of(const Factor& factor, const Labels& labels) {
  Shape shape;
  for (const int label : labels) shape.push_back(factor.value.shape(axis_of(factor.labels, label)));
  return shape;
}

Factor contract(Factor a, Factor b, const Labels& needed) {
  a = sum_all_but(a, joined(needed, b.labels));
  b = sum_all_but(b, joined(needed, a.labels));
  Labels batch;
  Labels rows;
  Labels inner;
  for (const int label : a.labels) {
    (!has(b.labels, label) ? rows : has(needed, label) ? batch : inner).push_back(label);
  }
  Labels columns = b.labels;
  std::erase_if(columns, [&](int label) { return has(a.labels, label); });
  const auto as_matrices = [&](const Factor& factor, const Labels& first, const Labels& second) {
    const Shape matrix{product(sizes_of(factor, first)), product(sizes_of(factor, second))};
    return reshape(arranged(factor, joined(batch, first, second)),
                   joined(sizes_of(factor, batch), matrix));
  };
  const Value left = as_matrices(a, rows, inner);
  const Value right = as_matrices(b, inner, columns);
  const Value result = inner.empty() ? left * right : matmul(left, right);
  return {reshape(result, joined(sizes_of(a, batch), sizes_of(a, rows), sizes_of(b, columns))),
          joined(batch, rows, columns)};
}

Value contract_all(const std::vector<Factor>& operands, const Labels& output) {
  DType dtype = DType::Bool;
  for (const Factor& operand : operands) dtype = promote(dtype, operand.value.dtype());
  std::vector<Factor> factors;
  for (const Factor& operand : operands) {
    factors.push_back(with_distinct_labels(cast(operand.value, dtype), operand.labels));
  }
  Factor result = factors.at(0);
  for (size_t i = 1; i < factors.size(); ++i) {
    Labels needed = output;
    for (size_t later = i + 1; later < factors.size(); ++later) {
      needed = joined(needed, factors[later].labels);
    }
    result = contract(result, factors[i], needed);
  }
  result = sum_all_but(result, output);
  for (const int label : output) {
    if (has(result.labels, label)) continue;
    result = {unsqueeze(result.value, 0), joined(Labels{label}, result.labels)};
  }
  return arranged(result, output);
}

Value einsum(std::string equation, const Values& tensors) {
  std::erase(equation, ' ');
  const size_t arrow = equation.find("->");
  const std::string inputs = equation.substr(0, arrow) + ',';
  if (std::ranges::count(inputs, ',') != std::ssize(tensors)) {
    fail("its equation must have one term for each operand");
  }
  std::vector<Factor> operands;
  std::map<int, int> uses;
  int most_hidden = 0;
  size_t start = 0;
  for (const Value tensor : tensors) {
    const std::string term = inputs.substr(start, inputs.find(',', start) - start);
    start += term.size() + 1;
    const int hidden = tensor.rank() - static_cast<int>(parse_labels(term, 0).size());
    most_hidden = std::max(most_hidden, hidden);
    operands.push_back({tensor, parse_labels(term, hidden)});
    for (const int label : operands.back().labels) ++uses[label];
  }
  Labels output;
  for (const auto& [label, count] : uses) {
    if (label < 0 || count == 1) output.push_back(label);
  }
  if (arrow != std::string::npos) output = parse_labels(equation.substr(arrow + 2), most_hidden);
  const Value result = contract_all(operands, output);
  // PyTorch gives a view of a lone operand, unless it sums, if only over a size of 1.
  const bool is_view = result.graph->base_of(result.id) == result.graph->base_of(tensors[0].id);
  return is_view && output.size() < uses.size() ? copy(result) : result;
}

Value tensordot(Value a, Value b, const std::vector<int>& of_a, const std::vector<int>& of_b) {
  if (of_a.size() != of_b.size()) fail("it needs as many axes of one operand as of the other");
  Labels left = all_axes(a);
  Labels right = axis_range(a.rank(), a.rank() + b.rank());
  for (size_t i = 0; i < of_a.size(); ++i) right[of_b[i]] = of_a[i];
  Labels output = joined(left, right);
  std::erase_if(output, [&](int label) { return has(of_a, label); });
  return contract_all({{a, left}, {b, right}}, output);
}

// What `bilinear` decomposes to. Each operand lists the axes that it lacks.
Value trilinear(const Call& call) {
  const int rank = call.tensor("i1").rank() + static_cast<int>(call.integers("expand1").size());
  const auto all_but = [&](const std::string& name) {
    const Labels absent = call.axes(name, rank);
    Labels labels = axis_range(0, rank);
    std::erase_if(labels, [&](int label) { return has(absent, label); });
    return labels;
  };
  std::vector<Factor> factors;
  for (const std::string number : {"1", "2", "3"}) {
    factors.push_back({call.tensor("i" + number), all_but("expand" + number)});
  }
  return contract_all(factors, all_but("sumdim"));
}

}  // namespace

void define_einsum(Table& table) {
  using C = const Call&;
  table.define("_trilinear", "i1 i2 i3 expand1 expand2 expand3 sumdim unroll_dim=1", trilinear);
  table.define(
      "einsum", "equation tensors path=None",
      [](C call) { return einsum(call.text("equation"), call.tensors("tensors")); },
      Aliasing::WithList);
  table.define("tensordot", "self other dims_self dims_other", [](C call) {
    const Value a = call.tensor("self");
    const Value b = call.tensor("other");
    return tensordot(a, b, call.axes("dims_self", a.rank()), call.axes("dims_other", b.rank()));
  });
  table.define("inner", "self other", [](C call) {
    const Value a = call.tensor("self");
    const Value b = call.tensor("other");
    if (a.rank() == 0 || b.rank() == 0) return tensordot(a, b, {}, {});
    return tensordot(a, b, {a.rank() - 1}, {b.rank() - 1});
  });
  table.define("outer ger", "self vec2",
               [](C call) { return einsum("i,j", {call.tensor("self"), call.tensor("vec2")}); });
  table.define("bilinear", "input1 input2 weight bias=None", [](C call) {
    const Value result =
        einsum("...i,oij,...j->...o",
               {call.tensor("input1"), call.tensor("weight"), call.tensor("input2")});
    return call.given("bias") ? result + call.operand("bias", result.dtype()) : result;
  });
}

}  // namespace pumice::ops
