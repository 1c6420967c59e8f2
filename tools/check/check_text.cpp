#include "reports/table.h"
#include "tools/check/check_report.h"

namespace pumice::reports {
namespace {

std::string outcome_of(const Finding& found) {
  if (found.passed) return "ok";
  return found.fault.empty() ? "MISMATCH" : "MISMATCH: " + found.fault;
}

std::string findings_text(const CheckReport& report) {
  std::vector<Row> rows;
  const auto add_row = [&](const std::string& name, const Finding& found, int call) {
    const std::string when = found.passed || call == 1 ? "" : fmt::format(" (call {})", call);
    rows.push_back({name, fmt::format("error {:.2e}", found.error), outcome_of(found) + when});
  };
  const auto add_rows = [&](const char* prefix, const std::vector<CheckedEffect>& effects) {
    for (const CheckedEffect& effect : effects) {
      add_row(prefix + effect.name, effect, effect.call);
      if (effect.expected) add_row("  against the expected file", *effect.expected, 1);
    }
  };
  add_rows("", report.outputs);
  add_rows("written input ", report.written_inputs);
  add_rows("state ", report.states);
  return format_table(rows, "lll", 2);
}

std::string mismatch_text(const Mismatch& first) {
  const std::string heading =
      fmt::format("\nThe first kernel to disagree is #{} ({}): error {:.2e}, {}\n", first.kernel,
                  first.variant, first.error, outcome_of(first));
  std::vector<Row> rows;
  for (const OpIdentity& op : first.ops)
    rows.push_back({op.name, op.op, op.module_path, op.source});
  const std::string remedy =
      fmt::format("To move these ops to the CPU: {}\n", printable(first.option));
  return heading + format_table(rows, "llll", 2) + (rows.empty() ? "" : remedy);
}

}  // namespace

std::string check_text(const CheckReport& report) {
  std::string text = printable(fmt::format("{} on {} against the CPU, tolerance {:.0e}",
                                           report.file, report.device, report.tolerance));
  if (report.calls != 1) text += fmt::format(", over {} calls", report.calls);
  text += "\n\n" + findings_text(report);
  if (report.repeats != 0) {
    text += fmt::format("\n{} of {} more runs differed from the first.\n", report.varying_runs,
                        report.repeats);
  }
  if (report.first_mismatch) {
    text += mismatch_text(*report.first_mismatch);
    if (report.passed) text += "The outputs are within tolerance all the same.\n";
  }
  return text + (report.passed ? "\nPASSED\n" : "\nFAILED\n");
}

}  // namespace pumice::reports
