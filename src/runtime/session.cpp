#include "runtime/session.h"

#include <algorithm>

#include "base/progress.h"
#include "runtime/devices.h"
#include "runtime/inputs.h"
#include "runtime/saved_state.h"
#include "runtime/tracy_zones.h"
#include "runtime/written_inputs.h"

namespace pumice {
namespace {

std::shared_ptr<const Blueprint> if_it_can_run(std::shared_ptr<const Blueprint> blueprint) {
  if (const std::string obstacle = blueprint->obstacle(); !obstacle.empty()) throw Error(obstacle);
  return blueprint;
}

}  // namespace

Session::Turn::Turn(const Session& session, Intent intent) : turn_(session.turns_) {
  if (turn_.answer() == Turns::Answer::Abandoned) {
    fail(
        "{}: this process was forked while another thread was in a call of the model, so its state "
        "is unknown. Load it again, or fork between calls",
        session.given_->name());
  }
  if (turn_.answer() == Turns::Answer::Nested && intent == kToChange) {
    fail("{}: it cannot be called or reset from within its own call, as by a signal's handler",
         session.given_->name());
  }
}

Session::Session(const Source& source, const Options& options) try
    : Session(source, options, choose_adapter(options)) {
} catch (const std::bad_alloc&) {
  fail("{}: out of host memory", source.model().path.string());
}

Session::Session(const Source& source, const Options& options, const vulkan::Adapter* adapter)
    : Session(std::make_shared<Blueprint>(
                  source, options,
                  adapter ? std::optional(profile_for(*adapter, options)) : std::nullopt),
              adapter) {}

Session::Session(std::shared_ptr<const Blueprint> blueprint, const vulkan::Adapter* adapter)
    : given_(if_it_can_run(std::move(blueprint))),
      device_(adapter ? vulkan::Device::open(*adapter) : nullptr),
      usual_{given_},
      observer_(tracy_observer(adapter)) {
  const Sizes sizes = given_->program().example_sizes();
  tracy_zone("load", [&] {
    Promotion promotion;
    until_it_fits(sizes, promotion, [&](Form& form) { runner_of(form).prepare(sizes); });
    parked_states_ = initial_states(*given_);
    take_state(usual_);
    if (given_->program().source) given_->program().source->settle();
  });
}

bool Session::has_effects() const {
  return !given_->lowered().graph.states.empty() || !given_->lowered().mutated_inputs.empty();
}

void Session::require_state() const {
  if (holder_ && holder_->has_lost_state())
    fail<DeviceError>("the device failed in the middle of a call, and the state is lost. Reset it");
}

Runner& Session::runner_of(Form& form) const {
  if (!form.runner) form.runner = std::make_unique<Runner>(form.blueprint, device_);
  return *form.runner;
}

void Session::park_state() {
  require_state();
  if (holder_) parked_states_ = holder_->states();
  holder_ = nullptr;
}

Runner& Session::take_state(Form& form) {
  Runner& runner = runner_of(form);
  latest_ = &form;
  require_state();
  if (holder_ == &runner) return runner;
  park_state();
  runner.set_states(parked_states_);
  holder_ = &runner;
  parked_states_.clear();
  return runner;
}

void Session::drop(Form& form) {
  if (holder_ == form.runner.get()) park_state();
  if (latest_ == &form) latest_ = &usual_;
  form = {};
}

// The old weights go before the new ones come, since the device may not have room for both.
void Session::replace(Form& form, Adjustments adjustments, const Form& from, const Sizes& sizes) {
  auto blueprint =
      if_it_can_run(std::make_shared<Blueprint>(*from.blueprint, std::move(adjustments), sizes));
  if (&form == &usual_) drop(plainer_);
  drop(form);
  form.blueprint = std::move(blueprint);
}

// What fails only at other sizes than the example's is demoted only for those.
Session::Form& Session::demote(Form& form, const KernelsRejected& rejected, const Sizes& sizes) {
  if (&form == &plainer_ || sizes == given_->program().example_sizes()) {
    replace(form, form.blueprint->demoting(rejected), form, sizes);
    return form;
  }
  std::set<int> ops;
  for (const Rejection& rejection : rejected.rejections)
    ops.insert(rejection.ops.begin(), rejection.ops.end());
  if (!plainer_.blueprint || ops != plainer_ops_)
    replace(plainer_, usual_.blueprint->demoting(rejected), usual_, sizes);
  plainer_ops_ = std::move(ops);
  plainer_sizes_ = sizes;
  return plainer_;
}

void Session::until_it_fits(const Sizes& sizes, Promotion& promotion,
                            const std::function<void(Form&)>& attempt) {
  try {
    for (Form* form = plainer_.blueprint && sizes == plainer_sizes_ ? &plainer_ : &usual_;;) {
      try {
        attempt(*form);
        break;
      } catch (const KernelsRejected& rejected) {
        form = &demote(*form, rejected, sizes);
      } catch (const HalfOverflow& overflow) {
        Promotion further = promotion;
        replace(usual_, further.adding(*usual_.blueprint, overflow.products), usual_,
                given_->program().example_sizes());
        promotion = std::move(further);
        form = &usual_;
      }
    }
  } catch (...) {
    promotion.warn(*given_);
    throw;
  }
  promotion.warn(*given_);
}

// Kernels are simplified on the promise that no size is 0, so such a call has a plan of its own.
Session::Form& Session::form_for_empty_sizes() {
  if (!for_empty_sizes_.blueprint) {
    Options options = given_->options();
    options.compute_units = ComputeUnits::CpuOnly;
    options.on_note = [](const std::string&) {};  // The load gave them.
    for_empty_sizes_.blueprint = if_it_can_run(std::make_shared<Blueprint>(
        given_->name(), allowing_empty_sizes(given_->program()), options, std::nullopt));
  }
  return for_empty_sizes_;
}

void Session::note_conversions(std::span<const Array> inputs) {
  for (size_t i = 0; i < inputs.size(); ++i) {
    const UserInput& expected = given_->program().inputs[i];
    if (inputs[i].dtype == expected.type.dtype || !noted_conversions_.insert(i).second) continue;
    note(given_->options(), fmt::format("the input {} is {}, and is converted to {}", expected.name,
                                        name_of(inputs[i].dtype), name_of(expected.type.dtype)));
  }
}

std::vector<Tensor> Session::call(std::span<const Array> inputs,
                                  const Instrumentation& instrumentation, const Inspector& inspect,
                                  ResidentCall* resident,
                                  const Delivery<std::vector<Tensor>>& deliver) {
  if (device_ && device_->is_lost())
    fail<DeviceError>("the device was lost. Reset the model, which opens it again");
  const auto check = [&](const Blueprint& blueprint) {
    return check_inputs(blueprint.program(), blueprint.compilation()->graph, inputs);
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
  const auto attempt = [&](Form& form) {
    outputs = take_state(form).run(
        {inputs, sizes, instrumentation, observer_, inspect, resident, std::ref(hand_over)});
  };
  if (has_empty_size(given_->program(), sizes)) {
    if (inspect) fail("an input is empty, so nothing runs on the GPU");
    sizes = check(*form_for_empty_sizes().blueprint);
    attempt(for_empty_sizes_);
  } else if (!instrumentation.tiles.empty()) {
    attempt(*latest_);  // for whose kernels they were chosen
  } else {
    until_it_fits(sizes, promotion, attempt);
  }
  return outputs;
}

std::vector<Tensor> Session::run(std::span<const Array> inputs,
                                 const Instrumentation& instrumentation, const Inspector& inspect,
                                 const Delivery<std::vector<Tensor>>& deliver) try {
  const Turn turn(*this, Turn::kToChange);
  return call(inputs, instrumentation, inspect, nullptr, deliver);
} catch (const std::bad_alloc&) {
  fail("{}: out of host memory", given_->name());
}

DeviceArrays Session::run_resident(const DeviceArrays& inputs, bool keeps_results,
                                   const Delivery<DeviceArrays>& deliver) try {
  const Turn turn(*this, Turn::kToChange);
  // Enough for a call's results to be made while those of the one before are still held.
  if (device_ && !result_pool_)
    result_pool_ = std::make_shared<ResultPool>(device_, 2 * given_->outputs().size());
  ResidentCall resident(*given_, result_pool_, inputs, keeps_results);
  DeviceArrays results;
  const auto gather = [&](const std::vector<Tensor>& outputs) {
    for (size_t i = 0; i < outputs.size(); ++i) {
      const auto kept = resident.result(latest_blueprint().compilation()->graph.outputs[i]);
      results.push_back(kept ? kept : std::make_shared<DeviceArray>(Array::of(outputs[i]), true));
    }
    if (deliver) deliver(results);
  };
  call(resident.inputs(), {.residence = resident.residence()}, {}, &resident, gather);
  return results;
} catch (const std::bad_alloc&) {
  fail("{}: out of host memory", given_->name());
}

void Session::observe(const Observer& observer) {
  const Turn turn(*this, Turn::kToChange);
  observer_ = observer;
}

// The next call loads the weights again.
void Session::reopen_device() {
  device_ = vulkan::Device::open(device_->adapter());
  result_pool_.reset();
  holder_ = nullptr;
  for (Form* form : {&usual_, &plainer_, &for_empty_sizes_}) form->runner.reset();
}

// If the device fails half way, the next call starts over from the parked states.
void Session::store_states(std::vector<Array> states) {
  const Watcher uninterrupted({});
  if (device_ && device_->is_lost()) reopen_device();
  parked_states_ = std::move(states);
  holder_ = nullptr;
  take_state(*latest_);
}

void Session::reset() {
  const Turn turn(*this, Turn::kToChange);
  store_states(initial_states(*given_));
}

std::vector<Array> Session::states() {
  if (given_->lowered().graph.states.empty()) return {};
  const Turn turn(*this, Turn::kToRead);
  require_state();
  return holder_ ? holder_->states() : parked_states_;
}

void Session::set_states(const std::vector<Array>& states) {
  const Turn turn(*this, Turn::kToChange);
  const auto fits = [](const Array& given, const StateSlot& slot) {
    return given.dtype == slot.initial.dtype && given.shape == slot.initial.shape;
  };
  if (!std::ranges::equal(states, given_->lowered().graph.states, fits))
    fail("the saved state does not fit the model");
  store_states(states);
}

}  // namespace pumice
