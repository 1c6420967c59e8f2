#include <gtest/gtest.h>

#include <algorithm>
#include <fstream>
#include <thread>

#include "backends/vulkan/disk_cache.h"
#include "base/cache.h"
#include "frontends/npy.h"
#include "frontends/program_file.h"
#include "frontends/pt2.h"
#include "pumice/pumice.h"
#include "replace.h"
#include "runtime/session.h"
#include "tools/check/difference.h"

namespace pumice {
namespace {

constexpr const char* kDigits = PUMICE_EXAMPLES "/digits.pt2";

const Options kOnGpu{.device = "0", .compute_units = ComputeUnits::GpuOnly};
const Options kOnCpu{.compute_units = ComputeUnits::CpuOnly};

Tensor digit() {
  const Array array = read_npy(read_file(PUMICE_EXAMPLES "/digit.npy"));
  return {array.dtype, array.shape, array.data, array.owner};
}

void expect_right(Model& model) {
  static const Tensor expected = Model(kDigits, kOnCpu).run({digit()}).at(0);
  EXPECT_TRUE(
      reports::difference(Array::of(model.run({digit()}).at(0)), Array::of(expected)).within(1e-4));
}

TEST(Model, DescribesItsTensors) {
  const Model model(kDigits, kOnCpu);
  EXPECT_EQ(model.inputs().at(0).shape, (Extents{-1, 1, 8, 8}));
  EXPECT_EQ(model.outputs().at(0).shape, (Extents{-1, 10}));
  EXPECT_EQ(model.device(), "cpu");
}

TEST(Model, WeightsStayInTheFileUntilTheyAreRead) {
  const Blob file{os::InputFile(kDigits)};
  const SourceProgram program = read_pt2(file);
  ASSERT_FALSE(program.payloads.empty());
  for (const auto& [name, array] : program.payloads)
    EXPECT_EQ(array.bytes.place().first, file.place().first) << name;
}

TEST(Model, FiltersApplyFromCpp) {
  Options options{.device = "0", .operator_blocklist = {"aten.linear"}};
  Model model(kDigits, options);
  expect_right(model);
  EXPECT_NE(model.plan().text(true).find("aten.linear.default"), std::string::npos);
  options.compute_units = ComputeUnits::GpuOnly;
  EXPECT_THROW(Model(kDigits, options), Error);
}

TEST(Model, RefusesWrongInputs) {
  Model model(kDigits, kOnCpu);
  EXPECT_THROW(model.run({}), Error);
  EXPECT_THROW(model.run({Tensor(DType::Float32, {1, 1, 8, 9})}), Error);
  EXPECT_THROW(model.run({Tensor(DType::Int64, {1, 1, 8, 8})}), Error);
}

TEST(Model, AWarmCallSubmitsOnceAndRecordsAndAllocatesNothing) {
  static int submissions = 0;
  static const auto submit = vulkan::vk().QueueSubmit;
  Model model(kDigits, kOnGpu);
  expect_right(model);
  const auto counted = replace(vulkan::vk().QueueSubmit, [](auto... arguments) {
    ++submissions;
    return submit(arguments...);
  });
  const auto no_memory =
      replace(vulkan::vk().AllocateMemory, [](auto...) { return VK_ERROR_UNKNOWN; });
  const auto no_commands =
      replace(vulkan::vk().BeginCommandBuffer, [](auto...) { return VK_ERROR_UNKNOWN; });
  expect_right(model);
  EXPECT_EQ(submissions, 1);
}

void expect_right_for(Model& model, int64_t batch) {
  std::vector<float> pixels(batch * 64);
  for (size_t i = 0; i < pixels.size(); ++i) pixels[i] = static_cast<float>(i * i % 17) / 17;
  const Tensor images(DType::Float32, {batch, 1, 8, 8}, pixels.data());
  const Tensor expected = Model(kDigits, kOnCpu).run({images}).at(0);
  EXPECT_TRUE(
      reports::difference(Array::of(model.run({images}).at(0)), Array::of(expected)).within(1e-4))
      << batch;
}

TEST(Model, ANewShapeInABucketNeedsNoPlanOrMemory) {
  Model model(kDigits, kOnGpu);
  expect_right_for(model, 100);
  const auto no_memory =
      replace(vulkan::vk().AllocateMemory, [](auto...) { return VK_ERROR_UNKNOWN; });
  const auto no_descriptors =
      replace(vulkan::vk().CreateDescriptorPool, [](auto...) { return VK_ERROR_UNKNOWN; });
  for (const int64_t batch : {99, 50, 101, 77}) expect_right_for(model, batch);
}

TEST(Model, BucketsCanBeCompiledAhead) {
  static int pipelines = 0;
  static const auto create = vulkan::vk().CreateComputePipelines;
  for (const Buckets buckets : {Buckets::Lazy, Buckets::Ahead}) {
    // A large GPU has other tiles for each bucket.
    const vulkan::Adapter& adapter = vulkan::adapters().at(0);
    DeviceProfile profile = adapter.profile;
    profile.cores = 100;
    Session session("digits", read_program(Source(kDigits), ""), {.buckets = buckets}, &adapter,
                    profile);
    pipelines = 0;
    const auto counted = replace(vulkan::vk().CreateComputePipelines, [](auto... arguments) {
      return ++pipelines, create(arguments...);
    });
    for (const int64_t batch : {1, 5, 60, 400})
      session.run(std::vector{cpu::filled(DType::Float32, {batch, 1, 8, 8}, 0.5)});
    EXPECT_EQ(pipelines == 0, buckets == Buckets::Ahead);
  }
}

TEST(Model, DeviceMemoryIsWhatThePlanSays) {
  const Session session(Source{kDigits}, kOnGpu);
  const std::string entry = fmt::format("\"peak_bytes\": {},", session.gpu()->device_bytes());
  EXPECT_NE(plan(kDigits, kOnGpu).json().find(entry), std::string::npos);
}

TEST(Model, ThreadsShareADeviceAndTakeTurnsOnAModel) {
  Model shared(kDigits, kOnGpu);
  std::vector<std::jthread> threads;
  for (int i = 0; i < 3; ++i) {
    threads.emplace_back([&] {
      Model own(kDigits, kOnGpu);
      for (int call = 0; call < 10; ++call) expect_right(call % 2 == 0 ? own : shared);
    });
  }
}

TEST(Fallback, ARefusedPipelineGetsAPlainerKernel) {
  static std::atomic<int> refusals = 1;
  static const auto create = vulkan::vk().CreateComputePipelines;
  const auto failing = replace(vulkan::vk().CreateComputePipelines, [](auto... arguments) {
    return refusals-- > 0 ? VK_ERROR_UNKNOWN : create(arguments...);
  });
  std::vector<std::string> notes;
  Options options = kOnGpu;
  options.on_note = [&](const std::string& text) { notes.push_back(text); };
  Model model(kDigits, options);
  expect_right(model);
  ASSERT_EQ(notes.size(), 1);
  EXPECT_NE(notes[0].find("a fault in Pumice or the driver: cannot create"), std::string::npos);
  EXPECT_NE(model.plan().json().find("in a plainer kernel, because cannot create its pipeline"),
            std::string::npos);
}

TEST(Fallback, OpsWithNoPipelineAtAllGoToTheCpuWithTheReason) {
  const auto failing =
      replace(vulkan::vk().CreateComputePipelines, [](auto...) { return VK_ERROR_UNKNOWN; });
  int notes = 0;
  Options options{.device = "0", .on_note = [&](const std::string&) { ++notes; }};
  Model model(kDigits, options);
  expect_right(model);
  EXPECT_EQ(notes, 1);
  EXPECT_NE(model.plan().json().find("\"gpu\": 0"), std::string::npos);
  EXPECT_NE(model.plan().text(true).find("cannot create its pipeline"), std::string::npos);
  options.compute_units = ComputeUnits::GpuOnly;
  EXPECT_THROW(Model(kDigits, options), Error);
}

TEST(Fallback, RunningOutOfMemoryIsAnErrorThatTheModelSurvives) {
  Model model(kDigits, kOnGpu);
  {
    const auto failing =
        replace(vulkan::vk().AllocateMemory, [](auto...) { return VK_ERROR_OUT_OF_DEVICE_MEMORY; });
    std::vector<float> images(3 * 64);
    EXPECT_THROW(model.run({Tensor(DType::Float32, {3, 1, 8, 8}, images.data())}), DeviceError);
    EXPECT_THROW(Model(kDigits, kOnGpu), DeviceError);
  }
  expect_right(model);
}

TEST(Fallback, ALostDeviceIsAnErrorAndALaterLoadOpensAnother) {
  Model model(kDigits, kOnGpu);
  {
    const auto failing =
        replace(vulkan::vk().QueueSubmit, [](auto...) { return VK_ERROR_DEVICE_LOST; });
    EXPECT_THROW(model.run({digit()}), DeviceError);
  }
  EXPECT_THROW(model.run({digit()}), DeviceError);
  Model again(kDigits, kOnGpu);
  expect_right(again);
}

TEST(Model, MemoryThatIsNotCoherentIsFlushedAndInvalidated) {
  static const auto query = vulkan::vk().GetPhysicalDeviceMemoryProperties;
  static int flushes = 0;
  static int invalidations = 0;
  const auto not_coherent =
      replace(vulkan::vk().GetPhysicalDeviceMemoryProperties, [](auto device, auto* memory) {
        query(device, memory);
        for (VkMemoryType& type : memory->memoryTypes)
          type.propertyFlags &= ~VK_MEMORY_PROPERTY_HOST_COHERENT_BIT;
      });
  Model model(kDigits, kOnGpu);
  expect_right(model);
  const auto flush =
      replace(vulkan::vk().FlushMappedMemoryRanges, [](auto...) { return ++flushes, VK_SUCCESS; });
  const auto invalidate = replace(vulkan::vk().InvalidateMappedMemoryRanges,
                                  [](auto...) { return ++invalidations, VK_SUCCESS; });
  expect_right(model);
  EXPECT_EQ(std::pair(flushes, invalidations), std::pair(1, 1));
}

TEST(Model, LongWorkIsCutIntoSubmissions) {
  static int submissions = 0;
  static const auto submit = vulkan::vk().QueueSubmit;
  const auto path = std::filesystem::path(testing::TempDir()) / "impatient.json";
  std::ofstream(path) << R"({"limits": {}, "tuning": {"flops_per_submission": 1e5}})";
  Model model(kDigits, {.device = "0", .target = path});
  expect_right(model);
  const auto counted = replace(vulkan::vk().QueueSubmit, [](auto... arguments) {
    return ++submissions, submit(arguments...);
  });
  expect_right(model);
  EXPECT_GE(submissions, 3);
}

TEST(DiskCache, ADamagedEntryIsAMissAndTheSizeIsBounded) {
  vulkan::trim_shader_cache(0);
  vulkan::write_cached_shader("key", {{1, 2, 3}, "driver data"});
  EXPECT_EQ(vulkan::read_cached_shader("key").value().pipeline, "driver data");
  const auto folder = cache_folder("shaders");
  const std::filesystem::path entry = *std::filesystem::directory_iterator(folder);
  std::fstream(entry, std::ios::in | std::ios::out).seekp(20) << 'x';
  EXPECT_FALSE(vulkan::read_cached_shader("key"));
  vulkan::trim_shader_cache(1);
  EXPECT_TRUE(std::filesystem::is_empty(folder));
}

}  // namespace
}  // namespace pumice
