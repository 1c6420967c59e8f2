// Calls every function of the public C++ headers, linked against the installed library.
// tests/python/test_layout.py checks that none is left out.
#include <pumice/pumice.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <iterator>
#include <source_location>

namespace {

void require(bool holds, std::source_location place = std::source_location::current()) {
  if (holds) return;
  std::fprintf(stderr, "line %u does not hold\n", place.line());
  std::exit(1);
}

bool has(const std::string& text, const char* part) { return text.find(part) != std::string::npos; }

template <typename Failure>
bool fails_with(const std::filesystem::path& path, const pumice::Options& options) {
  try {
    const pumice::Model model(path, options);
  } catch (const Failure&) {
    return true;
  }
  return false;
}

}  // namespace

int main(int /*count*/, char** arguments) {
  using pumice::DType;
  const std::filesystem::path digits = arguments[1];
  const pumice::Options on_cpu{.compute_units = pumice::ComputeUnits::CpuOnly};

  require(pumice::name_of(DType::Float32) == "float32" && pumice::size_of(DType::Float32) == 4);
  const pumice::Tensor image(DType::Float32, {1, 1, 8, 8});
  std::fill_n(image.data<float>(), image.size(), 0.5F);
  const pumice::Tensor borrowed(image.dtype(), image.shape(), image.data());
  require(borrowed.nbytes() == 256);

  pumice::Model model(digits, on_cpu);
  require(model.inputs().size() == 1 && model.outputs().size() == 1 && model.device() == "cpu");
  const pumice::Tensor scores = model.run({borrowed}).at(0);
  model.reset();
  const pumice::DeviceTensor kept = model.run_on_device({pumice::DeviceTensor(image)}).at(0);
  require(kept.dtype() == DType::Float32 && kept.shape() == scores.shape());
  require(*kept.to_host().data<float>() == *scores.data<float>());

  std::ifstream file(digits, std::ios::binary);
  const std::vector<char> contents(std::istreambuf_iterator<char>(file), {});
  const pumice::Model copy = pumice::Model::from_bytes(std::as_bytes(std::span(contents)), on_cpu);
  pumice::Model other = copy.instance().method(copy.methods().at(0));
  require(*other.run({image}).at(0).data<float>() == *scores.data<float>());

  const pumice::TensorInfo weight = other.weights().at(0);
  const pumice::Tensor zeros(weight.dtype, weight.shape);
  std::fill_n(zeros.data<char>(), zeros.nbytes(), 0);
  other.set_weights({{weight.name, zeros}});
  other.set_state(other.state());
  require(*other.run_on_device({other.to_device(image)}).at(0).to_host().data<float>() !=
          *scores.data<float>());

  const pumice::Plan plan(model.plan().json());
  require(has(plan.text(true, true), "aten.linear") && has(plan.html(), "<script"));
  require(has(pumice::plan(digits, {.target = "android-baseline"}).json(), "android-baseline"));
  pumice::set_cache_folder({});
  require(has(pumice::devices_json(), "format_version"));

  require(fails_with<pumice::Error>(digits / "absent", on_cpu));
  require(fails_with<pumice::DeviceError>(digits, {.device = "no such device"}));
  require(
      fails_with<pumice::Cancelled>(digits, {.device = "cpu", .should_stop = [] { return true; }}));
  require(has(pumice::Cancelled().what(), "cancelled"));
}
