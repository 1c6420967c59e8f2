#include "api/c/handles.h"
#include "api/stoppable.h"
#include "base/os/paths.h"
#include "reports/plan.h"

namespace pumice::c {
namespace {

Source open_source(const pumice_source& given) {
  if (!given.path == !given.bytes) fail("pumice_source needs either a path or bytes");
  return given.path
             ? Source(utf8_path(given.path))
             : Source::copy_of({static_cast<const std::byte*>(given.bytes), given.byte_count});
}

NamedWeights read_weights(const pumice_named_tensors* weights) {
  const pumice_named_tensors given = read_struct(weights, "pumice_named_tensors");
  return as_weights(read_named_tensors(given), given.borrows ? Holding::Borrow : Holding::Copy);
}

Session load_on(const pumice_context* context, const pumice_source& given, const Options& options) {
  const Source source = open_source(given);
  const NamedWeights weights = given.weights ? read_weights(given.weights) : NamedWeights();
  if (!context) return {source, options, weights};
  if (!options.device.empty() || options.compute_units == ComputeUnits::CpuOnly)
    fail("the context is the device, so the options may neither name one nor be cpu_only");
  return {source, options, &context->pool->device()->adapter(), weights};
}

// Does `work` with the model's session, under the `should_stop` of its options.
template <typename Handle>
auto with_session(Handle* model, const auto& work) {
  auto& session = required(model, "model").session;
  return stoppable(session.executable().options.should_stop, [&] { return work(session); });
}

std::string formatted(const Plan& plan, int32_t format) {
  switch (format) {
    case PUMICE_PLAN_JSON: return plan.json();
    case PUMICE_PLAN_SUMMARY: return plan.text();
    case PUMICE_PLAN_FALLBACKS: return plan.text(true);
    case PUMICE_PLAN_OPS: return plan.text(true, true);
    case PUMICE_PLAN_HTML: return plan.html();
    default: fail("there is no format {} for a plan", format);
  }
}

void run_call(pumice_model& model, const pumice_call& call) {
  ResidentCall::Request request{.keeps_results = call.keeps_on_device != 0};
  for (const pumice_tensor* input : list_at(call.inputs, call.input_count, "inputs"))
    request.inputs.push_back(required(input, "an input").array);
  const std::span outputs = list_at(call.outputs, call.output_count, "outputs");
  if (const size_t count = model.tensors[PUMICE_OUTPUTS].size(); outputs.size() != count)
    fail("the model gives {} outputs, but output_count is {}", count, outputs.size());
  for (const pumice_tensor* output : outputs)
    request.targets.push_back(output ? output->array : nullptr);

  // The handles are made before the commit, after which nothing may fail.
  std::vector<std::unique_ptr<pumice_tensor>> made(outputs.size());
  const auto make_handles = [&](const DeviceArrays& results) {
    for (size_t i = 0; i < outputs.size(); ++i) {
      if (!outputs[i]) made[i] = std::make_unique<pumice_tensor>(pumice_tensor{results[i]});
    }
  };
  const std::function<bool()> own = as_function(call.should_stop, call.user);
  stoppable(own ? own : model.session.executable().options.should_stop,
            [&] { model.session.run_resident(std::move(request), make_handles); });
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (made[i]) outputs[i] = made[i].release();
  }
}

}  // namespace
}  // namespace pumice::c

using namespace pumice;
using namespace pumice::c;

pumice_model::pumice_model(Session loaded)
    : session(std::move(loaded)),
      device(session.executable().device_name()),
      methods(session.methods()),
      tensors{session.executable().inputs(), session.executable().outputs(), session.weights(),
              describe_states(*session.usual_executable())} {}

pumice_error* pumice_model_load(pumice_context* context, const pumice_source* source,
                                const pumice_options* options, pumice_model** model) {
  return give(model, [&] {
    const Options chosen = options ? options->options : Options();
    return stoppable(chosen.should_stop, [&] {
      return load_on(context, read_struct(source, "pumice_source"), chosen);
    });
  });
}

