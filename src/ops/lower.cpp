#include "ops/lower.h"

#include <algorithm>
#include <numeric>
#include <set>

#include "ops/aliases.h"
#include "ops/table.h"

namespace pumice::ops {
namespace {

using Slot = std::variant<Aliases::Handle, Scalar>;

struct Scope {
  const SourceGraph& graph;
  std::unordered_map<std::string, Slot> slots;
  bool autocast = false;

  const TracedTensor* traced(const std::string& name) const {
    const auto found = graph.tensors.find(name);
    return found == graph.tensors.end() ? nullptr : &found->second;
  }
  const Slot& slot(const std::string& name) const {
    if (!slots.contains(name)) fail("the value {} is used before it is defined", name);
    return slots.at(name);
  }
};

void collect_tensors(const Bound& argument, Values& tensors) {
  if (const auto* tensor = argument.as<Value>()) tensors.push_back(*tensor);
  if (const auto* items = argument.as<Bound::List>()) {
    for (const Bound& item : *items) collect_tensors(item, tensors);
  }
}

// Whether PyTorch made `result` without copying: its strides then address the source's elements.
bool shares_memory(Value source, const TracedTensor* before, Value result,
                   const TracedTensor* after, const Sizes& example) {
  if (!before || !after || std::ssize(before->strides) != source.rank() ||
      std::ssize(after->strides) != result.rank()) {
    return true;
  }
  Coordinates position = axes_of(result.shape());
  Expr difference = 0;
  for (int axis = 0; axis < result.rank(); ++axis) {
    difference = difference - position[axis] * after->strides[axis];
  }
  for (; result.id != source.id; result = result.input(0)) {
    if (!result.node().is<prim::View>()) return false;
    position = at(result.node().as<prim::View>()->source.coordinates, position);
  }
  for (int axis = 0; axis < source.rank(); ++axis) {
    difference = difference + position[axis] * before->strides[axis];
  }
  return rejoin_digits(difference.with_sizes(example)) == 0;
}

class Lowerer {
 public:
  Lowerer(const SourceProgram& program, const std::set<const std::byte*>& stateful)
      : program_(program), example_(program.example_sizes()), scope_{program.graph} {
    graph().requirements = program.requirements;
    graph().first_measured_symbol = static_cast<int>(example_.size());
    for (const UserInput& input : program.inputs) {
      const int position = static_cast<int>(inputs_.size());
      inputs_.push_back(
          aliases_.fresh({&graph(), graph().add(prim::Input{position}, input.type, {})}));
      scope_.slots[input.name] = inputs_.back();
    }
    for (const std::string& name : program.graph.inputs) {
      if (!program.payloads.contains(name)) continue;
      const Array& array = program.payloads.at(name);
      scope_.slots[name] = bind_payload(array, stateful.contains(array.data));
    }
  }

  void run() {
    run(scope_);
    graph().current_origin = {};
    for (size_t i = 0; i < program_.graph.outputs.size(); ++i) {
      const Argument& output = program_.graph.outputs[i];
      if (!program_.output_targets[i].empty() || !output.as<Reference>()) continue;
      graph().outputs.push_back(tensor_of(resolve(output, scope_)).id);
    }
    write_back_mutations();
    for (int position = 0; position < std::ssize(inputs_); ++position) {
      if (!aliases_.was_written(inputs_[position])) continue;
      result_.mutated_inputs.push_back(position);
      graph().outputs.push_back(aliases_.read(inputs_[position]).id);
    }
    for (size_t i = 0; i < states_.size(); ++i)
      graph().states[i].next = aliases_.read(states_[i]).id;
  }

  std::set<const std::byte*> written_payloads() const {
    std::set<const std::byte*> written;
    for (const auto& [data, payload] : payloads_) {
      if (aliases_.was_written(payload.second)) written.insert(data);
    }
    return written;
  }

  Lowered finish() && {
    const std::vector<bool> live = graph().live();
    for (NodeId id = 0; id < graph().size(); ++id) {
      if (!live[id] || !graph()[id].is<prim::Missing>()) continue;
      const int op = graph()[id].origin.ops.at(0);
      result_.unsupported[op] = failures_.at(op);
    }
    graph().descendants.resize(graph().size());
    std::iota(graph().descendants.begin(), graph().descendants.end(), 0);
    verify(graph());
    return std::move(result_);
  }

 private:
  using GraphPointer = std::shared_ptr<const SourceGraph>;

