#include "backends/vulkan/submissions.h"

#include <gtest/gtest.h>

#include "backends/vulkan/stream.h"

namespace pumice::vulkan {
namespace {

// A letter for each transfer and dispatch. A submission ends in a bar, in `!` if it is awaited, or
// in
// `>` if it is a head start.
std::string outline_of(const CommandStage& stage, bool has_head_starts = false) {
  const DeviceProfile profile;
  std::string text;
  for (const Submission& each :
       cut_into_submissions({.stages = {stage}}, {profile, {}, false, has_head_starts})) {
    for (const Step& step : each.steps) {
      if (step.kind == Step::Kind::Dispatch) text += 'k';
      if (step.kind == Step::Kind::Upload) text += static_cast<char>('A' + step.index);
      if (step.kind == Step::Kind::Download) text += static_cast<char>('a' + step.index);
    }
    text += each.is_awaited ? '!' : (each.is_head_start ? '>' : '|');
  }
  return text;
}

std::vector<Dispatch> chain(int count) {
  return {size_t(count), {.needs_barrier = true, .workgroups = 1}};
}

TEST(Submissions, SmallTransfersGoWithAllTheKernels) {
  EXPECT_EQ(
      outline_of(
          {.uploads = {{0, 64, 0}, {1, 64, 2}}, .dispatches = chain(3), .downloads = {{2, 64, 1}}}),
      "ABkkkc!");
}

TEST(Submissions, LargeTransfersGoInPiecesBesideTheirKernels) {
  EXPECT_EQ(outline_of({.uploads = {{0, 2 << 20, 0}, {1, 1 << 20, 2}},
                        .dispatches = chain(3),
                        .downloads = {{2, 1 << 20, 1}, {3, 5 << 20, 3}}}),
            "A|Akc|k|Bkd|d|d!");
}

TEST(Submissions, TheFirstKernelsOfANewShapeGetAHeadStart) {
  EXPECT_EQ(outline_of({.dispatches = chain(14)}, true), "kkkkkk>kkkkkkkk!");
  EXPECT_EQ(outline_of({.dispatches = chain(9)}, true), "kkkkkkkkk!");
}

TEST(Streams, TakeTheLeastBusyQueue) {
  static std::vector<VkQueue> used;
  static std::array<char, 2> queues;
  Api api = vk();
  api.CreateDevice = [](auto...) { return VK_SUCCESS; };
  api.DestroyDevice = [](auto...) {};
  api.GetDeviceQueue = [](auto, auto, auto index, auto* queue) {
    *queue = reinterpret_cast<VkQueue>(&queues.at(index));
  };
  api.QueueSubmit = [](auto queue, auto...) { return used.push_back(queue), VK_SUCCESS; };
  api.QueueWaitIdle = [](auto) { return VK_SUCCESS; };
  Device device(Adapter{.api = std::make_shared<Api>(api), .queue_count = 2});
  std::array<std::optional<Stream>, 3> streams;
  const auto queue_of_new = [&](int index) {
    streams.at(index).emplace(device).submit({}, VK_NULL_HANDLE);
    return reinterpret_cast<char*>(used.back()) - queues.data();
  };
  EXPECT_EQ(queue_of_new(0), 0);
  EXPECT_EQ(queue_of_new(1), 1);
  EXPECT_EQ(queue_of_new(2), 0);
  streams[1].reset();
  EXPECT_EQ(queue_of_new(1), 1);
}

}  // namespace
}  // namespace pumice::vulkan
