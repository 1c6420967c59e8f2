// Each ceiling is the time of a tiny model, compiled and run like any other.
#include "tools/timing/ceilings.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <random>

#include "backends/cpu/blocks.h"
#include "base/bytes.h"
#include "base/cache.h"
#include "base/os/output_file.h"
#include "reports/document.h"
#include "runtime/devices.h"
#include "runtime/inputs.h"
#include "runtime/session.h"

namespace pumice::perf {
namespace {

using reports::Document;
using vulkan::Adapter;

constexpr int64_t kRowLength = 4096;

// What stands before the ceilings in their file.
struct CeilingsHeading {
  int format_version = 1;
  std::string device;
  PUMICE_FIELDS(format_version, device)
};

// Not zeros, on which hardware draws less power and runs faster. A product with it keeps its size.
Array noise(DType dtype, int64_t rows, int64_t columns) {
  Array values = Array::allocate(DType::Float32, {rows + columns});
  // NOLINTNEXTLINE(bugprone-random-generator-seed): any values will do
  std::minstd_rand generator;
  std::normal_distribution<float> normal(0, 1 / std::sqrt(static_cast<float>(columns)));
  std::generate_n(values.as<float>(), values.size(), [&] { return normal(generator); });
  values.shape = {rows, columns};
  values.strides = {1, 1};
  return cpu::dense(values, dtype);
}

// A model with the weight "w" and one number for an input, so that the device is kept busy and not
// waiting for transfers. Each op works on the result of the last.
class Probe {
 public:
  /// Starts with the sum of the two, by `target`.
  Probe(const Array& weight, const char* target = "aten.add.Tensor") {
    program_.inputs = {{"x", {weight.dtype, {1}}}};
    program_.payloads["w"] = weight;
    program_.graph.inputs = {"w", "x"};
    add(target, {Reference{"x"}});
  }

  Probe& add_products(int count) {
    for (int i = 0; i < count; ++i) add("aten.linear.default", {Reference{"w"}});
    return *this;
  }
  Probe& add_row_sums() { return add("aten.sum.dim_IntList", {Argument::List{{int64_t{1}}}}); }
  Probe& drop_result() {
    last_ = "x";
    return *this;
  }

  struct KernelTime {
    double flops;
    double microseconds = INFINITY;  // at best
  };
  std::vector<KernelTime> run(const Adapter& adapter) {
    constexpr auto kDuration = std::chrono::milliseconds(150);
    program_.graph.outputs = {{Reference{last_}}};
    program_.output_targets = {""};
    program_.output_names = {last_};
    const Options options{.compute_units = ComputeUnits::GpuOnly};
    Session session("a probe", program_, options, &adapter, profile_for(adapter, options));
    const std::vector<Array> inputs = random_inputs(program_, session.executable().lowered->graph);
    std::vector<KernelTime> kernels;
    for (const Kernel& kernel : session.executable().schedule.kernels)
      kernels.push_back({static_cast<double>(kernel.flops.hint())});
    session.observe({vulkan::Timing::Kernels, [&](const CallLog& log) {
                       for (const auto& [kernel, start, end] : log.gpu->times()) {
                         if (kernel < 0) continue;
                         double& best = kernels[kernel].microseconds;
                         best = std::clamp(end - start, adapter.nanoseconds_per_tick / 1e3, best);
                       }
                     }});
    session.run(inputs);
    const auto deadline = CallLog::Clock::now() + kDuration;
    for (int call = 0; call < 2 || CallLog::Clock::now() < deadline; ++call) session.run(inputs);
    return kernels;
  }

 private:
  Probe& add(const char* target, const Argument& second) {
    const std::string name = fmt::format("y{}", program_.ops.size());
    program_.graph.ops.push_back(static_cast<int>(program_.ops.size()));
    program_.ops.push_back({.name = name,
                            .target = target,
                            .arguments = {{"", {Reference{last_}}}, {"", second}},
                            .outputs = {name}});
    last_ = name;
    return *this;
  }