  // For the body of a loop, which is a graph of its own.
  explicit Lowerer(const SourceProgram& program)
      : program_(program), example_(program.example_sizes()), scope_{program.graph} {
    graph().first_measured_symbol = static_cast<int>(example_.size());
  }

  Graph& graph() { return result_.graph; }

  Aliases::Handle bind_payload(const Array& array, bool is_state) {
    for (auto [tied, end] = payloads_.equal_range(array.data); tied != end; ++tied) {
      if (tied->second.first == array) return tied->second.second;
    }
    Value value = constant(graph(), array);
    if (is_state) {
      value.id = graph().add(prim::State{static_cast<int>(states_.size())}, value.type(), {});
      graph().states.push_back({array});
    }
    const Aliases::Handle handle = aliases_.fresh(value);
    if (is_state) states_.push_back(handle);
    payloads_.emplace(array.data, std::pair{array, handle});
    return handle;
  }

  void write_back_mutations() {
    std::vector<std::pair<Aliases::Handle, Value>> writes;
    for (size_t i = 0; i < program_.graph.outputs.size(); ++i) {
      if (program_.output_targets[i].empty()) continue;
      writes.emplace_back(handle_of({Reference{program_.output_targets[i]}}, scope_),
                          tensor_of(resolve(program_.graph.outputs[i], scope_)));
    }
    for (const auto& [target, value] : writes) aliases_.write(target, value);
  }

  Value tensor_of(const Bound& value) {
    if (const auto* scalar = value.as<Scalar>()) return value_of(graph(), value, scalar->dtype);
    if (value.as<int64_t>()) return value_of(graph(), value, DType::Int64);
    if (!value.as<Value>()) fail("an output is neither a tensor nor a number");
    return *value.as<Value>();
  }

  static Aliases::Handle handle_of(const Argument& argument, const Scope& scope) {
    const auto* reference = argument.as<Reference>();
    const auto* handle =
        reference ? std::get_if<Aliases::Handle>(&scope.slot(reference->name)) : nullptr;
    if (!handle) fail("its first argument must be a tensor");
    return *handle;
  }

  Bound resolve(const Argument& argument, const Scope& scope) {
    if (const auto* reference = argument.as<Reference>()) {
      const Slot& slot = scope.slot(reference->name);
      if (const auto* scalar = std::get_if<Scalar>(&slot)) return {*scalar};
      return {aliases_.read(std::get<Aliases::Handle>(slot)), scope.traced(reference->name)};
    }
    if (const auto* items = argument.as<Argument::List>()) {
      Bound::List list;
      for (const Argument& item : *items) list.push_back(resolve(item, scope));
      return {std::move(list)};
    }
    return std::visit(
        []<typename T>(const T& value) -> Bound {
          if constexpr (std::is_constructible_v<decltype(Bound::value), std::in_place_type_t<T>,
                                                T>) {
            return {value};
          } else {
            return {Opaque{"graph"}};
          }
        },
        argument.value);
  }

  void run(Scope& scope) {
    for (const int position : scope.graph.ops) {
      const SourceOp& op = program_.ops[position];
      graph().current_origin = {{position}};
      if (op.target.starts_with("higher_order.wrap_with_")) {
        inline_wrapper(op, scope);
        continue;
      }
      std::vector<Bound> arguments;
      for (const NamedArgument& given : op.arguments) {
        arguments.push_back(resolve(given.argument, scope));
      }
      const size_t requirements = graph().requirements.size();
      try {
        if (op.target == "higher_order.cond") {
          lower_branches(op, arguments, scope);
        } else if (op.target == "higher_order.while_loop") {
          lower_loop(op, arguments, scope);
        } else {
          lower_op(op, arguments, scope);
        }
        for (size_t i = requirements; i < graph().requirements.size(); ++i) {
          graph().requirements[i].description += " at " + describe(op);
        }
      } catch (const Error& error) {
        graph().current_origin = {{position}};
        graph().requirements.resize(requirements);
        stand_in(position, arguments, error.what(), scope);
      }
    }
  }

