#include "pumice/model.h"

#include "reports/plan.h"
#include "runtime/devices.h"
#include "runtime/session.h"

namespace pumice {

Model::Model(const std::filesystem::path& path, const Options& options)
    : session_(std::make_shared<Session>(path, options)) {}

std::vector<TensorInfo> Model::inputs() const { return session_->blueprint().inputs(); }

std::vector<TensorInfo> Model::outputs() const { return session_->blueprint().outputs(); }

std::vector<Tensor> Model::run(const std::vector<Tensor>& inputs) {
  std::vector<Array> arrays;
  for (const Tensor& input : inputs) arrays.push_back(Array::of(input));
  return session_->run(arrays);
}

void Model::reset() { session_->reset(); }

std::string Model::device() const { return session_->blueprint().device_name(); }

Plan Model::plan() const { return reports::plan_of(*session_); }

Plan plan(const std::filesystem::path& path, const Options& options) {
  return reports::plan_file(path, options).plan;
}

std::string devices_json() { return devices_json(device_profiles()); }

}  // namespace pumice
