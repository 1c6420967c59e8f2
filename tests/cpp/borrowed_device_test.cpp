// The C API on a device that its caller made.
#include "c_handles.h"

namespace pumice::c_test {
namespace {

// What Pumice does through the lender's functions.
struct Seen {
  PFN_vkQueueSubmit submit;
  PFN_vkCmdCopyBuffer copy;
  PFN_vkMapMemory map;
  PFN_vkBindBufferMemory bind;
  std::map<VkDeviceMemory, VkBuffer> bound;
  std::set<VkBuffer> mapped;
  VkDeviceSize bytes_through_host = 0;
  int submissions = 0;
  bool is_locked = false;
} seen;

PFN_vkVoidFunction find_watched(VkInstance instance, const char* name) {
  const PFN_vkVoidFunction real = vulkan::vk().GetInstanceProcAddr(instance, name);
  const auto watch = [&]<typename Function>(Function& kept,
                                            std::type_identity_t<Function> watcher) {
    kept = reinterpret_cast<Function>(real);
    return reinterpret_cast<PFN_vkVoidFunction>(watcher);
  };
  const std::string_view wanted = name;
  if (wanted == "vkQueueSubmit") {
    return watch(seen.submit, [](auto... arguments) {
      EXPECT_TRUE(seen.is_locked);
      return ++seen.submissions, seen.submit(arguments...);
    });
  }
  if (wanted == "vkBindBufferMemory") {
    return watch(seen.bind, [](auto device, auto buffer, auto memory, auto offset) {
      seen.bound[memory] = buffer;
      seen.mapped.erase(buffer);
      return seen.bind(device, buffer, memory, offset);
    });
  }
  if (wanted == "vkMapMemory") {
    return watch(seen.map, [](auto device, auto memory, auto... rest) {
      seen.mapped.insert(seen.bound.at(memory));
      return seen.map(device, memory, rest...);
    });
  }
  if (wanted == "vkCmdCopyBuffer") {
    return watch(seen.copy, [](auto commands, auto from, auto to, auto count, auto regions) {
      if (seen.mapped.contains(from) || seen.mapped.contains(to))
        seen.bytes_through_host += regions->size;
      seen.copy(commands, from, to, count, regions);
    });
  }
  return real;
}

// The lender has an instance of its own, and a device with no feature enabled.
struct Borrowed : testing::Test {
  static constexpr int64_t kSquareBytes = kSide * kSide * sizeof(float);

  static vulkan::Adapter with_no_features(const vulkan::Api& api) {
    VkPhysicalDevice first = vulkan::list_of<VkPhysicalDevice>(
        [&](auto... out) { api.EnumeratePhysicalDevices(api.instance, out...); })[0];
    const VkDeviceCreateInfo nothing{};
    return vulkan::adapter_within(
        api, first, {VK_API_VERSION_1_1, vulkan::adapters().at(0).queue_family, nothing});
  }

  Borrowed() {
    seen = {};
    api.GetDeviceQueue(*lender, queue_info.queueFamilyIndex, 0, &lent.queue);
    context = made(pumice_context_free, pumice_context_borrow, &lent);
  }

  TensorHandle in_buffer(int square, float value) const {
    std::fill_n(reinterpret_cast<float*>(buffer.data() + square * kSquareBytes), kSide * kSide,
                value);
    buffer.flush();
    return wrapped({.context = context.get(),
                    .buffer = *buffer,
                    .offset = static_cast<uint64_t>(square * kSquareBytes),
                    .range = kSquareBytes},
                   {kSide, kSide});
  }
  Floats square(int position) const {
    buffer.invalidate();
    const auto* first = reinterpret_cast<const float*>(buffer.data() + position * kSquareBytes);
    return {first, first + kSide * kSide};
  }
  ModelHandle summing(const Options& options = {}) const {
    return summing_model(options, &context->pool->device()->adapter());
  }