  // The grad-mode and autocast wrappers: settings, then a graph, then its operands.
  void inline_wrapper(const SourceOp& op, Scope& outer) {
    const auto body = std::ranges::find_if(op.arguments, [](const NamedArgument& given) {
      return given.argument.as<GraphPointer>() != nullptr;
    });
    if (body == op.arguments.end()) fail("{} has no graph", describe(op));
    Scope inner{**body->argument.as<GraphPointer>(), {}, outer.autocast};
    if (op.target.ends_with("autocast") && op.arguments.size() > 2) {
      const bool* enabled = op.arguments[2].argument.as<bool>();
      inner.autocast = enabled && *enabled;
    }
    const auto pass = [&](const Argument& value, const Scope& from) {
      if (!value.as<Reference>()) return Slot{};
      return from.slot(value.as<Reference>()->name);
    };
    if (op.arguments.end() - body - 1 != std::ssize(inner.graph.inputs) ||
        op.outputs.size() > inner.graph.outputs.size()) {
      fail("{} does not match its graph", describe(op));
    }
    for (int i = 0; i < std::ssize(inner.graph.inputs); ++i) {
      inner.slots[inner.graph.inputs[i]] = pass(body[i + 1].argument, outer);
    }
    run(inner);
    for (size_t i = 0; i < op.outputs.size(); ++i) {
      outer.slots[op.outputs[i]] = pass(inner.graph.outputs[i], inner);
    }
  }

  // Lowers the graph that is argument `position` of `op` in place, and gives its results.
  Values call_graph(const SourceOp& op, size_t position, const Bound::List& operands) {
    const auto* callee = op.arguments[position].argument.as<GraphPointer>();
    if (!callee || (*callee)->inputs.size() != operands.size())
      fail("its operands do not match its graph");
    Scope inner{**callee};
    for (size_t i = 0; i < operands.size(); ++i) {
      const Bound& operand = operands[i];
      Slot& slot = inner.slots[inner.graph.inputs[i]];
      if (operand.as<Scalar>()) slot = *operand.as<Scalar>();
      if (operand.as<int64_t>()) slot = Scalar{DType::Int64, *operand.as<int64_t>()};
      if (operand.as<Value>()) slot = aliases_.fresh(*operand.as<Value>());
    }
    const Origin origin = graph().current_origin;
    run(inner);
    graph().current_origin = origin;
    Values results;
    for (const Argument& output : inner.graph.outputs)
      results.push_back(tensor_of(resolve(output, inner)));
    return results;
  }

  static const Bound::List& list_at(const std::vector<Bound>& arguments, size_t position) {
    if (arguments.size() != 4 || !arguments[position].as<Bound::List>())
      fail("its arguments are damaged");
    return *arguments[position].as<Bound::List>();
  }

  void set_results(const SourceOp& op, const Values& results, Scope& scope) {
    if (results.size() < op.outputs.size()) fail("its graph has too few results");
    for (size_t i = 0; i < op.outputs.size(); ++i) {
      const bool is_tensor = scope.traced(op.outputs[i]) != nullptr;
      scope.slots[op.outputs[i]] = is_tensor
                                       ? Slot(aliases_.fresh(results[i]))
                                       : Scalar{.dtype = results[i].dtype(), .tensor = results[i]};
    }
  }

  // cond(predicate, if_true, if_false, operands). Both branches are computed and one is kept,
  // which keeps the model in one submission with no wait for the predicate.
  void lower_branches(const SourceOp& op, const std::vector<Bound>& arguments, Scope& scope) {
    const Bound::List& operands = list_at(arguments, 3);
    const Value predicate = reshape(value_of(graph(), arguments[0], DType::Bool), {});
    const NodeId outer = graph().current_predicate;
    const auto branch = [&](size_t position, Value taken) {
      graph().current_predicate = (outer == kNoNode ? taken : taken & Value{&graph(), outer}).id;
      Values results = call_graph(op, position, operands);
      graph().current_predicate = outer;
      return results;
    };
    Values results = branch(1, predicate);
    const Values otherwise = branch(2, ~predicate);
    if (!std::ranges::equal(results, otherwise, {}, &Value::type, &Value::type)) {
      fail("its branches must give results of the same shapes and dtypes");
    }
    for (size_t i = 0; i < results.size(); ++i)
      results[i] = where(predicate, results[i], otherwise[i]);
    set_results(op, results, scope);
  }

