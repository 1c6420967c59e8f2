// Each ceiling is the time of a tiny model, compiled and run like any other.
#include "perf/ceilings.h"

#include <bit>
#include <cmath>
#include <random>

#include "cpu/blocks.h"
#include "formats/bytes.h"
#include "reports/json.h"
#include "runtime/devices.h"
#include "runtime/inputs.h"
#include "runtime/session.h"
#include "vulkan/disk_cache.h"

namespace pumice::perf {
namespace {

using reports::Json;
using vulkan::Adapter;

constexpr int kFormatVersion = 1;
constexpr int64_t kRowLength = 4096;
constexpr std::array<std::pair<const char*, double Ceilings::*>, 4> kFields{
    {{"gb_per_s", &Ceilings::gb_per_s},
     {"gflop_per_s", &Ceilings::gflop_per_s},
     {"matrix_gflop_per_s", &Ceilings::matrix_gflop_per_s},
     {"launch_us", &Ceilings::launch_us}}};

// Not zeros, on which hardware draws less power and runs faster.
Array noise(DType dtype, int64_t rows, int64_t columns) {
  Array row = Array::allocate(DType::Float32, {columns});
  // NOLINTNEXTLINE(bugprone-random-generator-seed): any values will do
  std::minstd_rand generator;
  std::generate_n(row.as<float>(), columns,
                  [&] { return std::uniform_real_distribution(-1.0F, 1.0F)(generator); });
  row.shape = {rows, columns};
  row.strides = {0, 1};
  return Array::of(cpu::copy_of(cpu::dense(row, dtype)));
}

// A model with the input "x" and the weight "w". Each op's result has the op's name.
class Probe {
 public:
  Probe(const Shape& input, const Array& weight) {
    program_.inputs = {{"x", {weight.dtype, input}}};
    program_.payloads["w"] = weight;
    program_.graph.inputs = {"w", "x"};
  }

  Probe& add(const std::string& name, const char* target, const std::vector<Argument>& arguments) {
    SourceOp op{.name = name, .target = target, .outputs = {name}};
    for (const Argument& argument : arguments) op.arguments.push_back({"", argument});
    program_.graph.ops.push_back(static_cast<int>(program_.ops.size()));
    program_.ops.push_back(op);
    return *this;
  }

  // So that little comes back to the host.
  Probe& add_row_sums(const std::string& of) {
    return add("sums", "aten.sum.dim_IntList", {{Reference{of}}, {Argument::List{{int64_t{1}}}}});
  }

  // Of its quickest and its slowest kernel, each at its best.
  std::ranges::minmax_result<double> microseconds(const Adapter& adapter,
                                                  const std::string& output) {
    constexpr auto kDuration = std::chrono::milliseconds(150);
    program_.graph.outputs = {{Reference{output}}};
    program_.output_targets = {""};
    program_.output_names = {output};
    const Options options{.compute_units = ComputeUnits::GpuOnly};
    Session session(std::make_shared<Blueprint>("a probe", program_, options, adapter.profile),
                    &adapter);
    const std::vector<Array> inputs = random_inputs(program_, session.blueprint().lowered().graph);
    std::vector<double> best(session.blueprint().compilation()->schedule.kernels.size(), INFINITY);
    const double tick = adapter.nanoseconds_per_tick / 1e3;
    session.observe({vulkan::Timing::Kernels, [&](const CallLog& log) {
                       for (const auto& [kernel, start, end] : log.recording->times()) {
                         if (kernel >= 0)
                           best[kernel] = std::clamp(end - start, tick, best[kernel]);
                       }
                     }});
    const auto deadline = CallLog::Clock::now() + kDuration;
    for (int run = 0; run < 3 || CallLog::Clock::now() < deadline; ++run) session.run(inputs);
    return std::ranges::minmax(best);
  }

