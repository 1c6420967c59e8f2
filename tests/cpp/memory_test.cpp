// The memory plan against a plain replay, which notes what each byte range holds.
#include "compiler/schedule/memory.h"

#include <gtest/gtest.h>

#include <algorithm>

#include "compiler/compile.h"
#include "frontends/program_file.h"

namespace pumice {
namespace {

class Replay {
 public:
  Replay(const Schedule& schedule, const CommandList& plan) : schedule_(schedule), plan_(plan) {}

  void run() {
    for (size_t index = 0; index < schedule_.stages.size(); ++index) {
      const Stage& stage = schedule_.stages[index];
      for (const BufferId id : stage.uploads) write(id);
      unordered_.clear();
      for (const Dispatch& dispatch : plan_.stages[index].dispatches) run(dispatch);
      for (const BufferId id : stage.downloads) read(id);
    }
    for (const Stage& stage : schedule_.stages) {
      for (const UndoLog& log : stage.undo_logs) read(log.values), read(log.positions);
    }
  }

 private:
  bool overlap(BufferId a, BufferId b) const { return plan_.buffers[a].overlaps(plan_.buffers[b]); }

  void write(BufferId id) {
    std::erase_if(intact_, [&](BufferId other) { return overlap(id, other); });
    intact_.insert(id);
  }

  void read(BufferId id) const {
    EXPECT_TRUE(schedule_.buffers[id].arena != Arena::Activations || intact_.contains(id)) << id;
  }

  void run(const Dispatch& dispatch) {
    const Kernel& kernel = schedule_.kernels[dispatch.kernel];
    if (dispatch.needs_barrier) unordered_.clear();
    for (const Kernel* other : unordered_) {
      for (const auto& [writer, user] : {std::pair{other, &kernel}, {&kernel, other}}) {
        for (const BufferId written : writer->writes()) {
          for (const BufferId used : joined(user->reads(), user->writes()))
            EXPECT_FALSE(overlap(written, used)) << "kernel " << dispatch.kernel;
        }
      }
    }
    unordered_.push_back(&kernel);
    // Writes come first, since a kernel's threads do not wait for each other to read.
    for (const BufferId id : kernel.writes()) write(id);
    for (const BufferId id : kernel.reads()) read(id);
  }

  const Schedule& schedule_;
  const CommandList& plan_;
  std::set<BufferId> intact_;
  std::vector<const Kernel*> unordered_;  // since the last barrier
};

TEST(MemoryPlan, NothingIsOverwrittenBeforeItIsReadOrWithoutABarrier) {
  for (const char* name : {"convnet", "encoder", "llama", "llama_hf", "assorted", "ragged"}) {
    for (const char* target : {"nvidia-hopper", "android-baseline"}) {
      SCOPED_TRACE(fmt::format("{} on {}", name, target));
      const Executable executable = compile(
          read_program(Source(fmt::format("{}/{}-plain.pte", PUMICE_TEST_PROGRAMS, name)), ""),
          load_target(target), {.options = {.precision = Precision::Fp16}});
      const Schedule& schedule = executable.schedule;
      ASSERT_FALSE(schedule.kernels.empty());
      const CommandList plan =
          plan_memory(schedule, executable.profile, executable.program->example_sizes());
      Replay(schedule, plan).run();
    }
  }
}

TEST(MemoryPlan, TheSameHoldsByAddressAndAcrossAllocations) {
  for (const char* name : {"convnet", "encoder", "llama"}) {
    SCOPED_TRACE(name);
    DeviceProfile profile = load_target("adreno");
    const Executable executable = compile(
        read_program(Source(fmt::format("{}/{}-plain.pte", PUMICE_TEST_PROGRAMS, name)), ""),
        profile, {});
    const Sizes sizes = executable.program->example_sizes();
    const CommandList usual = plan_memory(executable.schedule, profile, sizes);
    profile.limits.binding_bytes = 256;
    profile.limits.push_constant_bytes = 256;
    profile.limits.allocation_bytes = std::ranges::max(usual.buffers, {}, &Range::bytes).bytes;
    for (const bool keep_all : {false, true}) {
      const CommandList plan =
          plan_memory(executable.schedule, profile, sizes, keep_all ? Fit::KeepAll : Fit::Tight);
      EXPECT_LE(std::ranges::max(plan.activation_allocations), profile.limits.allocation_bytes);
      EXPECT_TRUE(!keep_all || plan.activation_allocations.size() > 1);
      EXPECT_FALSE(plan.stages.at(0).dispatches.at(0).reach.addressed.empty());
      Replay(executable.schedule, plan).run();
    }
  }
}

}  // namespace
}  // namespace pumice
