// What an application relies on: failures are errors, nothing leaks, and threads may share.
#include <gtest/gtest.h>
#include <malloc.h>
#include <pty.h>
#include <unistd.h>

#include <algorithm>
#include <thread>

#include "base/progress.h"
#include "programs.h"
#include "pumice/pumice.h"
#include "runtime/devices.h"
#include "runtime/session.h"

namespace pumice {
namespace {

using vulkan::Api;
using vulkan::vk;

// total += table[ids.long()].sum(), which is small enough to load hundreds of times.
SourceProgram small_program(DType ids) {
  SourceProgram program;
  program.symbols = {{1, 1000, 4}};
  program.inputs = {{"ids", {ids, {Expr::symbol(0, 1, 1000, 4)}}}};
  program.payloads = {{"table", filled({5}, 2)}, {"total", filled({}, 0)}};
  program.graph.inputs = {"table", "total", "ids"};
  add_op(program, "at", "aten.to.dtype", {value("ids"), {DType::Int64}});
  add_op(program, "rows", "aten.index_select.default", {value("table"), {int64_t{0}}, value("at")});
  add_op(program, "sum", "aten.sum.default", {value("rows")});
  add_op(program, "next", "aten.add_.Tensor", {value("total"), value("sum")});
  program.graph.outputs = {value("next")};
  program.output_targets = {""};
  program.output_names = {"total"};
  return program;
}

class Accumulator {
 public:
  explicit Accumulator(DType ids = DType::Int64, ComputeUnits units = ComputeUnits::All)
      : ids_(ids),
        session_(
            load(ids, {.device = "0",
                       .compute_units = units,
                       .on_note = [this](const std::string& text) { notes.push_back(text); }})) {}

  std::vector<std::string> notes;

  bool has_plainer_kernels() const {
    return !session_.latest_executable().adjustments.restrictions.reasons.empty();
  }
  void reset() { session_.reset(); }

  /// Gives the total, which grows by 2 for each of `count` rows.
  float add(int64_t count, int64_t row = 0) {
    const Array rows{ids_, {count}, {0}, reinterpret_cast<std::byte*>(&row)};
    return *session_.run({&rows, 1}).at(0).data<float>();
  }

  DeviceArrays add(const DeviceArrays& ids) { return session_.run_resident({ids}); }

  DeviceArrays zeros_on_device(int64_t count) const {
    const auto device = vulkan::Device::open(vulkan::adapters().at(0));
    const auto zeros = std::make_shared<DeviceArray>(ids_, Extents{count},
                                                     std::make_shared<ResultPool>(device, 0));
    vulkan::Commands commands(*device);
    vk().CmdFillBuffer(commands.begin(), **zeros->span().memory, 0, VK_WHOLE_SIZE, 0);
    commands.end();
    commands.execute(0);
    return {zeros};
  }

 private:
  static Session load(DType ids, const Options& options) {
    const vulkan::Adapter* adapter = choose_adapter(options);
    const auto profile = adapter ? std::optional(adapter->profile) : std::nullopt;
    return {"small", small_program(ids), options, adapter, profile};
  }