  // while_loop(condition, body, carried, others).
  void lower_loop(const SourceOp& op, const std::vector<Bound>& arguments, Scope& scope) {
    const size_t carried = list_at(arguments, 2).size();
    Bound::List operands = joined(list_at(arguments, 2), list_at(arguments, 3));
    const auto condition_in = [&](Lowerer& lowerer) {
      const Values results = lowerer.call_graph(op, 0, operands);
      if (results.size() != 1) fail("its condition must have one result");
      return copy(reshape(cast(results[0], DType::Bool), {}));
    };
    Values inputs{condition_in(*this)};
    if (graph().current_predicate != kNoNode)
      inputs[0] = inputs[0] & Value{&graph(), graph().current_predicate};

    Lowerer inner(program_);
    Graph& body = inner.graph();
    body.current_origin = graph().current_origin;
    const auto replace = [&](size_t i, Value value) {
      operands[i] = operands[i].as<Value>()
                        ? Bound{value}
                        : Bound{Scalar{.dtype = value.dtype(), .tensor = value}};
    };
    for (size_t i = 0; i < operands.size(); ++i) {
      const Value value = tensor_of(operands[i]);
      if (i >= carried && !value.node().computes() && value.node().measures.empty() &&
          !operands[i].as<Value>())
        continue;
      if (!value.node().measures.empty()) fail("its operands' sizes must not depend on data");
      if (const auto* weight = value.node().as<prim::Constant>(); weight && i >= carried) {
        replace(i, constant(body, weight->array));  // so that it stays on the device
        continue;
      }
      replace(
          i, {&body, body.add(prim::Input{static_cast<int>(inputs.size()) - 1}, value.type(), {})});
      inputs.push_back(value);
    }
    const Values next = inner.call_graph(op, 1, operands);
    if (!std::ranges::equal(next, part(inputs, 1, 1 + static_cast<int>(carried)), {}, &Value::type,
                            &Value::type)) {
      fail("its body must keep the shapes and dtypes of what it carries");
    }
    for (size_t i = 0; i < carried; ++i) replace(i, next[i]);
    for (const Value output : joined(Values{condition_in(inner)}, next))
      body.outputs.push_back(output.id);

    Lowered lowered = std::move(inner).finish();
    result_.unsupported.merge(lowered.unsupported);
    for (const auto& [condition, description] : lowered.graph.requirements) {
      if (lowered.graph.measured_in(condition).empty()) graph().require(condition, description);
    }
    const auto shared = std::make_shared<const Graph>(std::move(lowered.graph));
    Values results;
    for (int i = 0; i < static_cast<int>(carried); ++i)
      results.push_back(add_node(prim::Loop{shared, i}, inputs[1 + i].type(), inputs));
    set_results(op, results, scope);
  }

  Call bind(const SourceOp& op, const Definition& definition, const std::vector<Bound>& values) {
    const std::vector<Parameter>& parameters = definition.parameters;
    std::vector<std::optional<Bound>> bound;
    for (const Parameter& parameter : parameters) bound.push_back(parameter.fallback);
    for (size_t i = 0; i < values.size(); ++i) {
      const NamedArgument& given = op.arguments[i];
      const size_t position =
          given.positional
              ? i
              : std::ranges::find(parameters, given.name, &Parameter::name) - parameters.begin();
      if (position >= parameters.size()) fail("its argument {} is not supported", given.name);
      bound[position] = values[i];
    }
    Call::Arguments arguments;
    for (size_t i = 0; i < parameters.size(); ++i) {
      std::optional<Bound>& value = bound[i];
      if (!value) fail("its argument {} is missing", parameters[i].name);
      arguments.emplace_back(parameters[i].name, std::move(*value));
    }
    return {graph(), std::move(arguments)};
  }

  void lower_op(const SourceOp& op, std::vector<Bound> arguments, Scope& scope) {
    const Definition* definition = Table::instance().find(op.target);
    if (!definition) fail("Pumice does not have this operator");
    const bool in_place = out_of_place_twin(op.target).has_value();
    if (scope.autocast && !in_place) apply_autocast(op, arguments, scope);
    Results results = definition->lower(bind(op, *definition, arguments));
    if (results.number && op.outputs.size() == 1) {
      scope.slots[op.outputs[0]] = *results.number;
      return;
    }
    const auto first = [&] { return handle_of(op.arguments.at(0).argument, scope); };
    if (in_place && definition->aliasing == Aliasing::Never) {
      aliases_.write(first(), results.tensors.at(0));
      if (!op.outputs.empty()) scope.slots[op.outputs[0]] = first();
      return;
    }
    // Later results are often for the backward pass alone. A lowering may leave them out, and their
    // types may depend on the device that the model was exported on.
    for (size_t i = 1; i < std::min(op.outputs.size(), results.tensors.size()); ++i) {
      try {
        check_against_trace(results.tensors[i], scope.traced(op.outputs[i]));
      } catch (const Error&) {
        results.tensors.resize(i);
      }
    }
    if (op.outputs.size() > results.tensors.size()) {
      stand_in(graph().current_origin.ops.at(0), arguments, "not all its results are supported",
               scope);
    }
    for (size_t i = 0; i < std::min(op.outputs.size(), results.tensors.size()); ++i) {
      if (op.outputs[i].empty()) continue;
      const Value result = results.tensors[i];
      const TracedTensor* traced = scope.traced(op.outputs[i]);
      check_against_trace(result, traced);
      const bool aliases =
          definition->aliasing == Aliasing::Always ||
          (definition->aliasing == Aliasing::IfStridesAllow &&
           shares_memory(aliases_.read(first()), arguments[0].traced, result, traced, example_));
      scope.slots[op.outputs[i]] =
          aliases ? aliases_.derive(first(), result) : aliases_.fresh(result);
    }
  }

