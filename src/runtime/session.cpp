#include "runtime/session.h"

#include <algorithm>

#include "backends/cpu/blocks.h"
#include "base/os/paths.h"
#include "base/progress.h"
#include "compiler/specialize.h"
#include "frontends/program_file.h"
#include "runtime/devices.h"
#include "runtime/inputs.h"
#include "runtime/saved_state.h"
#include "runtime/tracy_zones.h"
#include "runtime/written_inputs.h"

namespace pumice {
namespace {

std::shared_ptr<Instance> new_instance(const std::shared_ptr<Program>& program) {
  const auto instance = std::make_shared<Instance>(program);
  program->add_instance(instance);
  return instance;
}

std::shared_ptr<Instance> first_instance(const std::shared_ptr<Program>& program,
                                         SourceProgram method, const NamedWeights& weights) {
  program->add(std::move(method), weights);
  return new_instance(program);
}

std::vector<StoredArray> states_of(const auto& methods) {
  std::vector<StoredArray> all;
  for (const Method& method : methods) {
    for (const StoredArray& state : stored_states(*method.given)) {
      if (std::ranges::count(all, state) == 0) all.push_back(state);
    }
  }
  return all;
}

const StoredArray& find_state(const NamedWeights& states, const std::string& name) {
  if (states.contains(name)) return states.at(name);
  if (states.empty()) fail("there is no state {}: calls of this method change no buffer", name);
  fail("there is no state {}. Its names are those of the module, such as {}", name,
       states.begin()->first);
}

}  // namespace

Session::Session(const Source& source, const Options& options, const NamedWeights& weights) try
    : Session(source, options, choose_adapter(options), weights) {
} catch (const std::bad_alloc&) {
  fail("{}: out of host memory", utf8(source.model().path));
}

Session::Session(const Source& source, const Options& options, const vulkan::Adapter* adapter,
                 const NamedWeights& weights)
    : Session(utf8(source.model().path), read_program(source, options.method), options, adapter,
              adapter ? std::optional(profile_for(*adapter, options)) : std::nullopt, weights) {}

Session::Session(std::string name, SourceProgram program, const Options& options,
                 const vulkan::Adapter* adapter, std::optional<DeviceProfile> profile,
                 const NamedWeights& weights)
    : Session(first_instance(
                  std::make_shared<Program>(std::move(name), options, adapter, std::move(profile)),
                  std::move(program), weights),
              0) {}

Session::Session(std::shared_ptr<Instance> instance, MethodId method)
    : instance_(std::move(instance)), method_(method) {
  const Turn turn(*instance_, Turn::kToChange);
  instance_->catch_up();
  given_ = use().given;
  if (!use().latest) tracy_zone("load", [&] { prepare(); });
}

// The state is brought too, so that a file which is overwritten later costs the instance nothing.
void Session::prepare() {
  const Sizes sizes = given_->program->example_sizes();
  Promotion promotion;
  until_it_fits(sizes, {}, promotion, [&](Runner& runner) {
    runner.prepare(sizes);
    runner.take_state();
  });
  if (given_->program->source) given_->program->source->settle();
}

Session Session::instance() const try {
  return {new_instance(instance_->shared_program()), method_};
} catch (const std::bad_alloc&) {
  fail("{}: out of host memory", given_->name);
}

Session Session::method(const std::string& name) const try {
  return {instance_, instance_->program().find_or_read(name)};
} catch (const std::bad_alloc&) {
  fail("{}: out of host memory", given_->name);
}

std::vector<std::string> Session::methods() const {
  const SourceProgram& program = *given_->program;
  return program.source ? methods_in(*program.source) : std::vector{program.name};
}

Session Session::add_method(SourceProgram program) const {
  return {instance_, instance_->program().add(std::move(program))};
}

void Session::until_it_fits(const Sizes& sizes, const Residence& residence, Promotion& promotion,
                            const std::function<void(Runner&)>& attempt) {
  Program& program = instance_->program();
  Instance::Use& own = use();
  try {
    for (bool is_plainer = own.plainer && sizes == own.plainer_sizes;; instance_->catch_up()) {
      const std::set<int>& rounded = own.usual->executable().rounded_inputs;
      if (std::ranges::find_first_of(residence.inputs, rounded) != residence.inputs.end()) {
        confirm();
        program.unround_inputs(method_, *own.usual, residence.inputs);
        continue;
      }
      const std::shared_ptr<Form> form = is_plainer && own.plainer ? own.plainer : own.usual;
      try {
        own.latest = &instance_->runner_of(form);
        if (own.latest->reads_weights()) confirm();
        attempt(*own.latest);
        break;
      } catch (const KernelsRejected& rejected) {
        confirm();
        const bool is_for_shape = rejected.measured_at.empty();
        program.demote(method_, *form, rejected, is_for_shape ? sizes : rejected.measured_at);
        if (is_for_shape) own.plainer_sizes = sizes;
        is_plainer = true;
      } catch (const HalfOverflow& overflow) {
        confirm();
        Promotion further = promotion;
        if (program.promote(method_, *own.usual,
                            further.adding(own.usual->executable(), overflow.products)))
          promotion = std::move(further);
        is_plainer = false;
      }
    }
  } catch (...) {
    promotion.warn(*given_);
    throw;
  }
  promotion.warn(*given_);
}

void Session::note_conversions(std::span<const Array> inputs) {
  for (size_t i = 0; i < inputs.size(); ++i) {
    const UserInput& expected = given_->program->inputs[i];
    if (inputs[i].dtype == expected.type.dtype || !use().noted_conversions.insert(i).second)
      continue;
    note(given_->options, fmt::format("the input {} is {}, and is converted to {}", expected.name,
                                      name_of(inputs[i].dtype), name_of(expected.type.dtype)));
  }
}

std::vector<Tensor> Session::call(std::span<const Array> inputs,
                                  const Instrumentation& instrumentation, const Inspector& inspect,
                                  ResidentCall* resident,
                                  const Delivery<std::vector<Tensor>>& deliver) {
  if (instance_->device() && instance_->device()->is_lost())
    fail<DeviceError>("the device was lost. Reset the model, which opens it again");
  const auto check = [&](const Executable& executable) {
    return check_inputs(*executable.program, executable.graph, inputs);
  };
  Sizes sizes = check(*given_);
  check_written_inputs(*given_, inputs);
  note_conversions(inputs);
  std::vector<Tensor> outputs;
  Promotion promotion;
  // A note may be made an error, so that too comes before the commit.
  const auto hand_over = [&](const std::vector<Tensor>& results) {
    promotion.warn(*given_);
    if (deliver) deliver(results);
  };
  std::optional<Array> key;
  if (given_->lowered->draws()) key = key_of_call(instance_->seed, instance_->drawing_calls);
  const auto attempt = [&](Runner& runner) {
    outputs = runner.run({inputs, sizes, instrumentation, instance_->observer, inspect, resident,
                          std::ref(hand_over), key});
    if (key) ++instance_->drawing_calls;
  };
  instance_->catch_up();
  if (has_empty_size(*given_->program, sizes)) {
    confirm();
    if (inspect) fail("an input is empty, so nothing runs on the GPU");
    if (!use().for_empty_sizes) instance_->program().prepare_for_empty_sizes(method_);
    instance_->catch_up();
    // Adding a method may have dropped it again.
    if (!use().for_empty_sizes) return call(inputs, instrumentation, inspect, resident, deliver);
    sizes = check(use().for_empty_sizes->executable());
    use().latest = &instance_->runner_of(use().for_empty_sizes);
    attempt(*use().latest);
  } else if (!instrumentation.tiles.empty()) {
    attempt(use().latest
                ? *use().latest
                : instance_->runner_of(use().usual));  // for whose kernels they were chosen
  } else {
    until_it_fits(sizes, instrumentation.residence, promotion, attempt);
  }
  return outputs;
}

std::vector<Tensor> Session::run(std::span<const Array> inputs,
                                 const Instrumentation& instrumentation, const Inspector& inspect,
                                 const Delivery<std::vector<Tensor>>& deliver) try {
  const Turn turn(*instance_, Turn::kToChange);
  return call(inputs, instrumentation, inspect, nullptr, deliver);
} catch (const std::bad_alloc&) {
  fail("{}: out of host memory", given_->name);
}

// It has enough for a call's results to be made while those of the one before are still held.
const std::shared_ptr<ResultPool>& Session::result_pool() {
  if (instance_->device() && !use().result_pool) {
    use().result_pool = std::make_shared<ResultPool>(instance_->device(),
                                                     2 * given_->lowered->graph.outputs.size());
  }
  return use().result_pool;
}

std::shared_ptr<const DeviceArray> Session::to_device(const Array& array) try {
  const Turn turn(*instance_, Turn::kToChange);
  if (!result_pool()) return std::make_shared<DeviceArray>(Array::of(cpu::copy_of(array)));
  const auto copy = std::make_shared<DeviceArray>(array.dtype, array.shape, result_pool());
  vulkan::upload(*instance_->device(), {copy->span()},
                 [&](size_t, std::byte* out) { cpu::convert_into(array, array.dtype, out); });
  return copy;
} catch (const std::bad_alloc&) {
  fail("{}: out of host memory", given_->name);
}

std::shared_ptr<const DeviceArray> Session::with_room(const DeviceArray& array, int64_t rows) try {
  const Turn turn(*instance_, Turn::kToChange);
  const DType dtype = array.outline().dtype;
  Extents shape = array.outline().shape;
  const int64_t used = std::exchange(shape.at(0), rows);
  if (used > rows) fail("{} rows cannot hold {}", rows, used);
  if (!result_pool()) {
    const Array room = Array::allocate(dtype, shape);
    array.read_into(room.data);
    return std::make_shared<DeviceArray>(room);
  }
  const auto room = std::make_shared<DeviceArray>(dtype, shape, result_pool());
  if (used == 0) return room;
  ResultPool::Write write{array.span(), DeviceArray(*room, 0, used).span()};
  if (array.device() != room->device()) write.from = array.on_host();
  result_pool()->write({write});
  return room;
} catch (const std::bad_alloc&) {
  fail("{}: out of host memory", given_->name);
}

DeviceArrays Session::run_resident(ResidentCall::Request request,
                                   const Delivery<DeviceArrays>& deliver) try {
  const Turn turn(*instance_, Turn::kToChange);
  ResidentCall resident(*given_, result_pool(), std::move(request));
  DeviceArrays results;
  const auto gather = [&](const std::vector<Tensor>&) {
    results = resident.results();
    if (deliver) deliver(results);
  };
  call(resident.inputs(), {.residence = resident.residence()}, {}, &resident, gather);
  return results;
} catch (const std::bad_alloc&) {
  fail("{}: out of host memory", given_->name);
}

void Session::reseed(uint64_t seed) {
  const Turn turn(*instance_, Turn::kToChange);
  instance_->seed = seed;
  instance_->drawing_calls = 0;
}

void Session::observe(const Observer& observer) {
  const Turn turn(*instance_, Turn::kToChange);
  instance_->observer = observer;
}

void Session::set_weights(const NamedWeights& weights) try {
  instance_->program().set_weights(method_, weights);
  for (const auto& instance : instance_->program().instances()) instance->catch_up_if_idle();
} catch (const std::bad_alloc&) {
  fail("{}: out of host memory", given_->name);
}

void Session::set_weights(const Replacements& of_originals) try {
  instance_->program().set_weights(of_originals);
  for (const auto& instance : instance_->program().instances()) instance->catch_up_if_idle();
} catch (const std::bad_alloc&) {
  fail("{}: out of host memory", given_->name);
}

void Session::reset() try {
  const Turn turn(*instance_, Turn::kToChange);
  const Watcher uninterrupted({});
  // Read first, so that a file which was overwritten leaves the state as it is.
  const std::vector<StoredArray> initial = states_of(instance_->methods());
  std::vector<Array> values;
  for (const StoredArray& state : initial) values.push_back(state.read());
  start_over(initial, values);
} catch (const std::bad_alloc&) {
  fail("{}: out of host memory", given_->name);
}

void Session::restore(std::span<const std::string_view> states, int format_version,
                      const std::vector<std::string>& methods) {
  const Turn turn(*instance_, Turn::kToChange);
  const Watcher uninterrupted({});
  std::vector<Method> saved;
  for (const std::string& name : methods) {
    const MethodId id = instance_->program().find_or_read(name);
    saved.push_back(instance_->program().methods()[id]);
  }
  instance_->catch_up();
  if (saved.empty()) saved.push_back(instance_->methods()[0]);  // Format 1 does not name it.
  const std::vector<StoredArray> initial = states_of(saved);
  start_over(initial, read_saved_states(*instance_->methods()[0].given->program, initial, states,
                                        format_version));
}

// If the device fails half way, the next call starts over from the host's copies.
void Session::start_over(const std::vector<StoredArray>& initial,
                         const std::vector<Array>& values) {
  std::vector<std::pair<StoredArray, Array>> changes;
  for (size_t i = 0; i < initial.size(); ++i) changes.emplace_back(initial[i], values[i]);
  instance_->reset();
  instance_->set_states(std::move(changes));
  if (use().latest) use().latest->take_state();
}

std::vector<Array> Session::states() const {
  const Turn turn(*instance_, Turn::kToRead);
  return instance_->read_states(stored_states(*usual_executable()));
}

NamedArrays Session::named_states(const std::optional<std::string>& only) const try {
  const Turn turn(*instance_, Turn::kToRead);
  NamedWeights wanted = states_by_name(*usual_executable());
  if (only) wanted = {{*only, find_state(wanted, *only)}};
  std::vector<StoredArray> initial;
  for (const auto& [name, state] : wanted) initial.push_back(state);
  const std::vector<Array> values = instance_->read_states(initial);
  NamedArrays named;
  for (const auto& [name, state] : wanted)
    named.emplace(name, Array::of(cpu::copy_of(values[named.size()])));
  return named;
} catch (const std::bad_alloc&) {
  fail("{}: out of host memory", given_->name);
}

void Session::set_states(const NamedArrays& values) try {
  const Turn turn(*instance_, Turn::kToChange);
  const NamedWeights known = states_by_name(*usual_executable());
  std::vector<std::pair<StoredArray, Array>> changes;
  for (const auto& [name, value] : values) {
    const StoredArray& state = find_state(known, name);
    changes.emplace_back(state, Array::of(cpu::copy_of(fitted(name, value, state))));
  }
  instance_->set_states(std::move(changes));
} catch (const std::bad_alloc&) {
  fail("{}: out of host memory", given_->name);
}

Session::Saved Session::save(bool with_states) const {
  const std::vector<Method> methods = instance_->program().methods();
  Saved saved{Source(methods.back().given->program->source->files())};
  for (const Method& method : methods) saved.methods.push_back(method.given->program->name);
  saved.weights = instance_->program().given_weights();
  const std::vector<StoredArray> initial = states_of(methods);
  // With no state, it can be copied even in a fork that has stranded it.
  if (!with_states || initial.empty()) return saved;
  const Turn turn(*instance_, Turn::kToRead);
  saved.states = instance_->read_states(initial);
  return saved;
}

std::shared_ptr<const Executable> Session::usual_executable() const {
  return instance_->program().methods()[method_].usual->shared_executable();
}

std::vector<Tile> Session::tiles_of(const Executable& part, const Sizes& sizes) const {
  const Method method = instance_->program().methods()[method_];
  for (const std::shared_ptr<Form>& form : {method.usual, method.plainer}) {
    if (auto tiles = form ? form->tiles_of(part, sizes) : std::nullopt) return std::move(*tiles);
  }
  return tiles_for(part, bucket_of(part, sizes));
}

const Executable& Session::latest_executable() const {
  return use().latest ? use().latest->executable() : use().usual->executable();
}

}  // namespace pumice
