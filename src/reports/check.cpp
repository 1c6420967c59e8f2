#include "reports/check.h"

#include <algorithm>
#include <cstring>

#include "cpu/blocks.h"
#include "reports/difference.h"
#include "reports/json.h"
#include "reports/table.h"
#include "runtime/inputs.h"

namespace pumice::reports {
namespace {

constexpr int kFormatVersion = 1;

// A value that a kernel stores, and the node of the lowered graph that it should equal.
struct Boundary {
  int kernel;
  size_t position;  // in the order of dispatch
  BufferId buffer;
  NodeId stored;
  NodeId rewritten;  // `stored`, or a view of it in the lowered node's shape
  NodeId lowered;
};

std::vector<Boundary> find_boundaries(const Blueprint& blueprint, const Sizes& sizes) {
  const auto& [graph, schedule] = *blueprint.compilation();
  const Graph& lowered = blueprint.lowered().graph;
  std::multimap<NodeId, std::pair<NodeId, NodeId>> counterparts;
  for (NodeId id = 0; id < lowered.size(); ++id) {
    const NodeId rewritten = graph.descendants[id];
    if (rewritten == kNoNode) continue;
    counterparts.emplace(lowered[id].computes() ? graph.base_of(rewritten) : rewritten,
                         std::pair{rewritten, id});
  }
  for (size_t i = 0; i < graph.states.size(); ++i) {
    counterparts.emplace(graph.states[i].next,
                         std::pair{graph.states[i].next, lowered.states[i].next});
  }

  const std::vector<int> order = schedule.running_order(sizes);
  // Backwards, since a buffer that is updated in place shows only its last value.
  std::vector<Boundary> boundaries;
  std::set<BufferId> seen;
  for (size_t position = order.size(); position-- > 0;) {
    const Kernel& kernel = schedule.kernels[order[position]];
    for (const Store& store : kernel.stores) {
      if (!seen.insert(store.buffer).second) continue;
      const Buffer& buffer = schedule.buffers[store.buffer];
      const NodeId stored =
          buffer.arena == Arena::State || !store.checked.empty() ? kernel.root : buffer.node;
      for (auto [match, end] = counterparts.equal_range(stored); match != end; ++match) {
        boundaries.push_back({order[position], position, store.buffer, stored, match->second.first,
                              match->second.second});
      }
    }
  }
  std::ranges::reverse(boundaries);
  return boundaries;
}

// By module, or by operator for the ops that are in none but the model itself.
std::string option_to_move(const SourceProgram& program, const std::vector<int>& ops) {
  std::set<std::string> paths;
  std::set<std::string> operators;
  for (const int position : ops) {
    const SourceOp& op = program.ops[position];
    const std::string path = module_glob(op);
    (path.empty() ? operators : paths).insert(path.empty() ? op.target : path);
  }
  std::vector<std::string> flags;
  for (const auto& [flag, entries] : {std::pair{"module-path", &paths}, {"operator", &operators}}) {
    if (entries->empty()) continue;
    flags.push_back(fmt::format("--{}-blocklist {}", flag, as_flag_value(*entries)));
  }
  return fmt::format("{}", fmt::join(flags, " "));
}

Json describe(const Difference& found, double tolerance) {
  return {{"error", found.error}, {"fault", found.fault}, {"passed", found.within(tolerance)}};
}

Json first_mismatch(Session& session, std::span<const Array> inputs, double tolerance) {
  Json result;
  run_afresh(session, inputs, {.keep_all = true}, [&](const Inspection& call) {
    const Blueprint& blueprint = call.blueprint;
    const auto& [graph, schedule] = *blueprint.compilation();
    const std::vector<Boundary> boundaries = find_boundaries(blueprint, call.sizes);
    std::vector<NodeId> wanted;
    for (const Boundary& boundary : boundaries) wanted.push_back(boundary.lowered);
    const cpu::Values reference = reference_values(blueprint, inputs, wanted);
    for (const Boundary& at : boundaries) {
      cpu::Values values{
          {at.stored,
           call.gpu->read(at.buffer, call.recording->plan().buffers[at.buffer], call.sizes)}};
      cpu::evaluate(graph, {&at.rewritten, 1}, call.sizes, values);
      const Difference found = difference(values.at(at.rewritten), reference.at(at.lowered));
      if (found.within(tolerance)) continue;
      const Kernel& kernel = schedule.kernels[at.kernel];
      result = describe(found, tolerance);
      result["kernel"] = at.position;
      result["variant"] =
          variant_name(kernel, blueprint.tiles_for(blueprint.bucket_of(call.sizes))[at.kernel]);
      result["ops"] = Json::array();
      for (const int op : kernel.ops)
        result["ops"].push_back(identity_of(blueprint.program().ops[op]));
      result["option"] = option_to_move(blueprint.program(), kernel.ops);
      return;
    }
  });
  return result;
}

bool have_same_bits(const Tensor& a, const Tensor& b) {
  return a.shape() == b.shape() && std::memcmp(a.data(), b.data(), a.nbytes()) == 0;
}

std::string verdict(const Json& entry) {
  const auto fault = entry["fault"].get<std::string>();
  return entry["passed"].get<bool>() ? "ok" : (fault.empty() ? "MISMATCH" : "MISMATCH: " + fault);
}

std::string as_text(const Json& report) {
  std::string text = printable(
      fmt::format("{} on {} against the CPU, tolerance {:.0e}", report["file"].get<std::string>(),
                  report["device"].get<std::string>(), report["tolerance"].get<double>()));
  std::vector<Row> rows;
  for (const Json& output : report["outputs"]) {
    const auto add_row = [&](const std::string& name, const Json& entry) {
      rows.push_back(
          {name, fmt::format("error {:.2e}", entry["error"].get<double>()), verdict(entry)});
    };
    add_row(output["name"], output);
    if (output.contains("expected")) add_row("  against the expected file", output["expected"]);
  }
  text += "\n\n" + format_table(rows, "lll", 2);
  if (report["repeats"] != 0) {
    text += fmt::format("\n{} of {} more runs differed from the first.\n",
                        report["varying_runs"].dump(), report["repeats"].dump());
  }
  if (const Json& first = report["first_mismatch"]; !first.is_null()) {
    text += fmt::format("\nThe first kernel to disagree is #{} ({}): error {:.2e}, {}\n",
                        first["kernel"].dump(), first["variant"].get<std::string>(),
                        first["error"].get<double>(), verdict(first));
    rows.clear();
    for (const Json& op : first["ops"])
      rows.push_back({op["name"], op["op"], op["module_path"], op["source"]});
    text += format_table(rows, "llll", 2);
    if (!rows.empty())
      text += fmt::format("To move these ops to the CPU: {}\n", printable(first["option"]));
    if (report["passed"].get<bool>()) text += "The outputs are within tolerance all the same.\n";
  }
  return text + (report["passed"].get<bool>() ? "\nPASSED\n" : "\nFAILED\n");
}

}  // namespace

cpu::Values reference_values(const Blueprint& blueprint, std::span<const Array> inputs,
                             std::span<const NodeId> wanted) {
  const Graph graph =
      passes::quantize_weights(blueprint.lowered().graph, blueprint.storage(), false);
  const Sizes sizes = check_inputs(blueprint.program(), graph, inputs);
  cpu::Values values;
  for (NodeId id = 0; id < graph.size(); ++id) {
    if (const auto* input = graph[id].as<prim::Input>())
      values[id] = cpu::dense(inputs[input->position], graph[id].type.dtype);
    if (const auto* state = graph[id].as<prim::State>())
      values[id] = graph.states[state->position].initial.read();
  }
  std::vector<NodeId> targets;
  for (const NodeId id : wanted) targets.push_back(graph.descendants[id]);
  cpu::evaluate(graph, targets, sizes, values);
  cpu::Values found;
  for (const NodeId id : wanted) found[id] = values.at(graph.descendants[id]);
  return found;
}

std::vector<Tensor> run_afresh(Session& session, std::span<const Array> inputs,
                               const Instrumentation& instrumentation, const Inspector& inspect) {
  std::vector<Array> copies;
  for (const Array& input : inputs) copies.push_back(Array::of(cpu::copy_of(input)));
  session.reset();
  return session.run(copies, instrumentation, inspect);
}

CheckReport check(Session& session, const CheckRequest& request) {
  const Blueprint& blueprint = session.blueprint();
  const std::vector<Tensor> outputs = run_afresh(session, request.inputs);
  if (request.expected.size() > outputs.size()) {
    fail("{} expected files were given, but the model has {} outputs", request.expected.size(),
         outputs.size());
  }
  const std::vector<NodeId>& output_nodes = blueprint.lowered().graph.outputs;
  const cpu::Values reference = reference_values(blueprint, request.inputs, output_nodes);
  const double tolerance = tolerance_of(blueprint);

  bool passed = true;
  Json entries = Json::array();
  for (size_t i = 0; i < outputs.size(); ++i) {
    const auto compare_with = [&](const Array& other) {
      const Difference found = difference(Array::of(outputs[i]), other);
      passed &= found.within(tolerance);
      return describe(found, tolerance);
    };
    Json entry = {{"name", blueprint.program().output_names[i]}};
    entry.update(compare_with(reference.at(output_nodes[i])));
    if (i < request.expected.size()) entry["expected"] = compare_with(request.expected[i]);
    entries.push_back(entry);
  }
  int varying = 0;
  for (int i = 0; i < request.repeats; ++i) {
    varying += !std::ranges::equal(run_afresh(session, request.inputs), outputs, have_same_bits);
  }
  const Json report = {
      {"format_version", kFormatVersion},
      {"file", blueprint.name()},
      {"device", blueprint.device_name()},
      {"tolerance", tolerance},
      {"passed", passed && varying == 0},
      {"outputs", entries},
      {"repeats", request.repeats},
      {"varying_runs", varying},
      {"first_mismatch",
       session.gpu() ? first_mismatch(session, request.inputs, tolerance) : Json()}};
  session.reset();
  return {report["passed"].get<bool>(), dump(report), as_text(report)};
}

}  // namespace pumice::reports