  // The casts of an autocast region are not in the graph; only the result's dtype shows them.
  static void apply_autocast(const SourceOp& op, std::vector<Bound>& arguments,
                             const Scope& scope) {
    const TracedTensor* result = op.outputs.empty() ? nullptr : scope.traced(op.outputs[0]);
    if (!result || !result->dtype || !is_floating(*result->dtype)) return;
    for (Bound& argument : arguments) {
      const auto* tensor = argument.as<Value>();
      if (tensor && is_floating(tensor->dtype())) argument.value = cast(*tensor, *result->dtype);
    }
  }

  // A lowering that disagrees with PyTorch on a type is refused, never run.
  static void check_against_trace(Value result, const TracedTensor* traced) {
    if (!traced) return;
    if (!traced->dtype) fail("its result has a complex, 8-bit float or wide unsigned dtype");
    const auto agrees = [](const Expr& size, int64_t recorded) {
      return recorded < 0 || size.hint() == recorded;
    };
    // Before 2.13, PyTorch traced an LSTM's final states with an axis of 1 that they do not have.
    Shape ours = result.shape();
    Extents theirs = traced->shape;
    if (theirs.size() > ours.size()) {
      std::erase(ours, Expr(1));
      std::erase(theirs, 1);
    }
    if (result.dtype() != *traced->dtype || !std::ranges::equal(ours, theirs, agrees)) {
      fail("it would give {} where PyTorch gave {}{}", to_string(result.type()),
           name_of(*traced->dtype), traced->shape);
    }
  }

  // Carries on past a failure, which matters only if a result turns out to be needed.
  void stand_in(int position, const std::vector<Bound>& arguments, std::string reason,
                Scope& scope) {
    const SourceOp& op = program_.ops[position];
    Values tensors;
    collect_tensors({arguments}, tensors);
    std::vector<NodeId> inputs;
    std::vector<std::string> types;
    for (const Value tensor : tensors) {
      inputs.push_back(tensor.id);
      types.push_back(to_string(tensor.type()));
    }
    if (!types.empty()) reason += fmt::format("; it got {}", fmt::join(types, ", "));
    failures_[position] = reason;

    const auto missing = [&](int result, const TensorType& type) {
      return Value{&graph(), graph().add(prim::Missing{result}, type, inputs)};
    };
    for (int i = 0; i < std::ssize(op.outputs); ++i) {
      const TracedTensor* traced = scope.traced(op.outputs[i]);
      if (!traced) {
        scope.slots[op.outputs[i]] = Scalar{.tensor = missing(i, {DType::Int64})};
        continue;
      }
      TensorType type{traced->dtype.value_or(DType::Float32)};
      for (const int64_t size : traced->shape) type.shape.emplace_back(size < 0 ? 1 : size);
      scope.slots[op.outputs[i]] = aliases_.fresh(missing(i, type));
    }
    // Its effect on memory cannot be followed, so it counts whether or not its result is read.
    const bool has_result =
        std::ranges::any_of(op.outputs, [](auto& name) { return !name.empty(); });
    if (out_of_place_twin(op.target) || !has_result) result_.unsupported[position] = reason;
  }

  const SourceProgram& program_;
  const Sizes example_;
  Lowered result_;
  Aliases aliases_;
  Scope scope_;
  std::vector<Aliases::Handle> inputs_;
  std::vector<Aliases::Handle> states_;
  std::multimap<const std::byte*, std::pair<Array, Aliases::Handle>> payloads_;
  std::map<int, std::string> failures_;
};

}  // namespace

Lowered lower(const SourceProgram& program) {
  // Nothing in the file says which payloads are written, so a first pass finds out.
  Lowerer stateless(program, {});
  stateless.run();
  const std::set<const std::byte*> written = stateless.written_payloads();
  if (written.empty()) return std::move(stateless).finish();
  Lowerer stateful(program, written);
  stateful.run();
  return std::move(stateful).finish();
}

}  // namespace pumice::ops
