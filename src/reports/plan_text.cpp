// The plan for people: as text, and as a page.
#include <algorithm>
#include <map>

#include "embedded_plan_page.h"
#include "reports/document.h"
#include "reports/plan.h"
#include "reports/table.h"

namespace pumice::reports {
namespace {

// Moving a byte takes about as long as this much arithmetic. The page has the same figure.
constexpr double kFlopsPerByte = 16;

double work_of(const PlannedOp& op) {
  return static_cast<double>(op.flops) + kFlopsPerByte * static_cast<double>(op.bytes);
}

std::string percent(double part, double whole) {
  return fmt::format("{:.1f}%", whole > 0 ? 100 * part / whole : 0);
}

std::string joined_text(const std::vector<std::string>& items) {
  return fmt::to_string(fmt::join(items, ", "));
}

std::string bytes_text(auto bytes) { return format_amount(static_cast<double>(bytes), "B"); }

std::string units_text(const PlanReport& plan) {
  std::array<double, kOpCounts.size()> work{};
  double total_work = 0;
  for (const PlannedOp& op : plan.ops) {
    work.at(static_cast<size_t>(op.unit)) += work_of(op);
    total_work += work_of(op);
  }
  std::vector<Row> rows{{"unit", "ops", "share", "work"}};
  for (size_t unit = 0; unit < work.size(); ++unit) {
    const int64_t count = plan.summary.*kOpCounts[unit];
    rows.push_back({word_for(static_cast<OpUnit>(unit)), std::to_string(count),
                    percent(static_cast<double>(count), static_cast<double>(plan.ops.size())),
                    percent(work[unit], total_work)});
  }
  return format_table(rows, "lrrr", 2);
}

std::string summary_text(const PlanReport& plan) {
  const PlanSummary& summary = plan.summary;
  std::string text =
      printable(fmt::format("{} on {}, precision {}{}", plan.file, plan.device, plan.precision,
                            plan.dynamic ? ", at the example's sizes" : ""));
  text += "\n\n" + units_text(plan) + "\n";
  text += format_table(
      {{"GPU partitions", std::to_string(summary.partitions)},
       {"dispatches", std::to_string(summary.dispatches)},
       {"crossing units", bytes_text(summary.transfer_bytes)},
       {"peak memory",
        fmt::format("{} (weights {}, state {}, activations {})", bytes_text(summary.peak_bytes),
                    bytes_text(summary.weight_bytes), bytes_text(summary.state_bytes),
                    bytes_text(summary.activation_bytes))}},
      "ll", 2);
  if (plan.models.size() == 1) return text;
  std::vector<Row> rows{
      {"model", "gpu", "cpu", "folded", "unsupported", "partitions", "dispatches"}};
  for (const PlannedModel& model : plan.models) {
    const PlanSummary& own = model.summary;
    Row& row = rows.emplace_back(Row{model.name});
    for (const int64_t count :
         {own.gpu, own.cpu, own.folded, own.unsupported, own.partitions, own.dispatches})
      row.push_back(std::to_string(count));
  }
  return text + "\n" + format_table(rows, "lrrrrrr", 2);
}

int64_t ops_in(const CountsByOp& counts) {
  int64_t total = 0;
  for (const auto& [op, count] : counts) total += count;
  return total;
}

std::string counted(int64_t count, std::string_view noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

// The sums of `parts`, the commonest op first, and otherwise as they first appear.
std::string counts_text(std::string_view heading, const std::vector<CountsByOp>& parts) {
  CountsByOp totals;
  std::vector<Row> rows;
  for (const CountsByOp& part : parts) {
    for (const auto& [op, count] : part) {
      if (!totals.contains(op)) rows.push_back({"", op});
      totals[op] += count;
    }
  }
  if (rows.empty()) return "";
  for (Row& row : rows) row[0] = std::to_string(totals[row[1]]);
  std::ranges::stable_sort(rows, std::greater(), [&](const Row& row) { return totals[row[1]]; });
  return fmt::format("\n  {}\n{}", heading, format_table(rows, "rl", 4));
}

std::string delegation_text(const std::string& method, const Delegation& delegation) {
  std::map<std::string, std::vector<CountsByOp>> backends;
  std::vector<Row> rows{{"partition", "back end", "payload", "weights", "ops"}};
  for (const DelegatedPartition& partition : delegation.partitions) {
    rows.push_back({std::to_string(rows.size() - 1), partition.backend, bytes_text(partition.bytes),
                    partition.weight_bytes ? bytes_text(*partition.weight_bytes) : "-",
                    partition.ops ? std::to_string(ops_in(*partition.ops)) : "-"});
    backends[partition.backend].push_back(partition.ops.value_or(CountsByOp()));
  }
  std::vector<std::string> parts;
  std::string details = backends.empty() ? "" : "\n" + format_table(rows, "rlrrr", 2);
  for (const auto& [name, partitions] : backends) {
    parts.push_back(counted(std::ssize(partitions), name + " partition"));
    details += counts_text("inside " + name, partitions);
    if (name == "CoreMLBackend")
      details += "\n  python -m pumice.coreml lists the ops inside these.\n";
  }
  const CountsByOp& outside = delegation.ops_outside;
  return fmt::format("\nIn the file, {} has {}, and {} outside.\n{}{}", printable(method),
                     parts.empty() ? "no partitions" : joined_text(parts),
                     counted(ops_in(outside), "op"), details, counts_text("outside", {outside}));
}

// Only if some are in few bits.
std::string weights_text(const PlanReport& plan) {
  std::map<std::string, std::vector<const PlannedOp*>> by_format;
  for (const PlannedOp& op : plan.ops) {
    if (op.weights) by_format[*op.weights].push_back(&op);
  }
  std::vector<Row> rows{{"weights", "ops", "first in"}};
  bool has_low_bits = false;
  for (const auto& [format, ops] : by_format) {
    has_low_bits |= format.find("float") == std::string::npos;
    rows.push_back({format, std::to_string(ops.size()),
                    ops[0]->module_path.empty() ? ops[0]->name : ops[0]->module_path});
  }
  return has_low_bits ? "\n" + format_table(rows, "lrl", 2) : "";
}

std::string fallbacks_text(const PlanReport& plan) {
  using Key = std::tuple<OpUnit, std::string, std::string>;
  std::map<Key, std::map<std::string, std::vector<const PlannedOp*>>> groups;
  for (const PlannedOp& op : plan.ops) {
    if (op.unit != OpUnit::Cpu && op.unit != OpUnit::Unsupported) continue;
    const std::string reason = op.reason.substr(0, op.reason.find("; it got"));
    groups[{op.unit, reason, op.remedy}][op.op].push_back(&op);
  }
  if (groups.empty()) return "\nNothing is off the GPU.\n";
  std::string text;
  for (const auto& [key, by_type] : groups) {
    const auto& [unit, reason, remedy] = key;
    text += fmt::format("\n{}: {}\n", unit == OpUnit::Cpu ? "On the CPU" : "Unsupported",
                        printable(reason));
    std::vector<Row> rows;
    for (const auto& [type, ops] : by_type) {
      const PlannedOp& first = *ops[0];
      rows.push_back(
          {std::to_string(ops.size()), type,
           fmt::format("{} {} {}", ops.size() > 1 ? "first in" : "in",
                       first.module_path.empty() ? "the model" : first.module_path, first.source)});
    }
    text += format_table(rows, "rll", 2);
    if (!remedy.empty()) text += fmt::format("  To change it: {}.\n", remedy);
  }
  return text;
}

// A plan may be from a file, so its positions are checked.
template <typename Entry>
const Entry& entry_at(const std::vector<Entry>& entries, int64_t position, const char* noun) {
  if (position < 0 || position >= std::ssize(entries))
    fail<Malformed>("there is no {} {}", noun, position);
  return entries[position];
}

std::string kernels_text(const PlanReport& plan, const PlannedOp& op) {
  constexpr size_t kMostNames = 4;
  std::vector<std::string> all;
  for (const int64_t id : op.kernels) {
    const PlannedKernel& kernel = entry_at(plan.kernels, id, "kernel");
    std::vector<std::string> others;
    for (const int64_t other : kernel.ops) {
      const std::string& name = entry_at(plan.ops, other, "op").name;
      if (name != op.name && others.size() <= kMostNames)
        others.push_back(others.size() < kMostNames ? name : "...");
    }
    all.push_back(fmt::format("#{} {} ({}){}{}", id, kernel.variant, kernel.rule,
                              others.empty() ? "" : ", fused with ", joined_text(others)));
  }
  return fmt::to_string(fmt::join(all, "; "));
}

std::string ops_text(const PlanReport& plan) {
  const auto amount = [](int64_t count) {
    return count == 0 ? "" : format_amount(static_cast<double>(count), "");
  };
  std::vector<Row> rows{{"name", "op", "module", "source", "shapes", "weights", "unit", "also",
                         "FLOPs", "bytes", "kernel or reason"}};
  for (const PlannedOp& op : plan.ops) {
    std::vector<std::string> also;
    for (const OpUnit unit : op.capable_units) {
      if (unit != op.unit) also.emplace_back(word_for(unit));
    }
    rows.push_back({op.name, op.op, op.module_path, op.source,
                    joined_text(op.inputs) + " -> " + joined_text(op.outputs),
                    op.weights.value_or(""), word_for(op.unit), joined_text(also), amount(op.flops),
                    amount(op.bytes), op.kernels.empty() ? op.reason : kernels_text(plan, op)});
  }
  return "\n" + format_table(rows, "llllllllrrl");
}

[[noreturn]] void refuse_plan(const Malformed& error) {
  fail("this cannot be read as a plan: {}", error.what());
}

}  // namespace

std::string plan_text(const std::string& json, bool show_fallbacks, bool show_ops) try {
  const auto plan = Document::parse(json).as<PlanReport>();
  std::string text = summary_text(plan) + weights_text(plan);
  for (const PlannedModel& model : plan.models) {
    if (model.delegation) text += delegation_text(model.name, *model.delegation);
  }
  return text + (show_fallbacks ? fallbacks_text(plan) : "") + (show_ops ? ops_text(plan) : "");
} catch (const Malformed& error) {
  refuse_plan(error);
}

std::string plan_page(const std::string& json) try {
  return Document::parse(json).in_page(embedded::plan_page, "PLAN_JSON");
} catch (const Malformed& error) {
  refuse_plan(error);
}

}  // namespace pumice::reports