pumice_error* pumice_model_instance(const pumice_model* model, pumice_model** other) {
  return give(other, [&] {
    return with_session(model, [](const Session& session) { return session.instance(); });
  });
}

pumice_error* pumice_model_method(const pumice_model* model, const char* name,
                                  pumice_model** method) {
  return give(method, [&] {
    return with_session(
        model, [&](const Session& session) { return session.method(&required(name, "name")); });
  });
}

void pumice_model_free(pumice_model* model) { delete model; }

const char* pumice_model_device(const pumice_model* model) { return model->device.c_str(); }

const char* pumice_model_method_name(const pumice_model* model, size_t index) {
  return index < model->methods.size() ? model->methods[index].c_str() : nullptr;
}

size_t pumice_model_count(const pumice_model* model, int32_t kind) {
  return model && kind >= 0 && kind <= PUMICE_STATES ? model->tensors[kind].size() : 0;
}

pumice_error* pumice_model_describe(const pumice_model* model, int32_t kind, size_t index,
                                    pumice_tensor_info* info) {
  return guarded([&] {
    const Executable& executable = required(model, "model").session.executable();
    if (index >= pumice_model_count(model, kind))
      fail("the model has {} tensors of kind {}, so none at {}", pumice_model_count(model, kind),
           kind, index);
    const size_t size = read_struct(info, "pumice_tensor_info").size;
    const TensorInfo& own = model->tensors[kind][index];
    const bool is_written =
        kind == PUMICE_INPUTS &&
        std::ranges::count(executable.lowered->mutated_inputs, static_cast<int>(index)) != 0;
    const pumice_tensor_info answer{size,
                                    own.name.c_str(),
                                    static_cast<int32_t>(own.dtype),
                                    own.shape.size(),
                                    own.shape.data(),
                                    is_written};
    std::memcpy(info, &answer, std::min(size, sizeof(answer)));
  });
}

const char* pumice_model_signature(const pumice_model* model) {
  return model->session.executable().program->calling_convention.c_str();
}

pumice_error* pumice_model_plan(const pumice_model* model, int32_t format, char** text) {
  return give_text(
      text, [&] { return formatted(reports::plan_of(required(model, "model").session), format); });
}

pumice_error* pumice_plan(const pumice_source* source, const pumice_options* options,
                          int32_t format, char** text) {
  return give_text(text, [&] {
    const Options chosen = options ? options->options : Options();
    return stoppable(chosen.should_stop, [&] {
      const Source opened = open_source(read_struct(source, "pumice_source"));
      return formatted(reports::plan_file(opened, chosen).plan, format);
    });
  });
}

pumice_error* pumice_model_run(pumice_model* model, const pumice_call* call) {
  return guarded([&] { run_call(required(model, "model"), read_struct(call, "pumice_call")); });
}

pumice_error* pumice_model_to_device(pumice_model* model, const pumice_tensor* tensor,
                                     pumice_tensor** copy) {
  return give(copy, [&] {
    return required(model, "model").session.to_device(required(tensor, "tensor").array->on_host());
  });
}

pumice_error* pumice_model_set_weights(pumice_model* model, const pumice_named_tensors* weights) {
  return guarded([&] {
    with_session(model, [&](Session& session) { session.set_weights(read_weights(weights)); });
  });
}

pumice_error* pumice_model_get_state(const pumice_model* model, const char* name,
                                     pumice_tensor** value) {
  return give(value, [&] {
    const std::string wanted = &required(name, "name");
    return std::make_shared<DeviceArray>(
        required(model, "model").session.named_states(wanted).at(wanted));
  });
}

pumice_error* pumice_model_set_state(pumice_model* model, const pumice_named_tensors* state) {
  return guarded([&] {
    required(model, "model")
        .session.set_states(read_named_tensors(read_struct(state, "pumice_named_tensors")));
  });
}

pumice_error* pumice_model_reset(pumice_model* model) {
  return guarded([&] { required(model, "model").session.reset(); });
}