 private:
  SourceProgram program_;
};

// The better of reading alone, and of reading and writing, far more than any cache holds.
double bandwidth(const Adapter& adapter) {
  const DeviceProfile& device = adapter.profile;
  const int64_t wanted = int64_t{device.type == "discrete" ? 512 : 64} << 20;
  const int64_t rows =
      std::min({wanted, device.limits.binding_bytes / 2, device.memory_bytes / 16}) /
      (4 * kRowLength);
  const Array weight = noise(DType::Float32, rows, kRowLength);
  const std::vector<Argument> operands{{Reference{"w"}}, {Reference{"x"}}};
  const double reading = Probe({1}, weight)
                             .add("y", "aten.add.Tensor", operands)
                             .add_row_sums("y")
                             .microseconds(adapter, "sums")
                             .max;
  const double updating =
      Probe({1}, weight).add("y", "aten.add_.Tensor", operands).microseconds(adapter, "x").max;
  return static_cast<double>(weight.nbytes()) / std::min(reading, updating / 2) / 1e3;
}

// Square products, grown until one takes some milliseconds.
double arithmetic(const Adapter& adapter, DType dtype) {
  constexpr double kLongestMicroseconds = 3e4;
  constexpr int64_t kLargestSide = 4096;
  double best = 0;
  for (int64_t side = 0, next = 256; next > side;) {
    side = next;
    const double time = Probe({side, side}, noise(dtype, side, side))
                            .add("y", "aten.linear.default", {{Reference{"x"}}, {Reference{"w"}}})
                            .add_row_sums("y")
                            .microseconds(adapter, "sums")
                            .max;
    best = std::max(best, 2 * std::pow(side, 3) / time / 1e3);
    const auto growth = static_cast<uint64_t>(std::cbrt(kLongestMicroseconds / time));
    next = std::min(side * static_cast<int64_t>(std::bit_floor(growth)), kLargestSide);
  }
  return best;
}

// The last of a chain, since the first kernel after a transfer is slower than any other.
double launch(const Adapter& adapter) {
  constexpr int64_t kSide = 32;
  return Probe({kSide, kSide}, noise(DType::Float32, kSide, kSide))
      .add("y", "aten.linear.default", {{Reference{"x"}}, {Reference{"w"}}})
      .add("z", "aten.linear.default", {{Reference{"y"}}, {Reference{"w"}}})
      .add_row_sums("z")
      .microseconds(adapter, "sums")
      .min;
}

std::optional<Ceilings> read_cached(const std::filesystem::path& path) {
  try {
    const Json document = Json::parse(map_file(path).text());
    Ceilings ceilings;
    for (const auto& [name, field] : kFields) ceilings.*field = document.at(name).get<double>();
    return ceilings;
  } catch (const std::exception&) {
    return std::nullopt;  // A missing or damaged cache only costs time.
  }
}

}  // namespace

Ceilings ceilings_of(const Adapter& adapter, const Options& options, bool measure_again) {
  const DeviceProfile& device = adapter.profile;
  const std::string key = fmt::format("{} {}, {} {}, Pumice {}", device.name, device.uuid,
                                      device.driver, device.driver_version, PUMICE_VERSION);
  const auto path = vulkan::cache_directory() / "ceilings" /
                    fmt::format("{:016x}.json", std::hash<std::string>()(key));
  if (const auto cached = read_cached(path); cached && !measure_again) return *cached;

  note(options, fmt::format("measuring the ceilings of {}, once", device.name));
  const Ceilings ceilings{
      bandwidth(adapter), arithmetic(adapter, DType::Float32),
      device.features.cooperative_matrix ? arithmetic(adapter, DType::Float16) : 0,
      launch(adapter)};
  Json document{{"format_version", kFormatVersion}, {"device", key}};
  for (const auto& [name, field] : kFields) document[name] = ceilings.*field;
  try {
    std::filesystem::create_directories(path.parent_path());
    write_file(path, {reports::dump(document), "\n"});
  } catch (const std::exception& error) {
    note(options, fmt::format("the ceilings are not kept: {}", error.what()));
  }
  return ceilings;
}

}  // namespace pumice::perf
