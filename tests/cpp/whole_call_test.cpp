// A call happens wholly or not at all, at whichever step it fails.
#include <gtest/gtest.h>

#include "backends/cpu/blocks.h"
#include "base/progress.h"
#include "programs.h"
#include "runtime/devices.h"
#include "runtime/session.h"

namespace pumice {
namespace {

enum class Step : uint8_t { None, Checkpoint, Allocation, VulkanCall, VulkanCallThatLosesDevice };

// Fails the step of this kind that comes after `left` others.
struct Injection {
  Step step = Step::None;
  int left = 0;
  bool is_due(Step kind) { return kind == step && left-- == 0; }
};
thread_local Injection injection;

}  // namespace
}  // namespace pumice

void* operator new(size_t size) {
  void* memory = pumice::injection.is_due(pumice::Step::Allocation) ? nullptr : std::malloc(size);
  if (!memory) throw std::bad_alloc();
  return memory;
}
void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, size_t /*size*/) noexcept { std::free(memory); }

namespace pumice {
namespace {

using vulkan::Api;
using vulkan::vk;

constexpr int64_t kRows = 1024;
constexpr int64_t kWidth = 8;

// It has a counter and a cache before its first op on the CPU, a total on the CPU, one more after
// that, and two inputs that it writes, one at each end. It checks a value last of all.
SourceProgram busy_program() {
  SourceProgram program;
  const TensorType row{DType::Float32, {1, kWidth}};
  program.inputs = {{"x", row}, {"at", {DType::Int64, {1}}}, {"early", row}, {"late", row}};
  program.payloads = {{"count", filled({}, 0)},
                      {"cache", filled({kRows, kWidth}, 0)},
                      {"on_cpu", filled({1, kWidth}, 0)},
                      {"total", filled({1, kWidth}, 0)}};
  program.graph.inputs = {"count", "cache", "on_cpu", "total", "x", "at", "early", "late"};
  const auto add = [&](const char* result, const char* target, std::vector<Argument> arguments) {
    add_op(program, result, target, std::move(arguments));
  };
  const Argument zero{int64_t{0}};
  add("count1", "aten.add_.Tensor", {value("count"), {1.0}});
  add("scaled", "aten.mul.Tensor", {value("x"), value("count1")});
  add("early1", "aten.add_.Tensor", {value("early"), value("scaled")});
  add("cache1", "aten.index_copy_.default", {value("cache"), zero, value("at"), value("scaled")});
  add("sums", "aten.sum.dim_IntList", {value("cache1"), {Argument::List{zero}}});
  add("on_cpu1", "aten.sub_.Tensor", {value("on_cpu"), value("sums")});
  add("total1", "aten.add_.Tensor", {value("total"), value("on_cpu1")});
  add("late1", "aten.add_.Tensor", {value("late"), value("total1")});
  add("least", "aten.min.default", {value("x")});
  add("holds", "aten.gt.Scalar", {value("least"), zero});
  add("checked", "aten._assert_async.msg", {value("holds"), {std::string("x is not positive")}});
  program.ops.back().outputs.clear();
  add("result", "aten.mul.Tensor", {value("total1"), value("count1")});
  program.graph.outputs = {value("result")};
  program.output_targets = {""};
  program.output_names = {"result"};
  return program;
}

using Contents = std::vector<std::vector<float>>;

Contents contents_of(const std::vector<Array>& arrays) {
  Contents contents;
  for (const Array& array : arrays) {
    const Array values = cpu::dense(array, DType::Float32);
    contents.emplace_back(values.as<float>(), values.as<float>() + values.size());
  }
  return contents;
}

class Busy {
 public:
  Busy(ComputeUnits units, bool keeps_results)
      : session(load({.device = "0",
                      .compute_units = units,
                      .operator_blocklist = {"aten.sub_"},
                      .on_note = [](const std::string&) {}})),
        keeps_results_(keeps_results) {}

  Session session;
  std::vector<Array> inputs{filled({1, kWidth}, 1), cpu::dense(filled({1}, 0), DType::Int64),
                            filled({1, kWidth}, 2),
                            cpu::dense(filled({1, kWidth}, 3), DType::Float64)};

  void start_over() {
    session.reset();
    for (const Array& written : {inputs[2], inputs[3]})
      std::fill_n(written.data, written.nbytes(), std::byte());
    call();
  }

  // Its injection ends as soon as the session has returned.
  void call(Injection injected = {}) {
    DeviceArrays arrays;
    // With results that are kept, the first input that is written lies on the device too.
    const auto early = keeps_results_ ? session.to_device(inputs[2]) : nullptr;
    for (const Array& input : inputs) {
      const bool is_moved = early && input.data == inputs[2].data;
      arrays.push_back(is_moved ? early : std::make_shared<DeviceArray>(input));
    }
    ResidentCall::Request request{arrays, true};
    const auto finish = [&](Injection* armed) {
      armed->step = Step::None;
      if (early && !(early->device() && early->device()->is_lost()))
        early->read_into(inputs[2].data);
    };
    const std::unique_ptr<Injection, decltype(finish)> armed(&(injection = injected), finish);
    keeps_results_ ? void(session.run_resident(std::move(request))) : void(session.run(inputs));
  }

  Contents everything() { return joined(contents_of(session.states()), contents_of(inputs)); }

 private:
  static Session load(const Options& options) {
    const vulkan::Adapter* adapter = choose_adapter(options);
    const auto profile = adapter ? std::optional(adapter->profile) : std::nullopt;
    return {"busy", busy_program(), options, adapter, profile};
  }

