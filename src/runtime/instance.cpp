#include "runtime/instance.h"

#include <algorithm>
#include <random>

#include "base/progress.h"
#include "runtime/tracy_zones.h"

namespace pumice {

Instance::Turn::Turn(const Instance& instance, Intent intent) : turn_(instance.turns_) {
  if (turn_.answer() == Turns::Answer::Abandoned) {
    fail(
        "{}: this process was forked while another thread was in a call of the model, so its state "
        "is unknown. Load it again, or fork between calls",
        instance.program_->name());
  }
  if (turn_.answer() == Turns::Answer::Nested && intent == kToChange) {
    fail("{}: it cannot be called or reset from within its own call, as by a signal's handler",
         instance.program_->name());
  }
}

Instance::Instance(std::shared_ptr<Program> program)
    : observer(tracy_observer(program->adapter())),
      program_(std::move(program)),
      device_(program_->adapter() ? vulkan::Device::open(*program_->adapter()) : nullptr),
      states_(device_) {
  const std::optional<uint64_t> given = program_->options().seed;
  std::random_device entropy;
  seed = given ? *given : std::uniform_int_distribution<uint64_t>()(entropy);
}

void Instance::catch_up() {
  const uint64_t version = program_->version();
  if (version == version_) return;
  const std::vector<Method> current = program_->methods();
  std::set<const Form*> forms;
  for (const Method& method : current)
    forms.insert({method.usual.get(), method.plainer.get(), method.for_empty_sizes.get()});
  const auto is_still_used = [&](const std::shared_ptr<Allocation>& state) {
    return !state || std::ranges::any_of(current, [&](const Method& method) {
      return std::ranges::count(method.usual->states(), state) != 0;
    });
  };
  for (auto& [form, runner] : runners_) {
    if (!forms.contains(form) && !std::ranges::all_of(form->states(), is_still_used))
      runner.give_up_state();
  }
  methods_.resize(current.size());
  for (size_t id = 0; id < current.size(); ++id) {
    Use& use = methods_[id];
    static_cast<Method&>(use) = current[id];
    if (use.latest && !forms.contains(&use.latest->form())) use.latest = nullptr;
  }
  std::erase_if(runners_, [&](const auto& entry) { return !forms.contains(entry.first); });
  version_ = version;
}

void Instance::catch_up_if_idle() {
  const Turns::Turn turn(turns_, false);
  if (turn.answer() != Turns::Answer::Taken) return;
  const Watcher uninterrupted({});
  try {
    catch_up();
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): its own next call reports it
  }
}

Runner& Instance::runner_of(const std::shared_ptr<Form>& form) {
  return runners_.try_emplace(form.get(), form, device_, states_).first->second;
}

std::vector<Array> Instance::read_states(const std::vector<StoredArray>& initial) {
  if (initial.empty()) return {};
  states_.require_intact();
  std::vector<Array> values;
  const auto read = [&] {
    for (const StoredArray& array : initial)
      values.push_back(states_.read(states_.slot_for(array)));
  };
  const auto calling =
      std::ranges::find_if(runners_, [](const auto& entry) { return entry.second.is_in_call(); });
  calling == runners_.end() ? read() : calling->second.look_back(read);
  return values;
}

// After a loss, the next call loads the weights again.
void Instance::reset() {
  if (device_ && device_->is_lost()) {
    device_ = vulkan::Device::open(device_->adapter());
    for (Use& use : methods_) {
      use.latest = nullptr;
      use.result_pool.reset();
    }
    runners_.clear();
  }
  states_.reset(device_);
  drawing_calls = 0;
}

void Instance::set_states(std::vector<std::pair<StoredArray, Array>> values) {
  states_.require_intact();
  for (const auto& [initial, value] : values) states_.slot_for(initial);  // which may allocate
  for (auto& [initial, value] : values) {
    States::Slot& slot = states_.slot_for(initial);
    slot.place = {};
    slot.value = std::move(value);
    slot.is_private = false;
  }
}

}  // namespace pumice
