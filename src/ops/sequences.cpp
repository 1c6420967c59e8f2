// The ops that apply a graph to each slice of a tensor: in turn, or to all at once where they can.
#include <algorithm>

#include "ops/functions.h"
#include "ops/lowerer.h"
#include "ops/repeat.h"

namespace pumice::ops {
namespace {

// Has the type of a slice of `x` along its first axis, and no value.
Value slice_to_come(Value x) {
  if (x.rank() == 0) fail("what it goes through must have an axis");
  return add_node(prim::Missing{0}, {x.dtype(), part(x.shape(), 1, x.rank())}, {x});
}

// People use `map` to save memory, and a step this large fills the GPU by itself.
bool is_small_enough_to_batch(const Graph& body, const Expr& count) {
  constexpr int64_t kLargeStep = 1 << 20;
  constexpr int64_t kMostElements = 1 << 26;
  int64_t largest = 1;
  for (NodeId id = 0; id < body.size(); ++id) {
    if (body[id].computes()) largest = std::max(largest, body[id].type.size().hint());
  }
  return largest < kLargeStep && largest * count.hint() <= kMostElements;
}

}  // namespace

Values Lowerer::scan_slices(const SourceOp& op, const Bound::List& carried,
                            const Bound::List& sliced, const Bound::List& others) {
  if (sliced.empty()) fail("it needs a tensor to go through");
  Values sequences;
  Bound::List operands = carried;
  for (const Bound& each : sliced) {
    operands.push_back({slice_to_come(sequences.emplace_back(tensor_of(each)))});
    require_equal(graph(), sequences[0].shape(0), sequences.back().shape(0),
                  "the lengths of what it goes through");
  }
  Body body = lower_body(
      joined(operands, others), operands.size(), [&](Lowerer& inner, const Bound::List& given) {
        const Values results = inner.call_pure_graph(op, 0, given);
        return joined(Values{full(inner.graph(), {}, 1.0, DType::Bool)}, results);
      });
  std::ranges::copy(sequences, body.operands.begin() + std::ssize(carried));
  const Expr length = sequences[0].shape(0);
  if (carried.empty() && can_batch(*body.graph) && is_small_enough_to_batch(*body.graph, length)) {
    const Values results = run_batched(*body.graph, body.operands, sequences.size(), length);
    return part(results, 1, static_cast<int>(results.size()));
  }
  return repeat_body(body, full(graph(), {}, 1.0, DType::Bool), static_cast<int>(carried.size()),
                     static_cast<int>(sliced.size()));
}

// scan(body, carried, sliced, others).
void Lowerer::lower_scan(const SourceOp& op, const std::vector<Bound>& arguments, Scope& scope) {
  set_results(op,
              scan_slices(op, list_at(arguments, 1), list_at(arguments, 2), list_at(arguments, 3)),
              scope);
}

// map_impl(body, sliced, others).
void Lowerer::lower_map(const SourceOp& op, const std::vector<Bound>& arguments, Scope& scope) {
  set_results(op, scan_slices(op, {}, list_at(arguments, 1), list_at(arguments, 2)), scope);
}

// associative_scan(combine, sequences, others). In each round an element takes in the one that is
// `distance` before it, so that it then stands for twice as many.
void Lowerer::lower_associative_scan(const SourceOp& op, const std::vector<Bound>& arguments,
                                     Scope& scope) {
  constexpr int64_t kLongestInLine = 1 << 20;
  Values sequences;
  Bound::List slices;
  for (const Bound& each : list_at(arguments, 1))
    slices.push_back({slice_to_come(sequences.emplace_back(tensor_of(each)))});
  const int count = static_cast<int>(sequences.size());
  const Expr length = sequences.at(0).shape(0);
  const Body body = lower_body(joined(slices, slices, list_at(arguments, 2)), 2 * slices.size(),
                               [&](Lowerer& inner, const Bound::List& given) {
                                 return inner.call_pure_graph(op, 0, given);
                               });
  if (!can_batch(*body.graph) || std::ssize(body.graph->outputs) != count)
    fail(
        "its function must give one result for each sequence, with no loop, random op or size from "
        "data");
  const Values others = part(body.operands, 2 * count, static_cast<int>(body.operands.size()));

  const auto round = [&](const Values& now, const Values& rest, Value distance) {
    const Value own = count_up(*distance.graph, length, DType::Int64);
    Values earlier;
    for (const Value x : now) earlier.push_back(take(x, 0, maximum(own - distance, 0)));
    Values next = run_batched(*body.graph, joined(earlier, now, rest), 2 * now.size(), length);
    for (int i = 0; i < count; ++i) {
      if (next[i].type() != now[i].type()) fail("its function must keep shapes and dtypes");
      next[i] = where(along(own >= distance, 0, now[i].rank()), next[i], now[i]);
    }
    return next;
  };
  const auto number = [&](int64_t value) { return full(graph(), {}, value, DType::Int64); };
  // Rounds in line serve the example's length and a good deal more. The host repeats any others.
  const int64_t covered =
      std::min(length.max(), length.max() <= kLongestInLine ? length.max() : 4 * length.hint());
  int64_t distance = 1;
  for (; distance < covered; distance *= 2) sequences = round(sequences, others, number(distance));
  if (distance < length.max()) {
    const Value is_longer = iota(graph(), {}, less(distance, length), DType::Bool);
    sequences = repeat_while(
        is_longer, joined(sequences, Values{number(distance)}), others, [&](const Values& own) {
          const Value next = own[count] * 2;
          return joined(Values{next < size_like(next, length)},
                        round(part(own, 0, count),
                              part(own, count + 1, static_cast<int>(own.size())), own[count]),
                        Values{next});
        });
  }
  set_results(op, sequences, scope);
}

// A plain export keeps `torch.vmap` as steps that open a batch, enter it, leave it and close it.
// The ops in between are lowered for one slice.
void Lowerer::lower_vmap_step(const SourceOp& op, const std::vector<Bound>& arguments,
                              Scope& scope) {
  Call::Arguments named;
  constexpr std::array kNames{"first", "second", "third", "fourth"};
  for (size_t i = 0; i < std::min(arguments.size(), kNames.size()); ++i)
    named.emplace_back(kNames[i], arguments[i]);
  const Call call(graph(), named);
  const auto batch_at = [&](std::string_view level) -> Batcher& {
    return batches_.at(call.integer(level) - 1);
  };
  if (op.target.ends_with("._vmap_increment_nesting")) {
    batches_.emplace_back(graph(), graph(), call.size("first"), call.text("second") == "different");
  } else if (op.target.ends_with("._vmap_decrement_nesting") && !batches_.empty()) {
    Batcher closed = std::move(batches_.back());
    batches_.pop_back();
    closed.close();
  } else if (op.target.ends_with("._add_batch_dim")) {
    const Value x = tensor_of(call["first"]);
    const Value stacked =
        move_axis(x, call.axis("second", x.rank() - (call["first"].as<Complex>() ? 1 : 0)), 0);
    const Value one = slice_to_come(stacked);
    batch_at("third").bind(one.id, stacked, true);
    set_results(op, {one}, scope);
    const int position = graph().current_origin.ops.at(0);
    failures_[position] = "torch.vmap writes to its operand, or has an op that cannot be batched";
    possible_views_[handle_of({Reference{op.outputs.at(0)}}, scope)] = position;
  } else if (op.target.ends_with("._remove_batch_dim")) {
    const Value stacked = batch_at("second").stacked(tensor_of(call["first"]).id);
    set_results(
        op,
        {move_axis(stacked, 0,
                   call.axis("fourth", stacked.rank() - (call["first"].as<Complex>() ? 1 : 0)))},
        scope);
  } else if (!op.target.ends_with(".lazy_load_decompositions")) {
    fail("Pumice does not have this operator");
  }
}

}  // namespace pumice::ops
