#include "ops/lower.h"

#include <algorithm>
#include <numeric>
#include <set>

#include "base/progress.h"
#include "ir/limits.h"
#include "ops/lowerer.h"
#include "ops/payloads.h"
#include "ops/quantized.h"

namespace pumice::ops {
namespace {

// `types` are as the user knows them.
void collect_tensors(const Bound& argument, Values& tensors,
                     std::vector<std::string>* types = nullptr) {
  if (const auto* items = argument.as<Bound::List>()) {
    for (const Bound& item : *items) collect_tensors(item, tensors, types);
  }
  const auto* complex = argument.as<Complex>();
  if (!complex && !argument.as<Value>()) return;
  const Value x = tensors.emplace_back(complex ? complex->pairs : *argument.as<Value>());
  if (!types) return;
  types->push_back(to_string(
      complex ? TensorType{complex_of(x.dtype()), part(x.shape(), 0, x.rank() - 1)} : x.type()));
}

bool has_complex(const Bound& argument) {
  const auto* items = argument.as<Bound::List>();
  return argument.as<Complex>() || argument.as<std::complex<double>>() ||
         (items && std::ranges::any_of(*items, has_complex));
}

// The trace of the node that holds a tensor.
std::optional<TracedTensor> as_held(const TracedTensor* traced) {
  if (!traced || !traced->dtype) return traced ? std::optional(*traced) : std::nullopt;
  const Array held = as_real(Array{*traced->dtype, traced->shape, traced->strides});
  return TracedTensor{held.dtype, held.shape, held.strides};
}

// The length and stride of each run of axes that is evenly spaced in memory, innermost first.
std::optional<std::vector<std::pair<int64_t, int64_t>>> runs_of(const TracedTensor* traced) {
  if (!traced || traced->strides.size() != traced->shape.size()) return std::nullopt;
  const auto [shape, strides] =
      traced->stand_in.value_or(std::pair{traced->shape, traced->strides});
  std::vector<std::pair<int64_t, int64_t>> runs;
  for (size_t axis = shape.size(); axis-- > 0;) {
    if (shape[axis] == 1) continue;
    if (runs.empty() || checked_multiply(runs.back().first, runs.back().second) != strides[axis])
      runs.emplace_back(1, strides[axis]);
    runs.back().first = checked_multiply(runs.back().first, shape[axis]);
  }
  return runs;
}

// Whether PyTorch kept the order of the elements without copying them.
bool shares_memory(const TracedTensor* before, const TracedTensor* after) {
  const auto from = runs_of(before);
  const auto to = runs_of(after);
  return !from || !to || from == to;
}

// Autocast goes between float32 and a 16-bit float.
bool may_be_autocast(const std::vector<Bound>& arguments, DType result) {
  Values tensors;
  collect_tensors({arguments}, tensors);
  return is_floating(result) && std::ranges::any_of(tensors, [&](Value x) {
           return is_floating(x.dtype()) && x.dtype() != result &&
                  promote(x.dtype(), result) == DType::Float32;
         });
}

void cast_floats(Bound& argument, DType dtype) {
  const auto* tensor = argument.as<Value>();
  if (tensor && is_floating(tensor->dtype())) argument.value = cast(*tensor, dtype);
  if (auto* items = std::get_if<Bound::List>(&argument.value)) {
    for (Bound& item : *items) cast_floats(item, dtype);
  }
}

void check_size(const Expr& size) {
  if (size.complexity() > limits::kSizeOperations)
    fail("it computes a size with more than the limit of {} operations", limits::kSizeOperations);
}

// The least and the greatest value of a sum of multiples of indices. Nothing, for other
// expressions.
std::optional<std::pair<Expr, Expr>> extremes_of(const Expr& position, const Shape& range,
                                                 bool takes_symbols) {
  std::pair<Expr, Expr> extremes{position.offset(), position.offset()};
  for (const Term& term : position.terms()) {
    const Expr whole = Expr::sum({term}, 0);
    const auto index = std::ranges::find(term.factors, Atom::Kind::Index, &Atom::kind);
    if (whole.indices() == 0 && takes_symbols) {
      extremes = {extremes.first + whole, extremes.second + whole};
      continue;
    }
    if (index == term.factors.end() || term.factors.size() != 1) return std::nullopt;
    Expr& end = term.coefficient < 0 ? extremes.first : extremes.second;
    end = end + (range.at((*index)->id) - 1) * term.coefficient;
  }
  return extremes;
}

// A lowering may take for granted that its tensors fit together, as they do in any real trace.
// Where a file says otherwise, this stops the back ends from reaching outside a tensor.
void check_positions(Graph& graph, const Node& node) {
  std::vector<std::optional<Expr>> positions;
  if (const auto* gather = node.as<prim::Gather>()) positions = gather->source.coordinates;
  if (const auto* scatter = node.as<prim::Scatter>()) positions = scatter->target.coordinates;
  if (const auto* view = node.as<prim::View>(); view && view->source.valid == 1)
    positions.assign(view->source.coordinates.begin(), view->source.coordinates.end());
  if (positions.empty()) return;
  const Shape& shape = graph[node.inputs[0]].type.shape;
  const Shape& range = (node.is<prim::Scatter>() ? graph[node.inputs[1]] : node).type.shape;
  if (positions.size() != shape.size()) fail("the ranks of its tensors do not fit together");
  const bool is_from_data = !node.measures.empty() || !graph[node.inputs[0]].measures.empty();
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    const auto extremes =
        positions[axis] ? extremes_of(*positions[axis], range, is_from_data) : std::nullopt;
    if (!extremes) continue;
    const Expr fits = less(-1, extremes->first) * less(extremes->second, shape[axis]);
    graph.require(is_from_data ? max(fits, less(product(range), 1)) : (fits.hint() == 0 ? 0 : fits),
                  "tensors whose sizes fit together");
  }
}

// A lowering that disagrees with PyTorch on a type is refused, never run.
void check_against_trace(Value result, const TracedTensor* given) {
  const std::optional<TracedTensor> traced = as_held(given);
  if (!traced) return;
  if (!traced->dtype) fail("its result has an 8-bit float, wide unsigned or complex32 dtype");
  // Where the graph asserts what a size from data is, the trace has that in its place.
  const auto agrees = [&](const Expr& size, int64_t recorded) {
    return recorded < 0 || size.hint() == recorded || !result.graph->measured_in(size).empty();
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

// Whether an op that cannot be lowered may do more than give its results, such as write to an
// argument. It then counts even if nothing reads them. A file has no schemas to say for sure.
bool may_have_effects(const SourceOp& op, const SourceProgram& program) {
  if (out_of_place_twin(op.target) || std::ranges::all_of(op.outputs, &std::string::empty))
    return true;
  if (Table::instance().find(op.target)) return false;
  const auto has_effects = [&](int inner) { return may_have_effects(program.ops[inner], program); };
  const bool is_custom = std::ranges::count(op.target, '.') > 1 &&
                         !op.target.starts_with("aten.") && !op.target.starts_with("prims.");
  return is_custom || std::ranges::any_of(op.arguments, [&](const NamedArgument& given) {
           const auto* graph = given.argument.as<std::shared_ptr<const SourceGraph>>();
           // A value by keyword is nearly always an `out=`.
           return graph ? std::ranges::any_of((*graph)->ops, has_effects)
                        : !given.positional && given.argument.as<Reference>();
         });
}

}  // namespace

Lowerer::Lowerer(const SourceProgram& program, const std::vector<StoredArray>& written)
    : program_(program), scope_{program.graph} {
  graph().requirements = program.requirements;
  graph().first_measured_symbol = static_cast<int>(program.symbols.size());
  for (const UserInput& input : program.inputs) {
    const int position = static_cast<int>(inputs_.size());
    inputs_.push_back(
        aliases_.fresh({&graph(), graph().add(prim::Input{position}, as_real(input.type), {})}));
    scope_.slots[input.name] =
        input.number ? Slot(Scalar{DType::Int64, *input.number}) : Slot(inputs_.back());
  }
  bind_payloads(written);
}

void Lowerer::run() {
  run(scope_);
  graph().current_origin = {};
  for (size_t i = 0; i < program_.graph.outputs.size(); ++i) {
    const Argument& output = program_.graph.outputs[i];
    if (!program_.output_targets[i].empty() || !output.as<Reference>()) continue;
    const Bound value = resolve(output, scope_);
    if (value.as<Complex>()) result_.complex_outputs.insert(graph().outputs.size());
    graph().outputs.push_back(tensor_of(value).id);
  }
  write_back_mutations();
  for (int position = 0; position < std::ssize(inputs_); ++position) {
    if (!aliases_.was_written(inputs_[position])) continue;
    result_.mutated_inputs.push_back(position);
    if (is_complex(program_.inputs[position].type.dtype))
      result_.complex_outputs.insert(graph().outputs.size());
    graph().outputs.push_back(aliases_.read(inputs_[position]).id);
  }
  for (size_t i = 0; i < states_.size(); ++i) graph().states[i].next = aliases_.read(states_[i]).id;
}

std::vector<StoredArray> Lowerer::written_payloads() const {
  std::vector<StoredArray> written;
  for (const auto& [place, payload] : payloads_) {
    if (aliases_.was_written(payload.second)) written.push_back(payload.first);
  }
  return written;
}

Lowered Lowerer::finish() && {
  const std::vector<bool> live = graph().live();
  std::set<size_t> sizes;
  for (NodeId id = 0; id < graph().size(); ++id) {
    if (!live[id]) continue;
    for (const Expr& size : graph()[id].type.shape) {
      if (size.min() >= 0 || !sizes.insert(size.hash()).second) continue;
      graph().require(less(-1, size), fmt::format("{} >= 0, which is a size", to_string(size)));
    }
    if (!graph()[id].is<prim::Missing>()) continue;
    const int op = graph()[id].origin.ops.at(0);
    result_.unsupported[op] = failures_.at(op);
  }
  for (const auto& [handle, op] : possible_views_) {
    if (aliases_.was_written(handle)) result_.unsupported[op] = failures_.at(op);
  }
  graph().descendants.resize(graph().size());
  std::iota(graph().descendants.begin(), graph().descendants.end(), 0);
  verify(graph(), "lowering");
  return std::move(result_);
}

// For the body of a loop, which is a graph of its own.
Lowerer::Lowerer(const SourceProgram& program) : program_(program), scope_{program.graph} {
  graph().first_measured_symbol = static_cast<int>(program.symbols.size());
}

void Lowerer::bind_payloads(const std::vector<StoredArray>& written) {
  std::vector<std::string> names = program_.graph.inputs;
  std::erase_if(names, [&](const std::string& name) { return !program_.payloads.contains(name); });
  std::vector<StoredArray> arrays;
  for (const std::string& name : names) arrays.push_back(program_.payloads.at(name));
  for (const StoredArray& stretch : shared_stretches(arrays, written)) {
    const Aliases::Handle memory = add_state(stretch);
    for (const StoredArray& array : arrays) {
      if (const std::optional<Value> own = view_within(aliases_.read(memory), stretch, array))
        payloads_.emplace(array.bytes.place(), std::pair{array, aliases_.derive(memory, *own)});
    }
  }
  for (size_t i = 0; i < names.size(); ++i)
    scope_.slots[names[i]] = bind_payload(arrays[i], std::ranges::count(written, arrays[i]) != 0);
  for (const auto& [name, weight] : program_.coded_weights)
    scope_.slots[name] = aliases_.fresh(value_of(graph(), weight));
}

Aliases::Handle Lowerer::add_state(const StoredArray& initial) {
  const TensorType type{initial.dtype, {initial.shape.begin(), initial.shape.end()}};
  const NodeId id = graph().add(prim::State{static_cast<int>(states_.size())}, as_real(type), {});
  graph().states.push_back({initial});
  return states_.emplace_back(aliases_.fresh({&graph(), id}));
}

Aliases::Handle Lowerer::bind_payload(const StoredArray& array, bool is_state) {
  for (auto [tied, end] = payloads_.equal_range(array.bytes.place()); tied != end; ++tied) {
    if (tied->second.first == array) return tied->second.second;
  }
  const Aliases::Handle handle =
      is_state ? add_state(array) : aliases_.fresh(constant(graph(), array));
  payloads_.emplace(array.bytes.place(), std::pair{array, handle});
  return handle;
}

void Lowerer::write_back_mutations() {
  std::vector<std::pair<Aliases::Handle, Value>> writes;
  for (size_t i = 0; i < program_.graph.outputs.size(); ++i) {
    if (program_.output_targets[i].empty()) continue;
    writes.emplace_back(handle_of({Reference{program_.output_targets[i]}}, scope_),
                        tensor_of(resolve(program_.graph.outputs[i], scope_)));
  }
  for (const auto& [target, value] : writes) aliases_.write(target, value);
}

Value Lowerer::tensor_of(const Bound& value) {
  if (const auto* scalar = value.as<Scalar>()) return value_of(graph(), value, scalar->dtype);
  if (value.as<int64_t>()) return value_of(graph(), value, DType::Int64);
  if (value.as<Complex>()) return value.as<Complex>()->pairs;
  if (!value.as<Value>()) fail("an output is neither a tensor nor a number");
  return *value.as<Value>();
}

Aliases::Handle Lowerer::handle_of(const Argument& argument, const Scope& scope) {
  const auto* reference = argument.as<Reference>();
  const auto* handle =
      reference ? std::get_if<Aliases::Handle>(&scope.slot(reference->name)) : nullptr;
  if (!handle) fail("its first argument must be a tensor");
  return *handle;
}

Aliases::Handle Lowerer::listed_handle(const SourceOp& op, size_t position, const Scope& scope) {
  for (const NamedArgument& given : op.arguments) {
    if (const auto* items = given.argument.as<Argument::List>())
      return handle_of(items->at(position), scope);
  }
  fail("it needs a list of tensors");
}

Bound Lowerer::resolve(const Argument& argument, const Scope& scope) {
  if (const auto* reference = argument.as<Reference>()) {
    const Slot& slot = scope.slot(reference->name);
    if (const auto* scalar = std::get_if<Scalar>(&slot)) return {*scalar};
    const Value tensor = aliases_.read(std::get<Aliases::Handle>(slot));
    if (scope.is_complex(reference->name)) return {Complex{tensor}, scope.traced(reference->name)};
    return {tensor, scope.traced(reference->name)};
  }
  if (const auto* items = argument.as<Argument::List>()) {
    Bound::List list;
    for (const Argument& item : *items) list.push_back(resolve(item, scope));
    return {std::move(list)};
  }
  return std::visit(
      []<typename T>(const T& value) -> Bound {
        if constexpr (std::is_constructible_v<decltype(Bound::value), std::in_place_type_t<T>, T>) {
          return {value};
        } else {
          return {Opaque{"graph"}};
        }
      },
      argument.value);
}

void Lowerer::run(Scope& scope) {
  for (const int position : scope.graph.ops) {
    checkpoint();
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
    const size_t assertions = graph().assertions.size();
    const NodeId predicate = graph().current_predicate;
    const auto give_up = [&](const std::string& reason) {
      graph().current_origin = {{position}};
      graph().current_predicate = predicate;
      graph().requirements.resize(requirements);
      graph().assertions.resize(assertions);
      stand_in(position, arguments, reason, scope);
    };
    try {
      if (!lower_control_flow(op, arguments, scope)) lower_op(op, arguments, scope);
      for (size_t i = requirements; i < graph().requirements.size(); ++i) {
        graph().requirements[i].description += " at " + describe(op);
      }
    } catch (const Error& error) {
      give_up(error.what());
    } catch (const std::out_of_range&) {
      give_up("its arguments do not fit together");
    }
  }
}

Call Lowerer::bind(const SourceOp& op, const Definition& definition,
                   const std::vector<Bound>& values) {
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

Results Lowerer::results_of(const SourceOp& op, const Definition& definition,
                            std::vector<Bound> arguments, const Scope& scope) {
  const TracedTensor* traced = op.outputs.empty() ? nullptr : scope.traced(op.outputs[0]);
  const std::optional<DType> dtype = traced ? traced->dtype : std::nullopt;
  Call call = bind(op, definition, arguments);
  if ((dtype && is_complex(*dtype)) || std::ranges::any_of(arguments, has_complex)) {
    if (!definition.on_complex) fail("Pumice has this operator for real tensors only");
    call.traced_dtype = dtype;
    return definition.on_complex(call);
  }
  if (!dtype || !may_be_autocast(arguments, *dtype) || out_of_place_twin(op.target))
    return definition.lower(call);
  // The casts of autocast are not in the graph; only the result's dtype shows them.
  try {
    Results results = definition.lower(call);
    if (results.tensors.empty() || results.tensors[0].dtype() == *dtype) return results;
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): it is tried again with the casts
  }
  for (Bound& argument : arguments) cast_floats(argument, *dtype);
  return definition.lower(bind(op, definition, arguments));
}

void Lowerer::lower_op(const SourceOp& op, const std::vector<Bound>& arguments, Scope& scope) {
  if (!op.refusal.empty()) fail("{}", op.refusal);
  const Definition* definition = Table::instance().find(op.target);
  if (!definition) {
    const std::string_view remedy = remedy_for_quantized(op.target);
    fail("Pumice does not have this operator{}{}", remedy.empty() ? "" : ": ", remedy);
  }
  const bool in_place = out_of_place_twin(op.target).has_value();
  const NodeId start = graph().size();
  const int64_t draws = graph().draws;
  const Results results = results_of(op, *definition, arguments, scope);
  const bool drops = graph().draws > draws && op.target.find("dropout") != std::string::npos;
  if (drops && result_.notes.empty()) {
    result_.notes.push_back(
        fmt::format("{} drops values at random, as in training. If that is not meant, call "
                    "model.eval() before exporting",
                    describe(op)));
  }
  for (NodeId id = start; id < graph().size(); ++id) check_positions(graph(), graph()[id]);
  if (results.number && op.outputs.size() == 1) {
    check_size(results.number->numerator);
    check_size(results.number->denominator);
    scope.slots[op.outputs[0]] = *results.number;
    return;
  }
  const auto first = [&] { return handle_of(op.arguments.at(0).argument, scope); };
  if (in_place && (definition->aliasing == Aliasing::Never || drops)) {
    aliases_.write(first(), results.tensors.at(0));
    if (!op.outputs.empty()) scope.slots[op.outputs[0]] = first();
    return;
  }
  // Later results are often for the backward pass alone. A lowering may leave them out, and their
  // types may depend on the device that the model was exported on.
  std::vector<size_t> usable;
  for (size_t i = 0; i < std::min(op.outputs.size(), results.tensors.size()); ++i) {
    try {
      check_against_trace(results.tensors[i], scope.traced(op.outputs[i]));
      usable.push_back(i);
    } catch (const Error&) {
      if (i == 0) throw;
    }
  }
  if (op.outputs.size() > usable.size() && op.outputs != std::vector<std::string>{""}) {
    stand_in(graph().current_origin.ops.at(0), arguments, "not all its results are supported",
             scope);
  }
  for (const size_t i : usable) {
    if (op.outputs[i].empty()) continue;
    const Value result = results.tensors[i];
    const TracedTensor* traced = scope.traced(op.outputs[i]);
    std::ranges::for_each(result.shape(), check_size);
    if (results.lens) {
      scope.slots[op.outputs[i]] = aliases_.derive(first(), result, *results.lens);
      continue;
    }
    if (definition->aliasing == Aliasing::WithList) {
      scope.slots[op.outputs[i]] = aliases_.derive(listed_handle(op, i, scope), result);
      continue;
    }
    const bool aliases = definition->aliasing == Aliasing::Always ||
                         (definition->aliasing == Aliasing::IfStridesAllow &&
                          shares_memory(arguments[0].traced, traced));
    scope.slots[op.outputs[i]] =
        aliases ? aliases_.derive(first(), result) : aliases_.fresh(result);
  }
}

// Carries on past a failure, which matters only if a result turns out to be needed.
void Lowerer::stand_in(int position, const std::vector<Bound>& arguments, std::string reason,
                       Scope& scope) {
  const SourceOp& op = program_.ops[position];
  Values tensors;
  std::vector<std::string> types;
  collect_tensors({arguments}, tensors, &types);
  std::vector<NodeId> inputs;
  for (const Value tensor : tensors) inputs.push_back(tensor.id);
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
    const Aliases::Handle handle = aliases_.fresh(missing(i, as_real(type)));
    scope.slots[op.outputs[i]] = handle;
    if (!tensors.empty()) possible_views_[handle] = position;
  }
  if (may_have_effects(op, program_)) result_.unsupported[position] = reason;
}

Lowered lower(const SourceProgram& program, const std::vector<StoredArray>& written_elsewhere) {
  // Nothing in the file says which payloads are written, so a first pass finds out.
  Lowerer stateless(program, {});
  stateless.run();
  const std::vector<StoredArray> states = joined(stateless.written_payloads(), written_elsewhere);
  if (states.empty()) return std::move(stateless).finish();
  Lowerer stateful(program, states);
  stateful.run();
  Lowered lowered = std::move(stateful).finish();
  lowered.written = stateless.written_payloads();
  return lowered;
}

}  // namespace pumice::ops
