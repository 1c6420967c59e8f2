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
      profile_(std::move(profile)),
      tuned_(profile_ ? read_tuning(options_, *profile_) : TunedTiles()) {}

std::shared_ptr<Form> Program::load(Executable executable, const Placed& placed) const {
  for (const std::string& text : executable.notes) note(options_, text);
  if (const std::string obstacle = executable.obstacle(); !obstacle.empty()) throw Error(obstacle);
  return std::make_shared<Form>(std::make_shared<Executable>(std::move(executable)), placed,
                                loader_);
}

MethodId Program::add(SourceProgram program) {
  const LoadingTurn turn(turns_, name_);
  return add_in_turn(std::move(program));
}

MethodId Program::add_in_turn(SourceProgram program) {
  std::vector<Rivals> rivals = rivals_;
  for (const Method& method : methods_)
    rivals = joined(rivals, share_payloads(program, *method.given->program));
  std::vector<Method> methods = methods_;
  const auto compile_beside = [&](SourceProgram source, Adjustments adjustments,
                                  const std::vector<StoredArray>& written, bool has_news) {
    const Placed placed(usual_forms(methods));
    CompileOptions options{name_, options_, tuned_, std::move(adjustments),
                           held_by(source, written)};
    Executable executable = compile(std::move(source), profile_, std::move(options), placed.layout);
    if (!has_news) executable.notes.clear();
    const std::shared_ptr<Form> form = load(std::move(executable), placed);
    return Method{form->shared_executable(), form};
  };
  methods.push_back(compile_beside(std::move(program), {}, written_, true));
  std::vector<StoredArray> written = joined(written_, methods.back().given->lowered->written);
  naming_file(name_, [&] { require_unwritten(rivals, written); });
  for (Method& method : methods) {
    if (!takes_any_for_constant(*method.given, written)) continue;
    method = compile_beside(*method.given->program, method.usual->executable().adjustments, written,
                            false);
  }
  methods_ = std::move(methods);
  written_ = std::move(written);
  rivals_ = std::move(rivals);
  ++version_;
  return methods_.size() - 1;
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
  return add_in_turn(read_program(source, name));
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

void Program::prepare_for_empty_sizes(MethodId id) {
  const LoadingTurn turn(turns_, name_);
  Method& method = methods_[id];
  if (method.for_empty_sizes) return;
  CompileOptions options{.name = name_,
                         .options = method.given->options,
                         .written_elsewhere = method.given->written_elsewhere};
  options.options.compute_units = ComputeUnits::CpuOnly;
  Executable executable =
      compile(allowing_empty_sizes(*method.given->program), std::nullopt, std::move(options));
  executable.notes.clear();  // The load gave them.
  method.for_empty_sizes = load(std::move(executable), {});
  ++version_;
}

}  // namespace pumice
