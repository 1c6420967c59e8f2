// The plan for people: as text, and as a page.
#include <algorithm>
#include <map>

#include "embedded_plan_page.h"
#include "reports/json.h"
#include "reports/plan.h"
#include "reports/table.h"

namespace pumice {
namespace {

using reports::format_amount;
using reports::format_table;
using reports::Json;
using reports::printable;
using reports::Row;

// Moving a byte takes about as long as this much arithmetic. The page has the same figure.
constexpr double kFlopsPerByte = 16;

double work_of(const Json& op) {
  return op["flops"].get<double>() + kFlopsPerByte * op["bytes"].get<double>();
}

std::string percent(double part, double whole) {
  return fmt::format("{:.1f}%", whole > 0 ? 100 * part / whole : 0);
}

std::string joined_text(const Json& items) {
  return fmt::format("{}", fmt::join(items.get<std::vector<std::string>>(), ", "));
}

std::string summary_text(const Json& plan) {
  const Json& summary = plan["summary"];
  std::map<std::string, double> work;
  double total_work = 0;
  for (const Json& op : plan["ops"]) {
    work[op["unit"].get<std::string>()] += work_of(op);
    total_work += work_of(op);
  }
  std::vector<Row> units{{"unit", "ops", "share", "work"}};
  for (const char* unit : {"gpu", "cpu", "folded", "unsupported"}) {
    units.push_back({unit, summary[unit].dump(),
                     percent(summary[unit].get<double>(), static_cast<double>(plan["ops"].size())),
                     percent(work[unit], total_work)});
  }
  const auto bytes = [&](const char* key) {
    return format_amount(summary[key].get<double>(), "B");
  };
  std::string text =
      printable(fmt::format("{} on {}, precision {}{}", plan["file"].get<std::string>(),
                            plan["device"].get<std::string>(), plan["precision"].get<std::string>(),
                            plan["dynamic"].get<bool>() ? ", at the example's sizes" : ""));
  text += "\n\n" + format_table(units, "lrrr", 2) + "\n";
  text +=
      format_table({{"GPU partitions", summary["partitions"].dump()},
                    {"dispatches", summary["dispatches"].dump()},
                    {"crossing units", bytes("transfer_bytes")},
                    {"peak memory", fmt::format("{} (weights {}, state {}, activations {})",
                                                bytes("peak_bytes"), bytes("weight_bytes"),
                                                bytes("state_bytes"), bytes("activation_bytes"))}},
                   "ll", 2);
  if (plan["models"].size() == 1) return text;
  std::vector<Row> models{
      {"model", "gpu", "cpu", "folded", "unsupported", "partitions", "dispatches"}};
  for (const Json& model : plan["models"]) {
    Row row{model["name"].get<std::string>()};
    while (row.size() < models[0].size())
      row.push_back(model["summary"][models[0][row.size()]].dump());
    models.push_back(row);
  }
  return text + "\n" + format_table(models, "lrrrrrr", 2);
}

int64_t total_of(const Json& counts) {
  int64_t total = 0;
  for (const Json& count : counts) total += count.get<int64_t>();
  return total;
}

std::string counted(int64_t count, std::string_view noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

// The commonest first.
std::string counts_text(std::string_view heading, const Json& counts) {
  if (counts.empty()) return "";
  std::vector<Row> rows;
  for (const auto& [op, count] : counts.items()) rows.push_back({count.dump(), op});
  std::ranges::stable_sort(rows, std::greater(), [](const Row& row) { return std::stoll(row[0]); });
  return fmt::format("\n  {}\n{}", heading, format_table(rows, "rl", 4));
}

// How ExecuTorch split a method of a .pte, which has no bearing on how Pumice runs it.
std::string delegation_text(const std::string& method, const Json& delegation) {
  struct Backend {
    int partitions = 0;
    Json ops = Json::object();
  };
  std::map<std::string, Backend> backends;
  std::vector<Row> rows{{"partition", "back end", "payload", "weights", "ops"}};
  for (const Json& partition : delegation["partitions"]) {
    const auto bytes = [&](const char* key) {
      return partition[key].is_null() ? "-" : format_amount(partition[key].get<double>(), "B");
    };
    const Json& ops = partition["ops"];
    rows.push_back({std::to_string(rows.size() - 1), partition["backend"], bytes("bytes"),
                    bytes("weight_bytes"), ops.is_null() ? "-" : std::to_string(total_of(ops))});
    Backend& backend = backends[partition["backend"]];
    ++backend.partitions;
    for (const auto& [op, count] : ops.items())
      backend.ops[op] = backend.ops.value(op, int64_t{0}) + count.get<int64_t>();
  }
  std::vector<std::string> parts;
  std::string details = backends.empty() ? "" : "\n" + format_table(rows, "rlrrr", 2);
  for (const auto& [name, backend] : backends) {
    parts.push_back(counted(backend.partitions, name + " partition"));
    details += counts_text("inside " + name, backend.ops);
    if (name == "CoreMLBackend")
      details += "\n  python -m pumice.coreml lists the ops inside these.\n";
  }
  const Json& outside = delegation["ops_outside"];
  return fmt::format("\nIn the file, {} has {}, and {} outside.\n{}{}", printable(method),
                     parts.empty() ? "no partitions" : joined_text(parts),
                     counted(total_of(outside), "op"), details, counts_text("outside", outside));
}

std::string fallbacks_text(const Json& plan) {
  using Key = std::tuple<std::string, std::string, std::string>;
  std::map<Key, std::map<std::string, std::vector<const Json*>>> groups;
  for (const Json& op : plan["ops"]) {
    if (op["unit"] != "cpu" && op["unit"] != "unsupported") continue;
    const auto reason = op["reason"].get<std::string>();
    groups[{op["unit"], reason.substr(0, reason.find("; it got")), op["remedy"]}][op["op"]]
        .push_back(&op);
  }
  if (groups.empty()) return "\nNothing is off the GPU.\n";
  std::string text;
  for (const auto& [key, by_type] : groups) {
    const auto& [unit, reason, remedy] = key;
    text +=
        fmt::format("\n{}: {}\n", unit == "cpu" ? "On the CPU" : "Unsupported", printable(reason));
    std::vector<Row> rows;
    for (const auto& [type, ops] : by_type) {
      const Json& first = *ops[0];
      rows.push_back(
          {std::to_string(ops.size()), type,
           fmt::format(
               "{} {} {}", ops.size() > 1 ? "first in" : "in",
               first["module_path"] == "" ? "the model" : first["module_path"].get<std::string>(),
               first["source"].get<std::string>())});
    }
    text += format_table(rows, "rll", 2);
    if (!remedy.empty()) text += fmt::format("  To change it: {}.\n", remedy);
  }
  return text;
}

std::string ops_text(const Json& plan) {
  constexpr size_t kMostNames = 4;
  std::vector<Row> rows{{"name", "op", "module", "source", "shapes", "unit", "also", "FLOPs",
                         "bytes", "kernel or reason"}};
  for (const Json& op : plan["ops"]) {
    std::vector<std::string> how;
    for (const Json& id : op["kernels"]) {
      const Json& kernel = plan["kernels"][id.get<size_t>()];
      std::vector<std::string> others;
      for (const Json& other : kernel["ops"]) {
        const Json& name = plan["ops"][other.get<size_t>()]["name"];
        if (name != op["name"] && others.size() <= kMostNames)
          others.push_back(others.size() < kMostNames ? name.get<std::string>() : "...");
      }
      how.push_back(fmt::format("#{} {} ({}){}{}", id.dump(), kernel["variant"].get<std::string>(),
                                kernel["rule"].get<std::string>(),
                                others.empty() ? "" : ", fused with ", fmt::join(others, ", ")));
    }
    auto also = op["capable_units"].get<std::vector<std::string>>();
    std::erase(also, op["unit"].get<std::string>());
    const auto amount = [&](const char* key) {
      return op[key] == 0 ? "" : format_amount(op[key].get<double>(), "");
    };
    rows.push_back(
        {op["name"], op["op"], op["module_path"], op["source"],
         joined_text(op["inputs"]) + " -> " + joined_text(op["outputs"]), op["unit"],
         joined_text(also), amount("flops"), amount("bytes"),
         how.empty() ? op["reason"].get<std::string>() : fmt::format("{}", fmt::join(how, "; "))});
  }
  return "\n" + format_table(rows, "lllllllrrl");
}

}  // namespace

std::string reports::plan_text(const std::string& json, bool show_fallbacks, bool show_ops) {
  const Json plan = Json::parse(json);
  std::string text = summary_text(plan);
  for (const Json& model : plan["models"]) {
    if (model.contains("delegation")) text += delegation_text(model["name"], model["delegation"]);
  }
  return text + (show_fallbacks ? fallbacks_text(plan) : "") + (show_ops ? ops_text(plan) : "");
}

std::string reports::plan_page(const std::string& json) {
  return reports::fill_page(embedded::plan_page, "PLAN_JSON", Json::parse(json));
}

}  // namespace pumice
