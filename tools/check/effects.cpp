#include "tools/check/effects.h"

#include "backends/cpu/blocks.h"
#include "compiler/passes/pipeline.h"
#include "runtime/inputs.h"
#include "runtime/saved_state.h"

namespace pumice::reports {
namespace {

// The second call reads what the first wrote, and the third what was written over that.
constexpr int kCallsWithState = 3;

std::string name_of_state(const SourceProgram& program, const StoredArray& saved, size_t position) {
  for (const std::string& name : program.graph.inputs) {
    const auto payload = program.payloads.find(name);
    if (payload != program.payloads.end() && payload->second == saved) return name;
  }
  return fmt::format("state_{}", position);
}

std::string subject_of(const Effect& effect, int call) {
  constexpr std::array kKinds{"output", "written input", "state"};
  return fmt::format("the {} {}{}", kKinds.at(static_cast<size_t>(effect.kind)), effect.name,
                     call == 1 ? "" : fmt::format(" of call {}", call));
}

std::vector<Array> arrays_of(const std::vector<Tensor>& tensors) {
  std::vector<Array> arrays;
  for (const Tensor& tensor : tensors) arrays.push_back(Array::of(tensor));
  return arrays;
}

size_t count_outputs(const Executable& executable) {
  return executable.lowered->graph.outputs.size() - executable.lowered->mutated_inputs.size();
}

}  // namespace

Effects effects_of(const Executable& executable, std::span<const Array> inputs,
                   const std::vector<Array>& values) {
  const SourceProgram& program = *executable.program;
  Effects effects;
  const auto wants_more = [&] { return effects.size() < values.size(); };
  for (size_t i = 0; i < count_outputs(executable) && wants_more(); ++i)
    effects.push_back({Effect::Kind::Output, program.output_names.at(i), values[i]});
  for (const int position : executable.lowered->mutated_inputs) {
    if (!wants_more()) break;
    effects.push_back({Effect::Kind::WrittenInput, program.inputs[position].name,
                       values[effects.size()], inputs[position]});
  }
  const std::vector<StateSlot>& states = executable.lowered->graph.states;
  for (size_t i = 0; i < states.size() && wants_more(); ++i) {
    effects.push_back({Effect::Kind::State, name_of_state(program, states[i].initial, i),
                       values[effects.size()], states[i].initial.read()});
  }
  return effects;
}

Effects outputs_as_effects(const Executable& executable, const std::vector<Tensor>& outputs) {
  return effects_of(executable, {}, arrays_of(outputs));
}

Effects expected_effects(const Executable& executable, const std::vector<Array>& expected) {
  const size_t outputs = count_outputs(executable);
  if (!expected.empty() && expected.size() != outputs) {
    fail("the model has {} output{}, but got {} expected file{}. Give one for each, in order",
         outputs, outputs == 1 ? "" : "s", expected.size(), expected.size() == 1 ? "" : "s");
  }
  return effects_of(executable, {}, expected);
}

Effects call_on_copies(Session& session, std::span<const Array> inputs,
                       const Instrumentation& instrumentation, const Inspector& inspect) {
  std::vector<Array> copies;
  for (const Array& input : inputs) copies.push_back(Array::of(cpu::copy_of(input)));
  std::vector<Array> values = arrays_of(session.run(copies, instrumentation, inspect));
  for (const int position : session.executable().lowered->mutated_inputs)
    values.push_back(copies[position]);
  for (const Array& state : session.states()) values.push_back(state);
  return effects_of(session.executable(), inputs, values);
}

Reference::Reference(const Executable& executable, std::span<const Array> inputs, uint64_t seed)
    : executable_(executable),
      inputs_(inputs),
      seed_(seed),
      graph_(passes::with_rounded_weights(executable.lowered->graph, executable.storage)),
      sizes_(check_inputs(*executable.program, graph_, inputs)) {
  for (const StoredArray& state : stored_states(executable)) states_.push_back(state.read());
}

cpu::Values Reference::evaluate(std::span<const NodeId> targets) const {
  cpu::Values values;
  for (NodeId id = 0; id < graph_.size(); ++id) {
    if (const auto* input = graph_[id].as<prim::Input>()) {
      values[id] = input->position < std::ssize(inputs_)
                       ? cpu::dense(as_real(inputs_[input->position]), graph_[id].type.dtype)
                       : key_of_call(seed_, calls_);
    }
    if (const auto* state = graph_[id].as<prim::State>())
      values[id] = as_real(states_[state->position]);
  }
  cpu::evaluate(graph_, targets, sizes_, values);
  return values;
}

Effects Reference::call() {
  std::vector<NodeId> targets = graph_.answers();
  for (const StateSlot& state : graph_.states) targets.push_back(state.next);
  const cpu::Values values = evaluate(targets);
  for (const Assertion& assertion : graph_.assertions) {
    if (*values.at(assertion.holds).as<uint8_t>() == 0)
      fail("{}: {}", describe_ops(*executable_.program, assertion.ops), assertion.failure);
  }
  ++calls_;
  std::vector<Array> results;
  for (const NodeId id : graph_.outputs) results.push_back(values.at(id));
  for (size_t i = 0; i < states_.size(); ++i)
    results.push_back(states_[i] = values.at(graph_.states[i].next));
  return effects_of(executable_, inputs_, results);
}

cpu::Values Reference::values_of(std::span<const NodeId> wanted) const {
  std::vector<NodeId> targets;
  for (const NodeId id : wanted) targets.push_back(graph_.descendants[id]);
  const cpu::Values values = evaluate(targets);
  cpu::Values found;
  for (const NodeId id : wanted) found[id] = values.at(graph_.descendants[id]);
  return found;
}

void call_side_by_side(
    Session& session, std::span<const Array> inputs,
    const std::function<void(int call, const Effects& ours, const Effects& theirs)>& visit) {
  session.reset();
  const Effects first = call_on_copies(session, inputs);  // whose errors say most, so it leads
  Reference reference(session.executable(), inputs, session.seed());
  visit(1, first, reference.call());
  if (session.executable().lowered->graph.states.empty()) return;
  for (int call = 2; call <= kCallsWithState; ++call) {
    Effects theirs;
    try {
      theirs = reference.call();
    } catch (const Error&) {
      return;  // The model allows no more calls, as when its cache is full.
    }
    visit(call, call_on_copies(session, inputs), theirs);
  }
}

std::vector<Finding> Examiner::compare(const Effects& ours, const Effects& theirs,
                                       std::string_view whose, int call) {
  std::vector<Finding> findings;
  for (const Effect& reference : theirs) {
    Verdict::Question& question = verdict_.ask(subject_of(reference, call));
    const Difference found =
        difference(ours.at(findings.size()).value, reference.value, reference.original);
    std::string fault = found.fault;
    if (!found.within(tolerance_)) {
      const std::string size = fmt::format("the error is {:.2g}, and {:g} is allowed", found.error,
                                           found.is_exact_type ? 0 : tolerance_);
      question.reject(fmt::format("does not match {}: {}", whose, fault.empty() ? size : fault));
    } else if (found.nan_elements > 0 && found.finite_elements == 0) {
      fault = "no value is finite on either side";
      question.reject(fmt::format("cannot be judged: {}. Give inputs that suit the model", fault));
    } else {
      question.approve();
    }
    has_compared_values_ |= found.finite_elements > 0 || !question.is_good();
    worst_error_ = std::max(worst_error_, found.error);
    findings.push_back({found.error, fault, question.is_good()});
  }
  return findings;
}

Verdict Examiner::verdict() const {
  Verdict verdict = verdict_;
  if (!has_compared_values_)
    verdict.ask("the call")
        .reject("gave no finite values to compare. Give inputs that suit the model");
  return verdict;
}

}  // namespace pumice::reports
