// A profile for people and for spreadsheets.
#include "reports/table.h"
#include "tools/timing/profile.h"

namespace pumice::perf {
namespace {

using reports::format_amount;
using reports::format_table;
using reports::Row;

std::string fixed(const Json& number) { return fmt::format("{:.1f}", number.get<double>()); }

std::string percent(double fraction) { return fmt::format("{:.1f}%", 100 * fraction); }

std::string summary_text(const Json& document) {
  const Json& summary = document["summary"];
  const Json& ceilings = document["ceilings"];
  std::string text = reports::printable(fmt::format(
      "{} on {}, precision {}", document["file"].get<std::string>(),
      document["device"]["name"].get<std::string>(), document["precision"].get<std::string>()));
  std::vector<Row> rows{
      {"a call", fmt::format("{} us: {} on the GPU, {} in CPU ops, {} elsewhere on the host",
                             fixed(summary["total_us"]), fixed(summary["device_us"]),
                             fixed(summary["cpu_us"]), fixed(summary["host_us"]))}};
  if (!ceilings.is_null()) {
    const auto rate = [&](const char* key, const char* unit) {
      return format_amount(1e9 * ceilings[key].get<double>(), unit);
    };
    rows.push_back(
        {"timed apart", fmt::format("{} us in {} kernels, {} in gaps, {} in transfers",
                                    fixed(summary["kernel_us"]), summary["dispatches"].dump(),
                                    fixed(summary["gap_us"]), fixed(summary["transfer_us"]))});
    const std::string matrix =
        ceilings["matrix_gflop_per_s"] == 0
            ? ""
            : fmt::format(" ({} on the matrix units)", rate("matrix_gflop_per_s", "FLOP/s"));
    rows.push_back({"ceilings", fmt::format("{}, {}{}, {} us a launch", rate("gb_per_s", "B/s"),
                                            rate("gflop_per_s", "FLOP/s"), matrix,
                                            fixed(ceilings["launch_us"]))});
  }
  return text + "\n\n" + format_table(rows, "ll", 2);
}

// Tables of timed entries, slowest first, each row led by its time and its share.
class Tables {
 public:
  Tables(const Json& document, size_t most_rows) : document_(document), most_rows_(most_rows) {
    for (const char* list : {"kernels", "cpu_ops", "transfers"}) {
      for (const Json& entry : document[list]) total_ += entry["time_us"].get<double>();
    }
  }

  std::string text(const char* list, const char* title, const Row& header,
                   const std::string& alignment,
                   const std::function<Row(const Json&)>& cells) const {
    std::vector<const Json*> entries;
    for (const Json& entry : document_[list]) entries.push_back(&entry);
    if (entries.empty()) return "";
    const auto time_of = [](const Json* entry) { return entry->at("time_us").get<double>(); };
    std::ranges::stable_sort(entries, std::greater(), time_of);
    const size_t shown = most_rows_ == 0 ? entries.size() : std::min(most_rows_, entries.size());
    std::vector<Row> rows{joined(Row{"us", "share"}, header)};
    for (const Json* entry : std::span(entries).first(shown)) {
      const Row lead{fixed(time_of(entry)), percent(total_ > 0 ? time_of(entry) / total_ : 0)};
      rows.push_back(joined(lead, cells(*entry)));
    }
    const std::string cut =
        fmt::format(": the slowest {} of {} (--top 0 shows all)", shown, entries.size());
    return fmt::format("\n{}{}\n{}", title, shown < entries.size() ? cut : "",
                       format_table(rows, "rr" + alignment, 2));
  }

 private:
  const Json& document_;
  size_t most_rows_;
  double total_ = 0;
};

Row kernel_cells(const Json& kernel) {
  const size_t fused = kernel["ops"].size();
  return {fixed(kernel["gap_us"]),
          fixed(kernel["gb_per_s"]),
          percent(kernel["bandwidth_share"]),
          fixed(kernel["gflop_per_s"]),
          percent(kernel["arithmetic_share"]),
          kernel["bound"],
          fmt::format("#{} {}", kernel["id"].dump(), kernel["variant"].get<std::string>()),
          kernel["name"].get<std::string>() + (fused > 1 ? fmt::format(" +{}", fused - 1) : ""),
          kernel["module_path"]};
}

}  // namespace

std::string profile_text(const Json& document, size_t most_rows) {
  const Tables tables(document, most_rows);
  return summary_text(document) +
         tables.text(
             "kernels", "Kernels",
             {"gap", "GB/s", "of peak", "GFLOP/s", "of peak", "bound", "kernel", "ops", "module"},
             "rrrrrllll", kernel_cells) +
         tables.text("cpu_ops", "CPU ops", {"name", "op", "module"}, "lll",
                     [](const Json& op) { return Row{op["name"], op["op"], op["module_path"]}; }) +
         tables.text("transfers", "Transfers", {"size", "GB/s", "transfer"}, "rrl",
                     [](const Json& transfer) {
                       return Row{format_amount(transfer["bytes"], "B"),
                                  fixed(transfer["gb_per_s"]), transfer["name"]};
                     }) +
         tables.text("operators", "By operator", {"ops", "operator"}, "rl",
                     [](const Json& total) { return Row{total["ops"].dump(), total["op"]}; }) +
         tables.text("modules", "By module", {"ops", "module"}, "rl", [](const Json& total) {
           return Row{total["ops"].dump(),
                      total["module_path"] == "" ? Json("(the model)") : total["module_path"]};
         });
}

std::string profile_csv(const Json& document) {
  Json records = Json::array();
  for (const auto& [list, kind] :
       {std::pair{"kernels", "kernel"}, {"cpu_ops", "cpu"}, {"transfers", "transfer"}}) {
    for (const Json& entry : document[list]) records.emplace_back(entry)["kind"] = kind;
  }
  return reports::format_csv(
      records,
      {"kind", "id", "name", "op", "module_path", "variant", "calls", "time_us", "gap_us", "bytes",
       "flops", "gb_per_s", "gflop_per_s", "bandwidth_share", "arithmetic_share", "bound"});
}

}  // namespace pumice::perf
