#include "tools/check/check.h"

#include <algorithm>
#include <cstring>

#include "backends/cpu/blocks.h"
#include "compiler/specialize.h"
#include "tools/check/effects.h"

namespace pumice::reports {
namespace {

// The report's list for each kind of effect.
constexpr std::array kLists{&CheckReport::outputs, &CheckReport::written_inputs,
                            &CheckReport::states};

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
      if (!seen.insert(store.buffer).second || kernel.keeps_in_shared_memory(store.buffer))
        continue;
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

Nullable<Mismatch> first_mismatch(Session& session, std::span<const Array> inputs,
                                  double tolerance) {
  Nullable<Mismatch> result;
  session.reset();
  call_on_copies(session, inputs, {.keep_all = true}, [&](const Inspection& call) {
    const Executable& executable = call.executable;
    const Graph& graph = executable.graph;
    const Schedule& schedule = executable.schedule;
    const std::vector<Boundary> boundaries = find_boundaries(executable, call.sizes);
    std::vector<NodeId> wanted;
    for (const Boundary& boundary : boundaries) wanted.push_back(boundary.lowered);
    const cpu::Values reference = Reference(executable, inputs, session.seed()).values_of(wanted);
    for (const Boundary& at : boundaries) {
      cpu::Values values{{at.stored, call.gpu->read(at.buffer, call.sizes)}};
      for (size_t i = 0; i < graph.measured.size(); ++i)
        values[graph.measured[i]] =
            cpu::filled(DType::Int64, {}, call.sizes[graph.first_measured_symbol + i]);
      cpu::evaluate(graph, {&at.rewritten, 1}, call.sizes, values);
      const Difference found = difference(values.at(at.rewritten), reference.at(at.lowered));
      if (found.within(tolerance)) continue;
      const Kernel& kernel = schedule.kernels[at.kernel];
      const Tile tile = session.tiles_of(executable, call.gpu->planned_sizes())[at.kernel];
      result =
          Mismatch{{found.error, found.fault}, at.position, kernel.kind->variant(kernel, tile)};
      for (const int op : kernel.ops)
        result->ops.push_back(identity_of(executable.program->ops[op]));
      result->option = option_to_move(*executable.program, kernel.ops);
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

void keep_worse(CheckedEffect& entry, const Finding& found, int call) {
  if (call > 1 && (!entry.passed || (found.passed && entry.error >= found.error))) return;
  static_cast<Finding&>(entry) = found;
  entry.call = call;
}

}  // namespace

Check check(Session& session, const CheckRequest& request) {
  const Executable& executable = session.executable();
  const Effects expected = expected_effects(executable, request.expected);
  const double tolerance = tolerance_of(executable);
  CheckReport report{.file = executable.name,
                     .device = executable.device_name(),
                     .tolerance = tolerance,
                     .repeats = request.repeats};

  Examiner examiner(tolerance);
  const auto examine = [&](int call, const Effects& ours, const Effects& theirs) {
    if (expected.empty() && !has_kernels(session.latest_executable())) {
      fail(
          "nothing runs on a GPU, so the CPU could only be compared with itself. Give your own "
          "outputs with --expected");
    }
    report.calls = call;
    const auto findings = examiner.compare(ours, theirs, "the CPU's", call);
    std::array<size_t, kLists.size()> filled{};
    for (size_t i = 0; i < findings.size(); ++i) {
      const auto kind = static_cast<size_t>(theirs[i].kind);
      std::vector<CheckedEffect>& list = report.*kLists.at(kind);
      if (call == 1) list.push_back({{}, theirs[i].name});
      keep_worse(list.at(filled.at(kind)++), findings[i], call);
    }
    if (call > 1) return;
    for (size_t i = 0; const auto& found : examiner.compare(ours, expected, "its expected file"))
      report.outputs.at(i++).expected = found;
    report.varying_runs = count_varying_runs(session, request, ours);
  };
  call_side_by_side(session, request.inputs, examine);

  Verdict verdict = examiner.verdict();
  if (report.varying_runs > 0) verdict.ask("the results").reject("vary from run to run");
  report.passed = verdict.passed();
  if (session.gpu()) report.first_mismatch = first_mismatch(session, request.inputs, tolerance);
  session.reset();
  return {report, verdict};
}

}  // namespace pumice::reports
