#include "tools/check/check.h"

#include <algorithm>
#include <cstring>

#include "backends/cpu/blocks.h"
#include "compiler/specialize.h"
#include "reports/json.h"
#include "reports/table.h"
#include "tools/check/effects.h"

namespace pumice::reports {
namespace {

constexpr int kFormatVersion = 1;
// The report's list for each kind of effect, and what goes before a name in its table.
constexpr std::array<std::pair<const char*, const char*>, 3> kLists{
    {{"outputs", ""}, {"written_inputs", "written input "}, {"states", "state "}}};

// A value that a kernel stores, and the node of the lowered graph that it should equal.
struct Boundary {
  int kernel;
  size_t position;  // in the order of dispatch
  BufferId buffer;
  NodeId stored;
  NodeId rewritten;  // `stored`, or a view of it in the lowered node's shape
  NodeId lowered;
};

std::vector<Boundary> find_boundaries(const Executable& executable, const Sizes& sizes) {
  const Graph& graph = executable.graph;
  const Schedule& schedule = executable.schedule;
  const Graph& lowered = executable.lowered->graph;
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

Json describe(const Examiner::Finding& found) {
  return {{"error", found.error}, {"fault", found.fault}, {"passed", found.passed}};
}

Json first_mismatch(Session& session, std::span<const Array> inputs, double tolerance) {
  Json result;
  session.reset();
  call_on_copies(session, inputs, {.keep_all = true}, [&](const Inspection& call) {
    const Executable& executable = call.executable;
    const Graph& graph = executable.graph;
    const Schedule& schedule = executable.schedule;
    const std::vector<Boundary> boundaries = find_boundaries(executable, call.sizes);
    std::vector<NodeId> wanted;
    for (const Boundary& boundary : boundaries) wanted.push_back(boundary.lowered);
    const cpu::Values reference = Reference(executable, inputs).values_of(wanted);
    for (const Boundary& at : boundaries) {
      cpu::Values values{
          {at.stored,
           call.gpu->read(at.buffer, call.recording->plan().buffers[at.buffer], call.sizes)}};
      cpu::evaluate(graph, {&at.rewritten, 1}, call.sizes, values);
      const Difference found = difference(values.at(at.rewritten), reference.at(at.lowered));
      if (found.within(tolerance)) continue;
      const Kernel& kernel = schedule.kernels[at.kernel];
      result = describe({found.error, found.fault, false});
      result["kernel"] = at.position;
      result["variant"] = kernel.kind->variant(
          kernel, tiles_for(executable, bucket_of(executable, call.sizes))[at.kernel]);
      result["ops"] = Json::array();
      for (const int op : kernel.ops)
        result["ops"].push_back(identity_of(executable.program->ops[op]));
      result["option"] = option_to_move(*executable.program, kernel.ops);
      return;
    }
  });
  return result;
}

bool has_kernels(const Executable& executable) {
  return !executable.schedule.kernels.empty() ||
         std::ranges::any_of(executable.bodies,
                             [](const auto& body) { return has_kernels(*body.second); });
}

bool have_same_bits(const Effect& first, const Effect& second) {
  const Array a = cpu::dense(first.value);
  const Array b = cpu::dense(second.value);
  return a.shape == b.shape && (a.size() == 0 || std::memcmp(a.data, b.data, a.nbytes()) == 0);
}

// Leaves the session as `first` did.
int count_varying_runs(Session& session, const CheckRequest& request, const Effects& first) {
  int varying = 0;
  for (int i = 0; i < request.repeats; ++i) {
    session.reset();
    varying += !std::ranges::equal(call_on_copies(session, request.inputs), first, have_same_bits);
  }
  return varying;
}

// An entry shows the first call that failed, or else the one with the largest error.
void keep_worse(Json& entry, const Examiner::Finding& found, int call) {
  if (call > 1 && (entry["passed"] == false || (found.passed && entry["error"] >= found.error)))
    return;
  entry.update(describe(found));
  entry["call"] = call;
}

std::string outcome_of(const Json& entry) {
  const auto fault = entry["fault"].get<std::string>();
  return entry["passed"].get<bool>() ? "ok" : (fault.empty() ? "MISMATCH" : "MISMATCH: " + fault);
}

std::string as_text(const Json& report) {
  std::string text = printable(
      fmt::format("{} on {} against the CPU, tolerance {:.0e}", report["file"].get<std::string>(),
                  report["device"].get<std::string>(), report["tolerance"].get<double>()));
  if (report["calls"] != 1) text += fmt::format(", over {} calls", report["calls"].dump());
  std::vector<Row> rows;
  const auto add_row = [&](const std::string& name, const Json& entry) {
    const int call = entry["passed"] == true ? 1 : entry.value("call", 1);
    rows.push_back({name, fmt::format("error {:.2e}", entry["error"].get<double>()),
                    outcome_of(entry) + (call == 1 ? "" : fmt::format(" (call {})", call))});
  };
  for (const auto& [list, prefix] : kLists) {
    for (const Json& entry : report[list]) {
      add_row(prefix + entry["name"].get<std::string>(), entry);
      if (entry.contains("expected")) add_row("  against the expected file", entry["expected"]);
    }
  }
  text += "\n\n" + format_table(rows, "lll", 2);
  if (report["repeats"] != 0) {
    text += fmt::format("\n{} of {} more runs differed from the first.\n",
                        report["varying_runs"].dump(), report["repeats"].dump());
  }
  if (const Json& first = report["first_mismatch"]; !first.is_null()) {
    text += fmt::format("\nThe first kernel to disagree is #{} ({}): error {:.2e}, {}\n",
                        first["kernel"].dump(), first["variant"].get<std::string>(),
                        first["error"].get<double>(), outcome_of(first));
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

CheckReport check(Session& session, const CheckRequest& request) {
  const Executable& executable = session.executable();
  const Effects expected = expected_effects(executable, request.expected);
  const double tolerance = tolerance_of(executable);
  Json report = {{"format_version", kFormatVersion},
                 {"file", executable.name},
                 {"device", executable.device_name()},
                 {"tolerance", tolerance},
                 {"passed", false}};
  for (const auto& [list, prefix] : kLists) report[list] = Json::array();

  Examiner examiner(tolerance);
  int varying = 0;
  const auto examine = [&](int call, const Effects& ours, const Effects& theirs) {
    if (expected.empty() && !has_kernels(session.latest_executable())) {
      fail(
          "nothing runs on a GPU, so the CPU could only be compared with itself. Give your own "
          "outputs with --expected");
    }
    report["calls"] = call;
    const auto findings = examiner.compare(ours, theirs, "the CPU's", call);
    std::array<size_t, kLists.size()> filled{};
    for (size_t i = 0; i < findings.size(); ++i) {
      const auto kind = static_cast<size_t>(theirs[i].kind);
      Json& entry = report[kLists.at(kind).first][filled.at(kind)++];
      entry["name"] = theirs[i].name;
      keep_worse(entry, findings[i], call);
    }
    if (call > 1) return;
    for (size_t i = 0; const auto& found : examiner.compare(ours, expected, "its expected file"))
      report["outputs"][i++]["expected"] = describe(found);
    varying = count_varying_runs(session, request, ours);
  };
  call_side_by_side(session, request.inputs, examine);

  Verdict verdict = examiner.verdict();
  if (varying > 0) verdict.ask("the results").reject("vary from run to run");
  report.update({{"passed", verdict.passed()},
                 {"repeats", request.repeats},
                 {"varying_runs", varying},
                 {"first_mismatch",
                  session.gpu() ? first_mismatch(session, request.inputs, tolerance) : Json()}});
  session.reset();
  return {verdict, dump(report), as_text(report)};
}

}  // namespace pumice::reports
