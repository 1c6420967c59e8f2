// A profile for people and for spreadsheets.
#include "reports/table.h"
#include "tools/timing/profile_report.h"

namespace pumice::perf {
namespace {

using reports::format_amount;
using reports::format_table;
using reports::Row;

std::string fixed(double number) { return fmt::format("{:.1f}", number); }

std::string percent(double fraction) { return fmt::format("{:.1f}%", 100 * fraction); }

std::string ceilings_text(const Ceilings& ceilings) {
  const std::string matrix =
      ceilings.matrix_gflop_per_s == 0
          ? ""
          : fmt::format(" ({} on the matrix units)",
                        format_amount(1e9 * ceilings.matrix_gflop_per_s, "FLOP/s"));
  return fmt::format("{}, {}{}, {:.1f} us a launch", format_amount(1e9 * ceilings.gb_per_s, "B/s"),
                     format_amount(1e9 * ceilings.gflop_per_s, "FLOP/s"), matrix,
                     ceilings.launch_us);
}

std::string summary_text(const ProfileReport& report) {
  const CallTimes& times = report.summary;
  const std::string heading =
      fmt::format("{} on {}, precision {}", report.file, report.device.name, report.precision);
  std::vector<Row> rows{
      {"a call",
       fmt::format("{:.1f} us: {:.1f} on the GPU, {:.1f} in CPU ops, {:.1f} elsewhere on the host",
                   times.total_us, times.device_us, times.cpu_us, times.host_us)}};
  if (report.ceilings) {
    rows.push_back(
        {"timed apart",
         fmt::format("{:.1f} us in {} kernels, {:.1f} in gaps, {:.1f} in transfers",
                     times.kernel_us, times.dispatches, times.gap_us, times.transfer_us)});
    rows.push_back({"ceilings", ceilings_text(*report.ceilings)});
  }
  return reports::printable(heading) + "\n\n" + format_table(rows, "ll", 2);
}

Row cells_of(const ProfiledKernel& kernel) {
  const size_t fused = kernel.ops.size();
  return {fixed(kernel.gap_us),
          fixed(kernel.gb_per_s),
          percent(kernel.bandwidth_share),
          fixed(kernel.gflop_per_s),
          percent(kernel.arithmetic_share),
          kernel.bound,
          fmt::format("#{} {}", kernel.id, kernel.variant),
          kernel.name + (fused > 1 ? fmt::format(" +{}", fused - 1) : ""),
          kernel.module_path};
}

Row cells_of(const TimedWork& work) { return {work.name, work.op, work.module_path}; }

Row cells_of(const ProfiledTransfer& transfer) {
  return {format_amount(static_cast<double>(transfer.bytes), "B"), fixed(transfer.gb_per_s),
          transfer.name};
}

Row cells_of(const TimeTotal& total) {
  return {std::to_string(total.ops), total.name.empty() ? "(the model)" : total.name};
}

void for_each_work(const ProfileReport& report, const auto& visit) {
  for (const ProfiledKernel& kernel : report.kernels) visit("kernel", kernel);
  for (const TimedWork& work : report.cpu_ops) visit("cpu", work);
  for (const ProfiledTransfer& transfer : report.transfers) visit("transfer", transfer);
}

// Tables of timed entries, slowest first, each row led by its time and its share.
class Tables {
 public:
  Tables(const ProfileReport& report, size_t most_rows) : most_rows_(most_rows) {
    for_each_work(report, [&](const char*, const TimedWork& work) { total_ += work.time_us; });
  }

  template <typename Entry>
  std::string text(const std::vector<Entry>& entries, const char* title, const Row& header,
                   const std::string& alignment) const {
    std::multimap<double, Row, std::greater<>> timed;
    for (const Entry& entry : entries) timed.emplace(entry.time_us, cells_of(entry));
    if (timed.empty()) return "";
    const size_t shown = most_rows_ == 0 ? timed.size() : std::min(most_rows_, timed.size());
    std::vector<Row> rows{joined(Row{"us", "share"}, header)};
    for (const auto& [time, cells] : timed) {
      if (rows.size() > shown) break;
      rows.push_back(joined(Row{fixed(time), percent(total_ > 0 ? time / total_ : 0)}, cells));
    }
    const std::string cut =
        fmt::format(": the slowest {} of {} (--top 0 shows all)", shown, timed.size());
    return fmt::format("\n{}{}\n{}", title, shown < timed.size() ? cut : "",
                       format_table(rows, "rr" + alignment, 2));
  }

 private:
  size_t most_rows_;
  double total_ = 0;
};

}  // namespace

std::string profile_text(const ProfileReport& report, size_t most_rows) {
  const Tables tables(report, most_rows);
  return summary_text(report) +
         tables.text(
             report.kernels, "Kernels",
             {"gap", "GB/s", "of peak", "GFLOP/s", "of peak", "bound", "kernel", "ops", "module"},
             "rrrrrllll") +
         tables.text(report.cpu_ops, "CPU ops", {"name", "op", "module"}, "lll") +
         tables.text(report.transfers, "Transfers", {"size", "GB/s", "transfer"}, "rrl") +
         tables.text(report.operators, "By operator", {"ops", "operator"}, "rl") +
         tables.text(report.modules, "By module", {"ops", "module"}, "rl");
}

std::string profile_csv(const ProfileReport& report) {
  std::vector<Document> records;
  for_each_work(report, [&](const char* kind, const auto& work) {
    const std::map<std::string, std::string> lead{{"kind", kind}};
    records.push_back(Document::of(lead).with(Document::of(work)));
  });
  return Document::of(records).csv({"kind", "id", "name", "op", "module_path", "variant", "calls",
                                    "time_us", "gap_us", "bytes", "flops", "gb_per_s",
                                    "gflop_per_s", "bandwidth_share", "arithmetic_share", "bound"});
}

}  // namespace pumice::perf