  SourceProgram program_;
  std::string last_ = "w";
};

// The better of reading alone, and of reading and writing, far more than any cache holds.
double bandwidth(const Adapter& adapter) {
  const DeviceProfile& device = adapter.profile;
  const int64_t wanted = int64_t{device.type == "discrete" ? 512 : 64} << 20;
  const int64_t bytes =
      std::min({wanted, device.limits.binding_bytes / 2, device.memory_bytes / 16});
  const Array weight = noise(DType::Float32, bytes / (4 * kRowLength), kRowLength);
  const auto slowest = [&](Probe& probe) {
    return std::ranges::max(probe.run(adapter), {}, &Probe::KernelTime::microseconds).microseconds;
  };
  const double reading = slowest(Probe(weight).add_row_sums());
  const double updating = slowest(Probe(weight, "aten.add_.Tensor").drop_result());
  return static_cast<double>(weight.nbytes()) / std::min(reading, updating / 2) / 1e3;
}

// Square products, grown until one takes some milliseconds.
double arithmetic(const Adapter& adapter, DType dtype) {
  constexpr double kLongestMicroseconds = 2e4;
  constexpr int64_t kLargestSide = 4096;
  double best = 0;
  for (int64_t side = 0, next = 128; next > side;) {
    side = next;
    const double flops = 2 * std::pow(side, 3);
    for (const auto& kernel :
         Probe(noise(dtype, side, side)).add_products(2).add_row_sums().run(adapter)) {
      if (kernel.flops >= flops / 2)
        best = std::max(best, kernel.flops / kernel.microseconds / 1e3);
    }
    const auto growth = static_cast<uint64_t>(std::cbrt(kLongestMicroseconds * best * 1e3 / flops));
    next = std::min(side * static_cast<int64_t>(std::bit_floor(growth)), kLargestSide);
  }
  return best;
}

// In a long chain, as in a model. On an H200 those of a short call took 8.5 us, and these 2.5.
double launch(const Adapter& adapter) {
  const auto kernels =
      Probe(noise(DType::Float32, 16, 16)).add_products(64).add_row_sums().run(adapter);
  return std::ranges::min(kernels, {}, &Probe::KernelTime::microseconds).microseconds;
}

std::optional<Ceilings> read_cached(const std::filesystem::path& path) {
  try {
    return Document::parse(read_file(path).text()).as<Ceilings>();
  } catch (const std::exception&) {
    return std::nullopt;  // A missing or damaged cache only costs time.
  }
}

}  // namespace

Ceilings ceilings_of(const Adapter& adapter, const Options& options, bool measure_again) {
  constexpr std::string_view kCached = "ceilings";
  const DeviceProfile& device = adapter.profile;
  const std::string key = fmt::format("{} {}, {} {}, Pumice {}", device.name, device.uuid,
                                      device.driver, device.driver_version, PUMICE_VERSION);
  const auto path =
      cache_folder(kCached) / fmt::format("{:016x}.json", std::hash<std::string>()(key));
  if (const auto cached = read_cached(path); cached && !measure_again) return *cached;

  note(options, fmt::format("measuring the ceilings of {}, once", device.name));
  const Ceilings ceilings{
      bandwidth(adapter), arithmetic(adapter, DType::Float32),
      device.features.cooperative_matrix ? arithmetic(adapter, DType::Float16) : 0,
      launch(adapter)};
  const Document document =
      Document::of(CeilingsHeading{.device = key}).with(Document::of(ceilings));
  try {
    prepare_cache_folder(kCached);
    os::write_file(path, {document.indented(), "\n"}, os::Purpose::Cache);
  } catch (const std::exception& error) {
    note(options, fmt::format("the ceilings are not kept: {}", error.what()));
  }
  return ceilings;
}

}  // namespace pumice::perf
