#include "reports/table.h"

#include <algorithm>

#include "base/fail.h"

namespace pumice::reports {

std::string printable(std::string text) {
  std::ranges::replace_if(
      text, [](unsigned char letter) { return letter < ' ' || letter == 0x7f; }, '?');
  return text;
}

std::string format_table(const std::vector<Row>& rows, std::string_view alignment, int indent) {
  std::vector<size_t> widths(alignment.size());
  for (const Row& row : rows) {
    for (size_t i = 0; i < row.size(); ++i) widths.at(i) = std::max(widths.at(i), row[i].size());
  }
  std::string text;
  for (const Row& row : rows) {
    std::string line(indent, ' ');
    for (size_t i = 0; i < row.size(); ++i) {
      line += fmt::format(fmt::runtime(alignment[i] == 'r' ? "{:>{}}  " : "{:<{}}  "),
                          printable(row[i]), widths[i]);
    }
    text += line.substr(0, line.find_last_not_of(' ') + 1) + '\n';
  }
  return text;
}

std::string format_amount(double amount, std::string_view unit) {
  constexpr std::string_view kPrefixes = "kMGTP";
  if (amount < 1000) return fmt::format("{:.0f} {}", amount, unit);
  size_t prefix = 0;
  amount /= 1000;
  for (; amount >= 999.95 && prefix + 1 < kPrefixes.size(); ++prefix) amount /= 1000;
  return fmt::format("{:.1f} {}{}", amount, kPrefixes[prefix], unit);
}

}  // namespace pumice::reports
