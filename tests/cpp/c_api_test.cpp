// The C API on Pumice's own devices.
#include <numeric>

#include "base/bytes.h"
#include "c_handles.h"

namespace pumice::c_test {
namespace {

struct CApi : testing::TestWithParam<const char*> {
  const bool is_on_cpu = GetParam() == std::string("cpu");
  const std::shared_ptr<pumice_options> options = options_with({{"device", GetParam()}});
  const ModelHandle summing = summing_model({}, is_on_cpu ? nullptr : &vulkan::adapters().at(0));
  Floats x = square_of(1);
  Floats sum = square_of(0);
  std::vector<TensorHandle> inputs{wrapped({.data = x.data()}, {kSide, kSide}),
                                   wrapped({.data = sum.data()}, {kSide, kSide})};

  ModelHandle load(const pumice_source& source) const {
    return made(pumice_model_free, pumice_model_load, nullptr, &source, options.get());
  }
  static float calls_of(const ModelHandle& model) {
    return floats_of(made(pumice_tensor_free, pumice_model_get_state, model.get(), "calls"))[0];
  }
};

pumice_error* with_one(const auto& function, const ModelHandle& model, const char* name,
                       const TensorHandle& tensor, int borrows = 0) {
  pumice_tensor* raw = tensor.get();
  const pumice_named_tensors named{sizeof(named), 1, &name, &raw, borrows};
  return function(model.get(), &named);
}

std::string taken(const auto& function, const auto&... arguments) {
  return made(pumice_text_free, function, arguments...).get();
}

TEST_P(CApi, LoadsDescribesPlansAndRunsAsCppDoes) {
  const Bytes file = read_file(kDigits.path);
  const ModelHandle model =
      load({sizeof(pumice_source), nullptr, file.data.data(), file.data.size()});
  Model expected(kDigits.path, {.device = GetParam()});
  EXPECT_EQ(pumice_model_device(model.get()), expected.device());
  EXPECT_STREQ(pumice_model_method_name(model.get(), 0), "model");
  EXPECT_EQ(pumice_model_method_name(model.get(), 1), nullptr);
  EXPECT_PRED_FORMAT2(testing::IsSubstring, "arguments", pumice_model_signature(model.get()));
  ASSERT_EQ(pumice_model_count(model.get(), PUMICE_WEIGHTS), expected.weights().size());
  pumice_tensor_info info{sizeof(info)};
  ok(pumice_model_describe(model.get(), PUMICE_INPUTS, 0, &info));
  EXPECT_EQ(info.name, expected.inputs()[0].name);
  EXPECT_EQ(Extents(info.shape, info.shape + info.rank), expected.inputs()[0].shape);
  EXPECT_FALSE(info.is_written);
  ok(pumice_model_describe(summing.get(), PUMICE_INPUTS, 1, &info));
  EXPECT_TRUE(info.is_written);

  for (const auto& [format, part] : std::map<int, const char*>{{PUMICE_PLAN_JSON, "format_version"},
                                                               {PUMICE_PLAN_OPS, "aten.linear"},
                                                               {PUMICE_PLAN_HTML, "<script"}}) {
    EXPECT_PRED_FORMAT2(testing::IsSubstring, part, taken(pumice_model_plan, model.get(), format));
    EXPECT_PRED_FORMAT2(testing::IsSubstring, part,
                        taken(pumice_plan, &kDigits, options.get(), format));
  }
  EXPECT_EQ(taken(pumice_devices_json), devices_json());
  EXPECT_STREQ(pumice_version(), PUMICE_VERSION);

  std::iota(x.begin(), x.end(), 0);
  const Tensor scores = expected.run({Tensor(DType::Float32, {1, 1, 8, 8}, x.data())})[0];
  const ModelHandle same = made(pumice_model_free, pumice_model_method, model.get(), "model");
  EXPECT_EQ(first_output(same, {wrapped({.data = x.data()}, {1, 1, 8, 8})}),
            Floats(scores.data<float>(), scores.data<float>() + scores.size()));
}

TEST_P(CApi, OutputsGoToStridedMemoryOrOverAnInput) {
  Floats wide(2 * kSide * kSide, -1);
  const Extents every_other{2 * kSide, 2};
  std::vector outputs{wrapped({.data = wide.data(), .strides = every_other.data()}, {kSide, kSide}),
                      inputs[0]};
  ok(try_run(summing, inputs, outputs));
  for (size_t i = 0; i < wide.size(); ++i) ASSERT_EQ(wide[i], i % 2 == 0 ? 16 : -1);
  EXPECT_EQ(x, square_of(16));
  EXPECT_EQ(sum, square_of(16));
  EXPECT_EQ(pumice_tensor_data(outputs[1].get()), x.data());
  EXPECT_EQ(pumice_tensor_dtype(outputs[1].get()), PUMICE_FLOAT32);
}

TEST_P(CApi, ARefusedCallWritesNothing) {
  Floats y = square_of(-1);
  const TensorHandle target = wrapped({.data = y.data()}, {kSide, kSide});
  const auto refuse = [&](std::vector<TensorHandle> outputs, const char* why) {
    EXPECT_REFUSED(try_run(summing, inputs, outputs), why);
    EXPECT_EQ(y, square_of(-1));
    EXPECT_EQ(sum, square_of(0));
    EXPECT_EQ(calls_of(summing), 0);
  };
  refuse({target}, "gives 2 outputs");
  refuse({target, target}, "shares memory");
  refuse({target, inputs[1]}, "shares memory");
  refuse({target, wrapped({.data = x.data()}, {kSide})}, "but its tensor is float32[8]");
  x[0] = -100;
  refuse({target, nullptr}, "not positive");
}

TEST_P(CApi, ACallIsCancelledAtAnyCheckpointAndChangesNothing) {
  const pumice_should_stop count_down = [](void* left) {
    return int{(*static_cast<int*>(left))-- == 0};
  };
  int cancelled = 0;
  for (;; ++cancelled) {
    int left = cancelled;
    std::vector<TensorHandle> outputs(2);
    const std::string error =
        text_of(try_run(summing, inputs, outputs, {.should_stop = count_down, .user = &left}));
    if (error.empty()) break;
    ASSERT_EQ(error, "4: it was cancelled");
    ASSERT_TRUE(!outputs[0] && sum == square_of(0) && calls_of(summing) == 0);
  }
  EXPECT_GT(cancelled, 0);
  EXPECT_EQ(calls_of(summing), 1);

  int left = 0;
  ok(pumice_options_should_stop(options.get(), count_down, &left));
  pumice_model* model = nullptr;
  EXPECT_REFUSED(pumice_model_load(nullptr, &kDigits, options.get(), &model), "4: ");
}

TEST_P(CApi, StateIsReadSetAndResetForEachInstance) {
  const ModelHandle other = made(pumice_model_free, pumice_model_instance, summing.get());
  float forty = 40;
  ok(with_one(pumice_model_set_state, summing, "calls", wrapped({.data = &forty}, {1})));
  first_output(summing, inputs);
  EXPECT_EQ(calls_of(summing), 41);
  EXPECT_EQ(calls_of(other), 0);
  EXPECT_REFUSED(with_one(pumice_model_set_state, summing, "cals", inputs[0]), "such as calls");
  EXPECT_REFUSED(with_one(pumice_model_set_state, summing, "calls", inputs[0]),
                 "must be float32[1]");
  ok(pumice_model_reset(summing.get()));
  EXPECT_EQ(calls_of(summing), 0);
}

TEST_P(CApi, BorrowedWeightsAreReleasedWhenReplacedAndNeedNoPipeline) {
  const vulkan::Api original = vulkan::vk();
  vulkan::vk().CreateComputePipelines = [](auto...) { return VK_ERROR_UNKNOWN; };
  const auto restore = [&](void*) { vulkan::vk() = original; };
  const std::shared_ptr<void> at_exit(nullptr, restore);
  Floats weight = square_of(3);
  int releases = 0;
  const auto lend = [&] {
    const pumice_memory memory{.data = weight.data(),
                               .release = [](void* count) { ++*static_cast<int*>(count); },
                               .user = &releases};
    ok(with_one(pumice_model_set_weights, summing, "layer.weight", wrapped(memory, {kSide, kSide}),
                1));
  };
  lend();
  EXPECT_EQ(first_output(summing, inputs), square_of(24));
  EXPECT_EQ(releases, 0);
  // The same memory with other values is another weight.
  std::ranges::fill(weight, 5);
  lend();
  EXPECT_EQ(first_output(summing, inputs), square_of(40));
  EXPECT_EQ(releases, 1);
  ok(with_one(pumice_model_set_weights, summing, "layer.weight", inputs[0]));
  std::ranges::fill(x, 2);
  EXPECT_EQ(first_output(summing, inputs), square_of(16));
  EXPECT_EQ(releases, 2);
  EXPECT_EQ(calls_of(summing), 3);
}

TEST_P(CApi, KeptTensorsAreWrittenInPlaceAndEqualResultsAreApart) {
  inputs[1] = made(pumice_tensor_free, pumice_model_to_device, summing.get(), inputs[1].get());
  std::vector<TensorHandle> kept(2);
  ok(try_run(summing, inputs, kept, {.keeps_on_device = 1}));
  EXPECT_EQ(pumice_tensor_data(kept[1].get()) != nullptr, is_on_cpu);
  EXPECT_EQ(floats_of(inputs[1]), square_of(16));
  first_output(summing, {inputs[0], kept[0]});
  EXPECT_EQ(floats_of(kept[0]), square_of(32));
  EXPECT_EQ(floats_of(kept[1]), square_of(16));
  EXPECT_EQ(sum, square_of(0));
}

INSTANTIATE_TEST_SUITE_P(EachUnit, CApi, testing::Values("cpu", "0"));

TEST(CErrors, StructsMayGrow) {
  struct Later {
    pumice_source known;
    int64_t added;
  } later{kDigits, 0};
  later.known.size = sizeof(later);
  const auto options = options_with({{"device", "cpu"}});
  const auto load = [&] {
    pumice_model* model = nullptr;
    pumice_error* error = pumice_model_load(nullptr, &later.known, options.get(), &model);
    pumice_model_free(model);
    return error;
  };
  EXPECT_EQ(text_of(load()), "");
  later.added = 1;
  EXPECT_REFUSED(load(), "a field of a later release");
  later.known.size = 0;
  EXPECT_REFUSED(load(), "Set it to the struct's sizeof");
}

TEST(CErrors, BadArgumentsAreValues) {
  const auto options = options_with({{"device", "no such device"}, {"operator_blocklist", "a, b"}});
  EXPECT_EQ(options->options.operator_blocklist, (std::vector<std::string>{"a", "b"}));
  pumice_model* model = nullptr;
  EXPECT_REFUSED(pumice_model_load(nullptr, &kDigits, options.get(), &model),
                 "3: no device matches");
  EXPECT_REFUSED(pumice_model_load(nullptr, nullptr, nullptr, &model), "2: pumice_source is NULL");
  EXPECT_REFUSED(pumice_model_load(nullptr, &kDigits, nullptr, nullptr), "is NULL");
  EXPECT_REFUSED(pumice_model_run(nullptr, nullptr), "is NULL");
  EXPECT_REFUSED(pumice_options_set(options.get(), "precision", "fp8"), "must be one of");
  EXPECT_REFUSED(pumice_options_set(options.get(), "colour", "red"), "no option colour");

  const auto wrap = [](pumice_memory memory) {
    memory.size = sizeof(memory);
    memory.release = [](void*) { ADD_FAILURE() << "released after an error"; };
    pumice_tensor* tensor = nullptr;
    return pumice_tensor_wrap(&memory, &tensor);
  };
  alignas(float) char bytes[8];
  const int64_t negative = -1;
  EXPECT_REFUSED(wrap({.dtype = 99}), "no dtype 99");
  EXPECT_REFUSED(wrap({.rank = 1}), "shape is NULL");
  EXPECT_REFUSED(wrap({.rank = 1, .shape = &negative}), "not a possible shape");
  EXPECT_REFUSED(wrap({}), "neither data nor a buffer");
  EXPECT_REFUSED(wrap({.dtype = PUMICE_FLOAT32, .data = bytes + 1}), "not aligned");
}

TEST(CErrors, NotesGoToTheCaller) {
  const auto options = options_with({{"device", "cpu"}, {"operator_blocklist", "aten.absent"}});
  std::string notes;
  const auto hear = [](const char* note, void* all) { *static_cast<std::string*>(all) += note; };
  ok(pumice_options_on_note(options.get(), hear, &notes));
  made(pumice_model_free, pumice_model_load, nullptr, &kDigits, options.get());
  EXPECT_PRED_FORMAT2(testing::IsSubstring, "aten.absent", notes);
}

}  // namespace
}  // namespace pumice::c_test