  static inline const vulkan::Api& own_instance() {
    static const vulkan::Api started = vulkan::load_api({"libvulkan.so.1"});
    return started;
  }
  const vulkan::Api& api = own_instance();
  vulkan::Device lender{with_no_features(api)};
  const vulkan::Memory buffer{lender, 4 * kSquareBytes, vulkan::Memory::Place::Host};
  const VkDeviceQueueCreateInfo queue_info{.queueFamilyIndex = lender.adapter().queue_family};
  const VkDeviceCreateInfo create_info{.queueCreateInfoCount = 1, .pQueueCreateInfos = &queue_info};
  pumice_vulkan lent{.size = sizeof(pumice_vulkan),
                     .get_instance_proc_addr = find_watched,
                     .instance = api.instance,
                     .api_version = VK_API_VERSION_1_3,
                     .physical_device = lender.adapter().handle,
                     .device = *lender,
                     .create_info = &create_info,
                     .queue_family = queue_info.queueFamilyIndex,
                     .lock_queue = [](void*) { EXPECT_FALSE(std::exchange(seen.is_locked, true)); },
                     .unlock_queue = [](void*) { seen.is_locked = false; }};
  std::shared_ptr<pumice_context> context;
};

TEST_F(Borrowed, OnlyWhatWasEnabledIsUsed) {
  const Features& features = context->pool->device()->adapter().profile.features;
  EXPECT_FALSE(features.subgroups || features.narrow_storage || features.cooperative_matrix);
  EXPECT_PRED_FORMAT2(testing::IsSubstring, "subgroups is off",
                      made(pumice_text_free, pumice_context_json, context.get()).get());

  VkPhysicalDevice8BitStorageFeatures bytes{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_8BIT_STORAGE_FEATURES,
                                            nullptr, VK_TRUE};
  const VkPhysicalDeviceVulkan11Features halves{
      VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_1_FEATURES, &bytes, VK_TRUE};
  const VkDeviceCreateInfo both{.pNext = &halves};
  for (const uint32_t version : {VK_API_VERSION_1_1, VK_API_VERSION_1_2}) {
    const vulkan::Adapter adapter =
        vulkan::adapter_within(api, lent.physical_device, {version, lent.queue_family, both});
    EXPECT_EQ(adapter.profile.features.narrow_storage, version == VK_API_VERSION_1_2);
  }
}

TEST_F(Borrowed, BuffersNeverGoThroughTheHostInEitherPrecision) {
  for (const Precision precision : {Precision::Model, Precision::Fp16}) {
    const ModelHandle model = summing({.precision = precision});
    ASSERT_EQ(model->session.usual_executable()->rounded_inputs.empty(),
              precision == Precision::Model);
    const std::vector inputs{in_buffer(0, 1), in_buffer(1, 5)};
    std::vector outputs{in_buffer(2, -1), inputs[0]};
    seen.bytes_through_host = 0;
    ok(try_run(model, inputs, outputs));
    EXPECT_LT(seen.bytes_through_host, 16);  // which are the assertion's
    EXPECT_EQ(square(0), square_of(16));
    EXPECT_EQ(square(1), square_of(21));
    EXPECT_EQ(square(2), square_of(16));
    ok(try_run(model, inputs, outputs));
    EXPECT_EQ(floats_of(inputs[1]), square_of(21 + 256));
  }
  EXPECT_GT(seen.submissions, 0);
}

TEST_F(Borrowed, OpsOnTheCpuSeeTheBuffersLatestContents) {
  const ModelHandle model = summing({.operator_blocklist = {"aten.mm", "aten.add_"}});
  const std::vector inputs{in_buffer(0, 1), in_buffer(1, 0)};
  EXPECT_EQ(first_output(model, inputs), square_of(16));
  in_buffer(0, 2);
  EXPECT_EQ(first_output(model, inputs), square_of(32));
  EXPECT_EQ(square(1), square_of(48));
}

TEST_F(Borrowed, ARefusedCallWritesNothing) {
  const ModelHandle model = summing();
  const std::vector inputs{in_buffer(0, -1), in_buffer(1, 5)};
  std::vector outputs{in_buffer(2, 7), in_buffer(3, 9)};
  EXPECT_REFUSED(try_run(model, inputs, outputs), "not positive");
  EXPECT_REFUSED(try_run(model, {inputs[1], inputs[1]}, outputs), "shares memory with x");
  std::vector twice{outputs[0], in_buffer(2, 7)};
  EXPECT_REFUSED(try_run(model, inputs, twice), "shares memory");
  const ModelHandle elsewhere = summing_model({}, &vulkan::adapters().at(0));
  EXPECT_REFUSED(try_run(elsewhere, inputs, outputs), "on the model's own device");
  EXPECT_EQ(square(1), square_of(5));
  EXPECT_EQ(square(2), square_of(7));
  EXPECT_EQ(square(3), square_of(9));
}

TEST_F(Borrowed, AModelOutlivesItsContextAndBadLoansAreRefused) {
  const ModelHandle model =
      made(pumice_model_free, pumice_model_load, context.get(), &kDigits, nullptr);
  pumice_model* other = nullptr;
  EXPECT_REFUSED(
      pumice_model_load(context.get(), &kDigits, options_with({{"device", "0"}}).get(), &other),
      "the context is the device");
  EXPECT_THROW(wrapped({.context = context.get(), .buffer = *buffer, .range = 3}, {1}),
               std::logic_error);
  context.reset();
  Floats image = square_of(1);
  EXPECT_EQ(first_output(model, {wrapped({.data = image.data()}, {1, 1, 8, 8})}).size(), 10);

  pumice_context* refused = nullptr;
  lent.queue_family = 99;
  EXPECT_REFUSED(pumice_context_borrow(&lent, &refused), "no queue of family 99");
  lent.unlock_queue = nullptr;
  EXPECT_REFUSED(pumice_context_borrow(&lent, &refused), "only one of");
  lent.device = nullptr;
  EXPECT_REFUSED(pumice_context_borrow(&lent, &refused), "needs all its handles");
}

}  // namespace
}  // namespace pumice::c_test