  bool keeps_results_;
};

template <auto Function>
void intercept() {
  static auto real = vk().*Function;
  real = vk().*Function;
  vk().*Function = [](auto... arguments) {
    using Result = decltype(real(arguments...));
    if constexpr (std::is_same_v<Result, VkResult>) {
      if (injection.is_due(Step::VulkanCall)) return VK_ERROR_OUT_OF_DEVICE_MEMORY;
      if (injection.is_due(Step::VulkanCallThatLosesDevice)) return VK_ERROR_DEVICE_LOST;
    }
    // The driver's and the layers' own allocations must succeed.
    const auto resume = [step = std::exchange(injection.step, Step::None)](Injection* paused) {
      paused->step = step;
    };
    const std::unique_ptr<Injection, decltype(resume)> paused(&injection, resume);
    return real(arguments...);
  };
}

struct WholeCall : testing::TestWithParam<std::tuple<ComputeUnits, bool>> {
  WholeCall() {
#define INTERCEPT(name) intercept<&Api::name>();
    PUMICE_VULKAN_FUNCTIONS(INTERCEPT)
#undef INTERCEPT
    model.start_over();
    before = model.everything();
    model.call();
    after = model.everything();
    model.start_over();
  }
  ~WholeCall() override { vk() = original; }

  // Gives how many calls failed.
  int fail_each(Step step) {
    const Watcher watcher({.on_checkpoint = [] {
      if (injection.is_due(Step::Checkpoint)) throw std::exception();
    }});
    for (int position = 0, failures = 0;; ++position) {
      SCOPED_TRACE(position);
      try {
        model.call({step, position});
        const bool was_reached = injection.left < 0;
        EXPECT_EQ(model.everything(), after);
        model.start_over();
        if (!was_reached) return failures;
      } catch (const DeviceError&) {
        ++failures;
        expect_as_before_or_refusing();
      } catch (const std::exception&) {
        ++failures;
        EXPECT_EQ(model.everything(), before);
      }
      if (HasFailure()) return failures;
    }
  }

  void expect_as_before_or_refusing() {
    const Contents inputs = contents_of(model.inputs);
    EXPECT_TRUE(std::equal(inputs.rbegin(), inputs.rend(), before.rbegin()));
    try {
      model.call();
      EXPECT_EQ(model.everything(), after);
    } catch (const DeviceError&) {
      EXPECT_THROW(model.call(), DeviceError);
      EXPECT_EQ(contents_of(model.inputs), inputs);
    }
    model.start_over();
    EXPECT_EQ(model.everything(), before);
  }

  const bool is_on_gpu = std::get<0>(GetParam()) == ComputeUnits::All;
  const Api original = vk();
  Busy model{std::get<0>(GetParam()), std::get<1>(GetParam())};
  Contents before;
  Contents after;
};

TEST_P(WholeCall, TheModelHasAllThatCanGoWrong) {
  for (size_t i = 0; i < before.size(); ++i)
    EXPECT_EQ(before[i] == after[i], i == 4 || i == 5) << i;
  if (!is_on_gpu) return;
  const Graph& graph = model.session.executable().graph;
  const Schedule& schedule = model.session.executable().schedule;
  ASSERT_GE(schedule.stages.size(), 2);
  EXPECT_EQ(schedule.stages[0].undo_logs.size(), 1);
  EXPECT_FALSE(schedule.stages[0].saved_states.empty());
  EXPECT_FALSE(schedule.stages[1].saved_states.empty());
  EXPECT_EQ(std::ranges::count(graph.states, Unit::Cpu, &StateSlot::unit), 1);
}

TEST_P(WholeCall, AfterAnInterrupt) { EXPECT_GE(fail_each(Step::Checkpoint), 3); }

TEST_P(WholeCall, AfterHostMemoryRunsOut) { EXPECT_GT(fail_each(Step::Allocation), 100); }

TEST_P(WholeCall, AfterADeviceError) {
  for (const Step step : {Step::VulkanCall, Step::VulkanCallThatLosesDevice})
    EXPECT_EQ(fail_each(step) >= 6, is_on_gpu);
}

TEST_P(WholeCall, AfterARefusal) {
  const auto expect_refusal = [&](int input, const Array& bad) {
    const Array good = std::exchange(model.inputs[input], bad);
    EXPECT_THROW(model.call(), Error);
    model.inputs[input] = good;
    EXPECT_EQ(model.everything(), before);
  };
  expect_refusal(0, filled({1, kWidth + 1}, 1));
  expect_refusal(0, filled({1, kWidth}, -1));
  expect_refusal(0, model.inputs[2]);
  expect_refusal(1, cpu::dense(filled({1}, kRows), DType::Int64));
  const auto refuse = [](const auto&) { throw Error("unwelcome"); };
  EXPECT_THROW(model.session.run(model.inputs, {}, {}, refuse), Error);
  EXPECT_EQ(model.everything(), before);
  model.call();
  EXPECT_EQ(model.everything(), after);
}

TEST_P(WholeCall, FromWithinItTheStateIsAsBefore) {
  int looks = 0;
  const std::function look = [&] {
    const Watcher not_again({});
    ++looks;
    EXPECT_EQ(model.everything(), before);
    EXPECT_THROW(model.session.run(model.inputs), Error);
    EXPECT_THROW(model.session.reset(), Error);
  };
  {
    const Watcher watcher({.on_checkpoint = look});
    model.session.run(model.inputs, {}, {}, [&](const auto&) { look(); });
  }
  EXPECT_GE(looks, 4);
  EXPECT_EQ(model.everything(), after);
}

INSTANTIATE_TEST_SUITE_P(EachWayToCall, WholeCall,
                         testing::Combine(testing::Values(ComputeUnits::All, ComputeUnits::CpuOnly),
                                          testing::Bool()));

}  // namespace
}  // namespace pumice
