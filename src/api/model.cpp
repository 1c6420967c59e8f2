#include "pumice/model.h"

#include "frontends/program_file.h"
#include "reports/plan.h"
#include "runtime/devices.h"
#include "runtime/session.h"

namespace pumice {

DeviceTensor::DeviceTensor(const Tensor& tensor)
    : array_(std::make_shared<DeviceArray>(Array::of(tensor), false)) {}

DType DeviceTensor::dtype() const { return array_->outline().dtype; }

const std::vector<int64_t>& DeviceTensor::shape() const { return array_->outline().shape; }

Tensor DeviceTensor::to_host() const { return array_->copy_to_host(); }

Model::Model(const std::filesystem::path& path, const Options& options)
    : session_(std::make_shared<Session>(Source(path), options)) {}

Model::Model(Session session) : session_(std::make_shared<Session>(std::move(session))) {}

Model Model::from_bytes(std::span<const std::byte> contents, const Options& options) {
  const Bytes own = Bytes::allocate(contents.size());
  std::ranges::copy(contents, own.data.begin());
  return Model(Session(Source({{"bytes", Blob(own)}}), options));
}

Model Model::instance() const { return Model(session_->instance()); }

Model Model::method(const std::string& name) const { return Model(session_->method(name)); }

std::vector<std::string> Model::methods() const {
  return methods_in(*session_->executable().program->source);
}

std::vector<TensorInfo> Model::inputs() const { return session_->executable().inputs(); }

std::vector<TensorInfo> Model::outputs() const { return session_->executable().outputs(); }

std::vector<Tensor> Model::run(const std::vector<Tensor>& inputs) {
  std::vector<Array> arrays;
  for (const Tensor& input : inputs) arrays.push_back(Array::of(input));
  return session_->run(arrays);
}

std::vector<DeviceTensor> Model::run_on_device(const std::vector<DeviceTensor>& inputs) {
  DeviceArrays arrays;
  for (const DeviceTensor& input : inputs) arrays.push_back(input.array_);
  std::vector<DeviceTensor> results;
  for (const auto& result : session_->run_resident(arrays, true))
    results.push_back(DeviceTensor(result));
  return results;
}

void Model::reset() { session_->reset(); }

std::string Model::device() const { return session_->executable().device_name(); }

Plan Model::plan() const { return reports::plan_of(*session_); }

std::string Plan::text(bool show_fallbacks, bool show_ops) const {
  return reports::plan_text(json_, show_fallbacks, show_ops);
}

std::string Plan::html() const { return reports::plan_page(json_); }

Plan plan(const std::filesystem::path& path, const Options& options) {
  return reports::plan_file(Source(path), options).plan;
}

std::string devices_json() { return devices_json(device_profiles()); }

}  // namespace pumice
