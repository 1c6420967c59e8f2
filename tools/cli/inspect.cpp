// The commands that report on a model or a machine.
#include "backends/vulkan/spirv.h"
#include "base/os/paths.h"
#include "compiler/specialize.h"
#include "reports/plan.h"
#include "reports/table.h"
#include "runtime/devices.h"
#include "tools/check/check.h"
#include "tools/cli/commands.h"
#include "tools/cli/conclude.h"
#include "tools/cli/files.h"
#include "tools/timing/profile.h"

namespace pumice::cli {
namespace {

using reports::Document;

std::string describe_device(const DeviceProfile& device, size_t index) {
  using reports::format_amount;
  std::vector<std::string> tiers{"base"};
  for (const auto& [name, feature] : kFeatureNames) {
    if (device.features.*feature) tiers.emplace_back(name);
  }
  std::vector<std::string> shapes;
  for (const auto [m, n, k] : device.matrix_shapes)
    shapes.push_back(fmt::format("{}x{}x{}", m, n, k));
  const Limits& limits = device.limits;
  std::vector<reports::Row> rows{
      {"kind", fmt::format("{} {}, {}", device.vendor, device.architecture, device.type)},
      {"driver", fmt::format("{} {}, Vulkan {}", device.driver, device.driver_version,
                             device.vulkan_version)},
      {"uuid", device.uuid},
      {"size", fmt::format("{} cores, {}, subgroups of {} to {}", device.cores,
                           format_amount(double(device.memory_bytes), "B"),
                           device.min_subgroup_size, device.max_subgroup_size)},
      {"limits", fmt::format("{} invocations, {} KiB shared, {} storage buffers of {} MiB",
                             limits.workgroup_invocations, limits.shared_memory_bytes >> 10,
                             limits.storage_buffers, limits.binding_bytes >> 20)},
      {"tiers", fmt::format("{}", fmt::join(tiers, ", "))}};
  if (!shapes.empty()) rows.push_back({"matrices", fmt::format("{}", fmt::join(shapes, ", "))});
  for (const std::string& remark : device.notes) rows.push_back({"note", remark});
  return fmt::format("{}: {}\n{}", index, device.name, reports::format_table(rows, "ll", 3));
}

// With the bodies of its loops after it, as in the plan.
void for_each_part(const Executable& executable,
                   const std::function<void(const Executable&)>& visit) {
  visit(executable);
  for (const auto& [source, body] : executable.bodies) for_each_part(*body, visit);
}

void add_shaders(const Executable& executable, OutputFolder& folder, int& count) {
  const CommandList commands =
      commands_for(executable, executable.tiles, executable.example_sizes());
  for (const Shader& shader : shaders_for(executable, executable.tiles, commands)) {
    const std::vector<uint32_t> words = vulkan::compile_to_spirv(shader);
    folder.add(fmt::format("{}.comp", count)).write({shader.source});
    folder.add(fmt::format("{}.spv", count++))
        .write({{reinterpret_cast<const char*>(words.data()), sizeof(uint32_t) * words.size()}});
  }
}

}  // namespace

ExitStatus devices_command(const Arguments& arguments) {
  std::string why_none = "Vulkan lists none";
  const std::vector<DeviceProfile> devices = device_profiles(&why_none);
  if (devices.empty())
    note(arguments.options,
         fmt::format("no Vulkan device ({}), so models run on the CPU", why_none));
  if (arguments.json) {
    fmt::print("{}\n", devices_json(devices));
    return kDone;
  }
  for (size_t i = 0; i < devices.size(); ++i)
    fmt::print("{}{}", i > 0 ? "\n" : "", describe_device(devices[i], i));
  return kDone;
}

ExitStatus plan_command(const Arguments& arguments) {
  OutputFolder shaders(utf8_path(arguments.shaders), kShaderNames);
  OutputFolder stages(utf8_path(arguments.dump_ir), kStageNames);
  int shader_count = 0;
  int stage_count = 0;
  const auto write_part = [&](const Executable& part) {
    if (!arguments.shaders.empty()) add_shaders(part, shaders, shader_count);
    for (const auto& [name, text] : part.printed_stages)
      stages.add(fmt::format("{:03}-{}.txt", stage_count++, name)).write({text});
  };
  const auto [report, plan, obstacles] =
      reports::plan_file(Source(utf8_path(arguments.model)), arguments.options,
                         {[&](const Executable& method) { for_each_part(method, write_part); },
                          !arguments.dump_ir.empty()});
  if (!arguments.shaders.empty()) shaders.commit();
  if (!arguments.dump_ir.empty()) stages.commit();
  if (!arguments.html.empty()) os::write_file(utf8_path(arguments.html), {plan.html()});
  fmt::print("{}", arguments.json ? plan.json() + "\n"
                                  : plan.text(arguments.show_fallbacks, arguments.show_ops));
  if (!obstacles.empty()) throw Error(obstacles);
  return kDone;
}

ExitStatus check_command(const Arguments& arguments) {
  reports::adapter_under_test(arguments.options, arguments.model);
  Session session(Source(utf8_path(arguments.model)), arguments.options);
  reports::CheckRequest request{
      read_or_invent_inputs(arguments, session.executable()), {}, arguments.repeats};
  for (const std::string& path : arguments.expected)
    request.expected.push_back(read_npy_file(path));
  const auto [report, verdict] = reports::check(session, request);
  fmt::print("{}",
             arguments.json ? Document::of(report).indented() + "\n" : reports::check_text(report));
  return conclude(verdict);
}

ExitStatus profile_command(const Arguments& arguments) {
  reports::adapter_under_test(arguments.options, arguments.model);
  Session session(Source(utf8_path(arguments.model)), arguments.options);
  const auto [report, trace, plan] =
      perf::profile(session, read_or_invent_inputs(arguments, session.executable()),
                    arguments.seconds, arguments.remeasure);
  fmt::print("{}", arguments.json ? Document::of(report).indented() + "\n"
                                  : perf::profile_text(report, arguments.top));
  if (!arguments.csv.empty()) os::write_file(utf8_path(arguments.csv), {perf::profile_csv(report)});
  if (!arguments.trace.empty())
    os::write_file(utf8_path(arguments.trace), {Document::of(trace).on_one_line(), "\n"});
  if (!arguments.html.empty())
    os::write_file(utf8_path(arguments.html), {Plan(Document::of(plan).on_one_line()).html()});
  return kDone;
}

}  // namespace pumice::cli
