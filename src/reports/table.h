#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace pumice::reports {

using Row = std::vector<std::string>;

/// Rows in aligned columns. `alignment` has 'l' or 'r' for each column.
std::string format_table(const std::vector<Row>& rows, std::string_view alignment, int indent = 0);

/// Such as "12.3 MB", with decimal prefixes.
std::string format_amount(double amount, std::string_view unit);

/// A model's own text, with control characters replaced so that it cannot drive a terminal.
std::string printable(std::string text);

}  // namespace pumice::reports
