// How inputs and results get between the host and the device.
#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <set>

#include "programs.h"
#include "replace.h"
#include "runtime/session.h"

namespace pumice::crossings {
namespace {

constexpr int64_t kSmall = 100;
constexpr int64_t kLarge = 50'000;

Session negating(int64_t size, bool has_mapped_memory = true, int results = 1) {
  SourceProgram program;
  program.name = "forward";
  program.inputs = {{"x", {DType::Float32, {size}}}};
  program.graph.inputs = {"x"};
  add_op(program, "y", "aten.neg.default", {value("x")});
  program.output_names = {"y"};
  while (std::ssize(program.output_names) < results) {
    const std::string& name = program.output_names.emplace_back(program.output_names.back() + "'");
    add_op(program, name.c_str(), "aten.add.Tensor", {value("x"), {double(name.size())}});
  }
  for (const std::string& name : program.output_names)
    program.graph.outputs.push_back(value(name.c_str()));
  program.output_targets.resize(results);
  const vulkan::Adapter& adapter = vulkan::adapters().at(0);
  DeviceProfile profile = adapter.profile;
  profile.features.mapped_memory &= has_mapped_memory;
  return {"negating", program, {.compute_units = ComputeUnits::GpuOnly}, &adapter, profile};
}

int submissions = 0;
int allocations = 0;
int imports = 0;
bool refuses_imports = false;
VkBuffer latest_buffer = VK_NULL_HANDLE;
std::set<VkBuffer> imported;
std::set<VkBuffer> copied_to;

class Crossings : public testing::Test {
 protected:
  Crossings() {
    static const vulkan::Api real = vulkan::vk();
    vulkan::Api& vk = vulkan::vk();
    refuses_imports = false;
    imported.clear();
    start_counting();
    spies_ = {replace(vk.QueueSubmit,
                      [](auto... all) { return ++submissions, real.QueueSubmit(all...); }),
              replace(vk.GetBufferMemoryRequirements,
                      [](auto device, auto buffer, auto* needs) {
                        real.GetBufferMemoryRequirements(device, latest_buffer = buffer, needs);
                        imported.erase(buffer);
                      }),
              replace(vk.AllocateMemory,
                      [](auto device, const auto* info, auto... rest) {
                        const auto* next = static_cast<const VkBaseInStructure*>(info->pNext);
                        ++allocations;
                        if (next &&
                            next->sType == VK_STRUCTURE_TYPE_IMPORT_MEMORY_HOST_POINTER_INFO_EXT) {
                          ++imports;
                          if (refuses_imports) return VK_ERROR_INVALID_EXTERNAL_HANDLE;
                          imported.insert(latest_buffer);
                        }
                        return real.AllocateMemory(device, info, rest...);
                      }),
              replace(vk.CmdCopyBuffer, [](auto commands, auto from, auto to, auto... rest) {
                copied_to.insert(to);
                real.CmdCopyBuffer(commands, from, to, rest...);
              })};
  }

  static void start_counting() {
    submissions = allocations = imports = 0;
    copied_to.clear();
  }

  // With other numbers each time, so that a stale result is a wrong one.
  Tensor expect_right(Session& model) {
    const Extents shape = model.executable().inputs().at(0).shape;
    const Tensor result = model.run(std::vector{filled(shape, ++calls_)}).at(0);
    EXPECT_EQ(std::count(result.data<float>(), result.data<float>() + shape[0], -calls_), shape[0]);
    return result;
  }

  static bool copies_to_imported_memory() {
    return std::ranges::find_first_of(copied_to, imported) != copied_to.end();
  }

 private:
  float calls_ = 0;
  std::vector<std::shared_ptr<void>> spies_;
};

TEST_F(Crossings, SmallTensorsNeedNoCopy) {
  for (const bool has_mapped_memory : {true, false}) {
    start_counting();
    Session model = negating(kSmall, has_mapped_memory);
    expect_right(model);
    EXPECT_EQ(copied_to.size(), has_mapped_memory ? 0 : 1);
  }
}

TEST_F(Crossings, ALargeResultIsCopiedToWhereItStays) {
  Session model = negating(kLarge);
  start_counting();
  Tensor held = expect_right(model);
  held = expect_right(model);
  EXPECT_TRUE(copies_to_imported_memory());
  const auto no_commands =
      replace(vulkan::vk().BeginCommandBuffer, [](auto...) { return VK_ERROR_UNKNOWN; });
  for (int call = 0; call < 10; ++call) held = expect_right(model);
  EXPECT_EQ(std::pair(allocations, submissions), std::pair(0, 12));
}

TEST_F(Crossings, ACallerWhoKeepsEveryResultPaysForNoImports) {
  Session model = negating(kLarge);
  start_counting();
  std::vector<Tensor> kept;
  while (kept.size() < 20) kept.push_back(expect_right(model));
  EXPECT_EQ(imports, 0);
}

TEST_F(Crossings, OnlyAFewOfManyResultsAreImported) {
  Session model = negating(kLarge, true, 20);
  for (int call = 0; call < 10; ++call) expect_right(model);
  EXPECT_EQ(imports, 16);
}

TEST_F(Crossings, MemoryThatTheDriverRefusesIsFilledByTheHost) {
  refuses_imports = true;
  Session model = negating(kLarge);
  for (int call = 0; call < 20; ++call) expect_right(model);
  EXPECT_EQ(imports, 1);
}

TEST_F(Crossings, AfterAForkMemoryIsImportedAnew) {
  Session model = negating(kLarge);
  const Tensor result = expect_right(model);
  const pid_t child = fork();
  if (child == 0) _exit(*result.data<float>() == -1 ? 0 : 1);
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
  start_counting();
  expect_right(model);
  EXPECT_FALSE(copies_to_imported_memory());
  for (int call = 0; call < 20; ++call) expect_right(model);
  EXPECT_EQ(imports, 1);
}

}  // namespace
}  // namespace pumice::crossings
