#include "runtime/program.h"

#include <algorithm>

#include "compiler/compile.h"
#include "frontends/program_file.h"
#include "runtime/devices.h"
#include "runtime/inputs.h"
#include "runtime/tuning_file.h"

namespace pumice {
namespace {

std::vector<std::shared_ptr<Form>> usual_forms(const std::vector<Method>& methods) {
  std::vector<std::shared_ptr<Form>> forms;
  for (const Method& method : methods) forms.push_back(method.usual);
  return forms;
}

// With the weights that it has now.
const SourceProgram& source_of(const Method& method) { return *method.usual->executable().program; }

std::vector<Rivals> with_replacements(std::vector<Rivals> all, const Replacements& replacements) {
  for (Rivals& rivals : all) {
    for (StoredArray& array : rivals.arrays) array = replacements.latest(array);
  }
  return all;
}

// Those of `written` that it has.
std::vector<StoredArray> held_by(const SourceProgram& program, std::vector<StoredArray> written) {
  std::erase_if(written, [&](const StoredArray& array) {
    return std::ranges::none_of(program.payloads,
                                [&](const auto& entry) { return entry.second == array; });
  });
  return written;
}

bool takes_any_for_constant(const Executable& executable, const std::vector<StoredArray>& written) {
  const std::vector<StoredArray> states =
      joined(executable.lowered->written, executable.written_elsewhere);
  return std::ranges::any_of(held_by(*executable.program, written), [&](const StoredArray& array) {
    return std::ranges::count(states, array) == 0;
  });
}

}  // namespace

Program::Program(std::string name, Options options, const vulkan::Adapter* adapter,
                 std::optional<DeviceProfile> profile)
    : name_(std::move(name)),
      options_(std::move(options)),
      adapter_(adapter),
      borrowed_(adapter && adapter->borrowed ? adapter->borrowed->shared_from_this() : nullptr),
      profile_(std::move(profile)),
      tuned_(profile_ ? read_tuning(options_, *profile_) : TunedTiles()) {}

std::shared_ptr<Form> Program::load(Executable executable, const Placed& placed) const {
  for (const std::string& text : executable.notes) note(options_, text);
  if (const std::string obstacle = executable.obstacle(); !obstacle.empty()) throw Error(obstacle);
  return std::make_shared<Form>(std::make_shared<Executable>(std::move(executable)), placed,
                                loader_);
}

// With `earlier`, the method has been compiled before, and has given its notes.
std::shared_ptr<Form> Program::compile_beside(const std::vector<Method>& methods,
                                              SourceProgram program, const Adjustments* earlier,
                                              const std::vector<StoredArray>& written) const {
  const Placed placed(usual_forms(methods));
  CompileOptions options{name_,
                         options_,
                         tuned_,
                         earlier ? *earlier : Adjustments(),
                         held_by(program, written),
                         methods.empty()};
  Executable executable = compile(std::move(program), profile_, std::move(options), placed.layout);
  if (earlier) executable.notes.clear();
  return load(std::move(executable), placed);
}

MethodId Program::add(SourceProgram program, const NamedWeights& weights) {
  const LoadingTurn turn(turns_, name_);
  return add_in_turn(std::move(program), weights);
}

MethodId Program::add_in_turn(SourceProgram program, const NamedWeights& weights) {
  std::vector<Rivals> rivals = rivals_;
  for (const SourceProgram& earlier : originals_)
    rivals = joined(rivals, share_payloads(program, earlier));
  std::vector<SourceProgram> originals = originals_;
  originals.push_back({.name = program.name,
                       .payloads = program.payloads,
                       .payload_names = program.payload_names,
                       .unused_payloads = program.unused_payloads,
                       .coded_weights = program.coded_weights});
  Replacements given = naming_file(name_, [&] {
    require_one_module(rivals, originals, given_);
    return originals_.empty() ? find_replacements(program, weights) : given_;
  });
  program = replace_weights(std::move(program), given);

  std::vector<Method> methods = methods_;
  const auto method_of = [](const std::shared_ptr<Form>& form) {
    return Method{form->shared_executable(), form};
  };
  methods.push_back(method_of(compile_beside(methods, std::move(program), nullptr, written_)));
  std::vector<StoredArray> written = joined(written_, methods.back().given->lowered->written);
  naming_file(name_, [&] {
    require_unwritten(with_replacements(rivals, given), written);
    for (const Method& earlier : methods_) {
      require_told_apart(source_of(earlier), source_of(methods.back()), written);
      require_told_apart(source_of(methods.back()), source_of(earlier), written);
    }
  });
  for (Method& method : methods) {
    const Executable& usual = method.usual->executable();
    if (takes_any_for_constant(usual, written))
      method = method_of(compile_beside(methods, *usual.program, &usual.adjustments, written));
  }
  methods_ = std::move(methods);
  written_ = std::move(written);
  rivals_ = std::move(rivals);
  originals_ = std::move(originals);
  given_ = std::move(given);
  ++version_;
  return methods_.size() - 1;
}

void Program::set_weights(MethodId id, const NamedWeights& weights) {
  const LoadingTurn turn(turns_, name_);
  Replacements of_originals;
  naming_file(name_, [&] {
    of_originals = find_replacements(originals_[id], weights);
    require_one_module(rivals_, originals_, of_originals);
    for (const auto& [name, original] : named_payloads(originals_[id])) {
      if (weights.contains(name) && std::ranges::count(written_, given_.latest(original)) != 0)
        fail(
            "{} is no weight, since calls write to it. Set it as state, through a method that uses "
            "it",
            name);
    }
  });
  replace_in_turn(of_originals);
}

void Program::set_weights(const Replacements& of_originals) {
  const LoadingTurn turn(turns_, name_);
  replace_in_turn(of_originals);
}

void Program::replace_in_turn(const Replacements& of_originals) {
  Replacements given = given_;
  Replacements replacements;
  for (const auto& [original, next] : of_originals.pairs()) {
    replacements.add(given_.latest(original), next);
    given.add(original, next);
  }
  std::vector<Method> methods;
  {
    const LoadingTurn loading(loader_->turns, name_);
    for (std::shared_ptr<Form>& form : replace_weights(usual_forms(methods_), replacements))
      methods.push_back({methods_[methods.size()].given, std::move(form)});
  }
  for (size_t i = 0; i < methods.size(); ++i) {
    if (!methods[i].usual) {
      const Executable& old = methods_[i].usual->executable();
      methods[i].usual = compile_beside(methods, replace_weights(*old.program, replacements),
                                        &old.adjustments, written_);
    }
    const LoadingTurn loading(loader_->turns, name_);
    require_loadable(methods[i].usual->executable(), methods[i].usual->weights());
  }
  methods_ = std::move(methods);
  given_ = std::move(given);
  ++version_;
}

std::vector<NamedWeights> Program::given_weights() const {
  const LoadingTurn turn(turns_, name_);
  std::vector<NamedWeights> all;
  Replacements listed;
  for (const SourceProgram& method : originals_) {
    NamedWeights& own = all.emplace_back();
    for (const auto& [name, original] : named_payloads(method)) {
      const StoredArray* next = given_.find(original);
      if (!next || listed.find(original)) continue;
      own[name] = *next;
      listed.add(original, *next);
    }
  }
  return all;
}

void Program::add_instance(const std::shared_ptr<Instance>& instance) {
  const LoadingTurn turn(turns_, name_);
  std::erase_if(instances_, [](const auto& known) { return known.expired(); });
  instances_.push_back(instance);
}

std::vector<std::shared_ptr<Instance>> Program::instances() const {
  std::vector<std::shared_ptr<Instance>> all;
  const LoadingTurn turn(turns_, name_);
  for (const auto& known : instances_) {
    if (auto instance = known.lock()) all.push_back(std::move(instance));
  }
  return all;
}

MethodId Program::find_or_read(const std::string& name) {
  const LoadingTurn turn(turns_, name_);
  for (MethodId id = 0; id < methods_.size(); ++id) {
    if (methods_[id].given->program->name == name) return id;
  }
  const Source& source = *methods_.back().given->program->source;
  if (const std::vector<std::string> names = methods_in(source);
      std::ranges::count(names, name) == 0)
    fail("{} has no method \"{}\". It has {}", name_, name, fmt::join(names, ", "));
  return add_in_turn(read_program(source, name), {});
}

std::vector<Method> Program::methods() const {
  const LoadingTurn turn(turns_, name_);
  return methods_;
}

// Without its own weights, which go before the new ones come: the device may not have room for
// both.
Placed Program::placed_beside(MethodId id) const {
  std::vector<std::shared_ptr<Form>> forms = usual_forms(methods_);
  forms[id] = nullptr;
  return Placed(forms);
}

void Program::replace_usual(MethodId id, std::shared_ptr<Form> form) {
  methods_[id].usual = std::move(form);
  methods_[id].plainer = nullptr;
  ++version_;
}

void Program::demote(MethodId id, const Form& form, const KernelsRejected& rejected,
                     const Sizes& sizes) {
  const LoadingTurn turn(turns_, name_);
  Method& method = methods_[id];
  const auto plainer = [&](const Placed& placed) {
    return load(pumice::demote(form.executable(), rejected, sizes, placed.layout), placed);
  };
  if (&form == method.usual.get()) {
    if (sizes == method.given->program->example_sizes())
      return replace_usual(id, plainer(placed_beside(id)));
    std::set<int> ops;
    for (const Rejection& rejection : rejected.rejections)
      ops.insert(rejection.ops.begin(), rejection.ops.end());
    if (method.plainer && ops == method.plainer_ops) return;
    method.plainer = plainer(Placed(usual_forms(methods_)));
    method.plainer_ops = std::move(ops);
  } else if (&form == method.plainer.get()) {
    method.plainer = plainer(Placed(usual_forms(methods_)));
  }
  ++version_;
}

bool Program::promote(MethodId id, const Form& usual, std::set<int> float32_ops) {
  const LoadingTurn turn(turns_, name_);
  if (&usual != methods_[id].usual.get()) return false;
  const Placed placed = placed_beside(id);
  replace_usual(
      id, load(pumice::promote(usual.executable(), std::move(float32_ops), placed.layout), placed));
  return true;
}

void Program::unround_inputs(MethodId id, const Form& usual, std::set<int> positions) {
  const LoadingTurn turn(turns_, name_);
  if (&usual != methods_[id].usual.get()) return;
  const Placed placed(usual_forms(methods_));
  replace_usual(
      id, load(pumice::unround_inputs(usual.executable(), std::move(positions), placed.layout),
               placed));
}

void Program::prepare_for_empty_sizes(MethodId id) {
  const LoadingTurn turn(turns_, name_);
  Method& method = methods_[id];
  if (method.for_empty_sizes) return;
  CompileOptions options{.name = name_,
                         .options = method.given->options,
                         .written_elsewhere = method.given->written_elsewhere};
  options.options.compute_units = ComputeUnits::CpuOnly;
  Executable executable =
      compile(allowing_empty_sizes(source_of(method)), std::nullopt, std::move(options));
  executable.notes.clear();  // The load gave them.
  method.for_empty_sizes = load(std::move(executable), {});
  ++version_;
}

}  // namespace pumice
