#include "pumice/model.h"

#include "api/stoppable.h"
#include "base/cache.h"
#include "reports/plan.h"
#include "runtime/devices.h"
#include "runtime/session.h"

namespace pumice {
namespace {

NamedArrays arrays_of(const NamedTensors& tensors) {
  NamedArrays arrays;
  for (const auto& [name, tensor] : tensors) arrays[name] = Array::of(tensor);
  return arrays;
}

Session load_session(const Source& source, const Options& options, const NamedTensors& weights) {
  return stoppable(options.should_stop, [&] {
    return Session(source, options, as_weights(arrays_of(weights), Holding::Copy));
  });
}

const std::function<bool()>& stop_of(const Session& session) {
  return session.executable().options.should_stop;
}

}  // namespace

DeviceTensor::DeviceTensor(const Tensor& tensor)
    : array_(std::make_shared<DeviceArray>(Array::of(tensor))) {}

DType DeviceTensor::dtype() const { return array_->outline().dtype; }

const std::vector<int64_t>& DeviceTensor::shape() const { return array_->outline().shape; }

Tensor DeviceTensor::to_host() const { return array_->copy_to_host(); }

Model::Model(const std::filesystem::path& path, const Options& options, const NamedTensors& weights)
    : Model(load_session(Source(path), options, weights)) {}

Model::Model(Session session) : session_(std::make_shared<Session>(std::move(session))) {}

Model Model::from_bytes(std::span<const std::byte> contents, const Options& options,
                        const NamedTensors& weights) {
  return Model(load_session(Source::copy_of(contents), options, weights));
}

Model Model::instance() const {
  return Model(stoppable(stop_of(*session_), [&] { return session_->instance(); }));
}

Model Model::method(const std::string& name) const {
  return Model(stoppable(stop_of(*session_), [&] { return session_->method(name); }));
}

std::vector<std::string> Model::methods() const { return session_->methods(); }

std::vector<TensorInfo> Model::inputs() const { return session_->executable().inputs(); }

std::vector<TensorInfo> Model::outputs() const { return session_->executable().outputs(); }

std::vector<Tensor> Model::run(const std::vector<Tensor>& inputs,
                               const std::function<bool()>& should_stop) {
  std::vector<Array> arrays;
  for (const Tensor& input : inputs) arrays.push_back(Array::of(input));
  return stoppable(should_stop ? should_stop : stop_of(*session_),
                   [&] { return session_->run(arrays); });
}

std::vector<DeviceTensor> Model::run_on_device(const std::vector<DeviceTensor>& inputs,
                                               const std::function<bool()>& should_stop) {
  DeviceArrays arrays;
  for (const DeviceTensor& input : inputs) arrays.push_back(input.array_);
  std::vector<DeviceTensor> results;
  const auto wrap = [&](const DeviceArrays& kept) {
    for (const auto& result : kept) results.push_back(DeviceTensor(result));
  };
  stoppable(should_stop ? should_stop : stop_of(*session_),
            [&] { session_->run_resident({arrays, true}, wrap); });
  return results;
}

DeviceTensor Model::to_device(const Tensor& tensor) {
  return DeviceTensor(session_->to_device(Array::of(tensor)));
}

std::vector<TensorInfo> Model::weights() const { return session_->weights(); }

void Model::set_weights(const NamedTensors& weights) {
  stoppable(stop_of(*session_),
            [&] { session_->set_weights(as_weights(arrays_of(weights), Holding::Copy)); });
}

NamedTensors Model::state() const {
  NamedTensors tensors;
  for (const auto& [name, array] : session_->named_states())
    tensors.emplace(name, Tensor(array.dtype, array.shape, array.data, array.owner));
  return tensors;
}

void Model::set_state(const NamedTensors& state) { session_->set_states(arrays_of(state)); }

void Model::reset() { session_->reset(); }

std::string Model::device() const { return session_->executable().device_name(); }

Plan Model::plan() const { return reports::plan_of(*session_); }

std::string Plan::text(bool show_fallbacks, bool show_ops) const {
  return reports::plan_text(json_, show_fallbacks, show_ops);
}

std::string Plan::html() const { return reports::plan_page(json_); }

void set_cache_folder(const std::filesystem::path& folder) { choose_cache_root(folder); }

Plan plan(const std::filesystem::path& path, const Options& options) {
  return stoppable(options.should_stop,
                   [&] { return reports::plan_file(Source(path), options).plan; });
}

std::string devices_json() { return devices_json(device_profiles()); }

}  // namespace pumice