  DType ids_;
  Session session_;
};

// Puts the whole table back at the end of a test.
struct Embedding : testing::Test {
  ~Embedding() override { vk() = original; }
  const Api original = vk();
};

std::atomic<int64_t> live_objects = 0;

template <auto Create, auto Destroy>
void count_objects() {
  static const Api real = vk();
  vk().*Create = [](auto... arguments) {
    const VkResult result = (real.*Create)(arguments...);
    live_objects += result == VK_SUCCESS;
    return result;
  };
  vk().*Destroy = [](auto... arguments) {
    --live_objects;
    (real.*Destroy)(arguments...);
  };
}

void count_all_objects() {
#define COUNT(kind) count_objects<&Api::Create##kind, &Api::Destroy##kind>();
  // clang-format off
  COUNT(Buffer) COUNT(CommandPool) COUNT(DescriptorPool) COUNT(DescriptorSetLayout) COUNT(Fence)
  COUNT(PipelineCache) COUNT(PipelineLayout) COUNT(QueryPool) COUNT(ShaderModule);
  // clang-format on
#undef COUNT
  count_objects<&Api::CreateComputePipelines, &Api::DestroyPipeline>();
  count_objects<&Api::AllocateMemory, &Api::FreeMemory>();
}

std::atomic<int> calls_before_failure = 0;
VkResult failure = VK_SUCCESS;

template <auto Function>
void make_fallible() {
  static auto real = vk().*Function;
  real = vk().*Function;
  vk().*Function = [](auto... arguments) {
    return calls_before_failure-- == 0 ? failure : real(arguments...);
  };
}

void make_all_fallible() {
#define FAIL_IN(name) make_fallible<&Api::name>();
  // clang-format off
  FAIL_IN(AllocateCommandBuffers) FAIL_IN(AllocateDescriptorSets) FAIL_IN(AllocateMemory)
  FAIL_IN(BeginCommandBuffer) FAIL_IN(BindBufferMemory) FAIL_IN(CreateBuffer)
  FAIL_IN(CreateCommandPool) FAIL_IN(CreateComputePipelines) FAIL_IN(CreateDescriptorPool)
  FAIL_IN(CreateDescriptorSetLayout) FAIL_IN(CreateDevice) FAIL_IN(CreateFence)
  FAIL_IN(CreatePipelineCache) FAIL_IN(CreatePipelineLayout) FAIL_IN(CreateShaderModule)
  FAIL_IN(EndCommandBuffer) FAIL_IN(GetPipelineCacheData) FAIL_IN(MapMemory) FAIL_IN(QueueSubmit)
  FAIL_IN(ResetFences) FAIL_IN(WaitForFences);
  // clang-format on
#undef FAIL_IN
}

TEST_F(Embedding, AnyVulkanCallMayFail) {
  count_all_objects();
  make_all_fallible();
  failure = VK_ERROR_OUT_OF_DEVICE_MEMORY;
  int errors = 0;
  int fallbacks = 0;
  for (int position = 0; calls_before_failure < 0 || position == 0; ++position) {
    SCOPED_TRACE(position);
    calls_before_failure = position;
    try {
      Accumulator model(DType::Float32);
      float expected = 0;
      for (const int count : {4, 40}) {
        try {
          expected += static_cast<float>(2 * count);
          EXPECT_EQ(model.add(count), expected);
        } catch (const DeviceError&) {
          ++errors;
          EXPECT_EQ(model.add(count), expected);  // It throws again only if the device is lost.
        }
      }
      EXPECT_EQ(model.notes.size(), model.has_plainer_kernels() ? 1 : 0);
      fallbacks += model.has_plainer_kernels() ? 1 : 0;
    } catch (const DeviceError&) {
      ++errors;
    }
    ASSERT_EQ(live_objects, 0);
  }
  EXPECT_GT(errors, 30);
  EXPECT_GT(fallbacks, 5);
}

TEST_F(Embedding, ADeviceLostWhileWaitingIsAnErrorUntilItIsOpenedAgain) {
  count_all_objects();
  {
    Accumulator model;
    vk().GetFenceStatus = [](auto...) { return VK_ERROR_DEVICE_LOST; };
    vk().WaitForFences = [](auto...) { return VK_ERROR_DEVICE_LOST; };
    EXPECT_THROW(model.add(4), DeviceError);
    vk().GetFenceStatus = original.GetFenceStatus;
    vk().WaitForFences = original.WaitForFences;
    EXPECT_THROW(model.add(4), DeviceError);
    vk().CreateDevice = [](auto...) { return VK_ERROR_INITIALIZATION_FAILED; };
    EXPECT_THROW(Accumulator(), DeviceError);
    EXPECT_THROW(model.reset(), DeviceError);
    vk().CreateDevice = original.CreateDevice;
    EXPECT_EQ(Accumulator().add(4), 8);
    EXPECT_THROW(model.add(4), DeviceError);
    model.reset();
    EXPECT_EQ(model.add(4), 8);
  }
  EXPECT_EQ(live_objects, 0);
}

TEST_F(Embedding, StateThatCannotBePutBackRefusesCallsUntilReset) {
  static const auto submit = vk().QueueSubmit;
  Accumulator model;
  model.add(4);
  // The call's own submission gets through, and the one that would take it back does not.
  vk().QueueSubmit = [](auto... arguments) {
    vk().QueueSubmit = [](auto...) { return VK_ERROR_OUT_OF_DEVICE_MEMORY; };
    return submit(arguments...);
  };
  EXPECT_THROW(model.add(4, 9), DeviceError);
  vk().QueueSubmit = submit;
  EXPECT_THROW(model.add(4), DeviceError);
  model.reset();
  EXPECT_EQ(model.add(4), 8);
}

TEST_F(Embedding, AFaultThatNoKernelCanHaveIsADeviceError) {
  static const auto map = vk().MapMemory;
  static const auto submit = vk().QueueSubmit;
  static void* faults = nullptr;
  vk().MapMemory = [](auto device, auto memory, auto offset, auto size, auto flags, void** data) {
    const VkResult result = map(device, memory, offset, size, flags, data);
    faults = faults ? faults : *data;  // They are the first memory that a load maps.
    return result;
  };
  faults = nullptr;
  Accumulator model;
  vk().QueueSubmit = [](auto... arguments) {
    *static_cast<int32_t*>(faults) = 1 << 30;
    vk().QueueSubmit = submit;
    return submit(arguments...);
  };
  EXPECT_THROW(model.add(4), DeviceError);
  EXPECT_EQ(model.add(4), 8);
}

// total += x, for an input `total` whose elements are every other one of an array.
TEST_F(Embedding, AStridedInputIsWrittenBackUnlessItIsShared) {
  SourceProgram program;
  program.inputs = {{"total", {DType::Float32, {3}}}, {"x", {DType::Float32, {3}}}};
  program.graph = {.inputs = {"total", "x"}, .ops = {0}};
  program.ops = {
      {"sum", "aten.add_.Tensor", {{"", {Reference{"total"}}}, {"", {Reference{"x"}}}}, {"sum"}}};
  Session session("add", program, Options(), nullptr, std::nullopt);
  std::vector<float> both{1, 10, 2, 20, 3, 30};
  const auto from = [&](int first, int64_t stride) {
    return Array{DType::Float32, {3}, {stride}, reinterpret_cast<std::byte*>(&both[first])};
  };
  session.run(std::vector{from(0, 2), from(1, 2)});
  EXPECT_THROW(session.run(std::vector{from(0, 2), from(2, 1)}), Error);
  EXPECT_THROW(session.run(std::vector{from(0, 0), from(1, 2)}), Error);
  EXPECT_EQ(both, (std::vector<float>{11, 10, 22, 20, 33, 30}));
}

TEST_F(Embedding, NoLoaderIsAnError) {
  EXPECT_THROW(vulkan::load_api({"libabsent.so.1"}), DeviceError);
  EXPECT_THROW(vulkan::load_api({"libm.so.6"}), DeviceError);
}

TEST_F(Embedding, SavingTheStateTakesNoSubmissionOfItsOwn) {
  static int submissions = 0;
  static const auto submit = vk().QueueSubmit;
  Accumulator model;
  model.add(4);
  vk().QueueSubmit = [](auto... arguments) { return ++submissions, submit(arguments...); };
  EXPECT_EQ(model.add(4), 16);
  EXPECT_EQ(submissions, 1);
}

TEST_F(Embedding, ResultsThatStayOnTheDeviceNeedNoMoreSubmissionsOrMemory) {
  static int submissions = 0;
  static const auto submit = vk().QueueSubmit;
  Model model(PUMICE_EXAMPLES "/digits.pt2", {.device = "0"});
  std::vector<float> pixels(64, 0.5);
  const Tensor image(DType::Float32, {1, 1, 8, 8}, pixels.data());
  const Tensor expected = model.run({image}).at(0);
  model.run_on_device({image}).at(0).to_host();
  vk().QueueSubmit = [](auto... arguments) { return ++submissions, submit(arguments...); };
  vk().AllocateMemory = [](auto...) { return VK_ERROR_UNKNOWN; };
  const DeviceTensor kept = model.run_on_device({image}).at(0);
  EXPECT_EQ(submissions, 1);
  EXPECT_EQ(kept.shape(), expected.shape());
  const Tensor scores = kept.to_host();
  EXPECT_EQ(submissions, 2);
  EXPECT_TRUE(std::equal(scores.data<float>(), scores.data<float>() + 10, expected.data<float>()));
}

TEST_F(Embedding, ADeviceInputIsNotDownloaded) {
  static int submissions = 0;
  static const auto submit = vk().QueueSubmit;
  Accumulator model(DType::Float32);
  const DeviceArrays ids = model.zeros_on_device(3);
  model.add(3);
  vk().QueueSubmit = [](auto... arguments) { return ++submissions, submit(arguments...); };
  model.add(3);
  const int from_host = std::exchange(submissions, 0);
  EXPECT_EQ(*model.add(ids).at(0)->on_host().as<float>(), 18);
  EXPECT_EQ(submissions, from_host);
}

TEST_F(Embedding, ModelsShareADeviceAndCallsOnOneTakeTurns) {
  constexpr int kThreads = 4;
  constexpr int kCalls = 50;
  Accumulator shared;
  Accumulator shared_on_cpu(DType::Int64, ComputeUnits::CpuOnly);
  std::vector<std::jthread> threads;
  for (int i = 0; i < kThreads; ++i) {
    threads.emplace_back([&] {
      Accumulator own;
      for (int call = 1; call <= kCalls; ++call) {
        EXPECT_EQ(own.add(call), call * (call + 1));
        shared.add(call);
        shared_on_cpu.add(call);
      }
    });
  }
  threads.clear();
  EXPECT_EQ(shared.add(1), kThreads * kCalls * (kCalls + 1) + 2);
  EXPECT_EQ(shared_on_cpu.add(1), kThreads * kCalls * (kCalls + 1) + 2);
}

TEST_F(Embedding, ALoadMayBeInterruptedAnywhere) {
  count_all_objects();
  for (int position = 0, left = 0; left <= 0; ++position) {
    left = position + 1;
    const Watcher watcher({.on_checkpoint = [&] {
      if (--left == 0) throw std::exception();
    }});
    try {
      const Accumulator model;
      EXPECT_GT(left, 0);
      EXPECT_GT(position, 5);
    } catch (const std::exception&) {
      EXPECT_LE(left, 0);
    }
    ASSERT_EQ(live_objects, 0);
  }
}

TEST_F(Embedding, ALongLoadShowsProgressOnlyOnATerminal) {
  const Watcher watcher({.on_progress = progress_line()});
  std::this_thread::sleep_for(std::chrono::seconds(1));
  testing::internal::CaptureStderr();
  const Accumulator unseen;
  EXPECT_EQ(testing::internal::GetCapturedStderr().find("pumice:"), std::string::npos);

  int screen = 0;
  int terminal = 0;
  ASSERT_EQ(openpty(&screen, &terminal, nullptr, nullptr, nullptr), 0);
  const int before = dup(STDERR_FILENO);
  dup2(terminal, STDERR_FILENO);
  const Accumulator seen;
  dup2(before, STDERR_FILENO);
  close(terminal);
  std::string shown;
  for (char letter = 0; read(screen, &letter, 1) == 1;) shown += letter;
  EXPECT_NE(shown.find("\rpumice: compiling kernels, "), std::string::npos) << shown;
  EXPECT_TRUE(shown.ends_with("\r\x1b[K"));
}

// Runs `step` `count` times, after a tenth as many in which caches and arenas may fill.
void expect_flat_memory(int count, const std::function<void(int)>& step) {
  const auto heap = [] {
#if __GLIBC_PREREQ(2, 33)
    const auto usage = mallinfo2();
#else
    const auto usage = mallinfo();
#endif
    return static_cast<int64_t>(usage.uordblks) + static_cast<int64_t>(usage.hblkhd);
  };
  for (int i = 0; i < count / 10; ++i) step(i);
  const int64_t bytes = heap();
  const int64_t objects = live_objects;
  for (int i = 0; i < count; ++i) step(i);
  EXPECT_EQ(live_objects, objects);
  EXPECT_LT(heap() - bytes, 256 << 10);
  testing::Test::RecordProperty("heap_growth", heap() - bytes);
}

TEST_F(Embedding, CallsWithChangingShapesKeepMemoryFlat) {
  count_all_objects();
  Accumulator model;
  // Fifty sizes are more than the recordings that are kept, so each call makes a new one.
  expect_flat_memory(10'000, [&](int i) {
    if (i == 50) vk().AllocateMemory = [](auto...) { return VK_ERROR_UNKNOWN; };
    model.add(1 + i * 7 % 50);
  });
}

TEST_F(Embedding, LoadsAndUnloadsKeepMemoryFlat) {
  count_all_objects();
  expect_flat_memory(200, [](int) { EXPECT_EQ(Accumulator().add(4), 8); });
}

}  // namespace
}  // namespace pumice
