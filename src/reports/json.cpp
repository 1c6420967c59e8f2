#include "reports/json.h"

#include <algorithm>
#include <filesystem>
#include <regex>

namespace pumice::reports {
namespace {

// The folder of its own file is known, even if that has spaces.
std::string error_without_folders(const Json& model) {
  auto error = model["error"].get<std::string>();
  const std::string folder =
      (std::filesystem::path(model.value("file", "")).parent_path() / "").string();
  for (size_t at = 0;
       folder.size() > 1 && folder[0] == '/' && (at = error.find(folder)) != std::string::npos;)
    error.erase(at, folder.size());
  return std::regex_replace(error, std::regex(R"((^|\s)/\S{1,1000}/)"), "$1");
}

std::string csv_cell(const Json& value) {
  if (!value.is_string()) return value.is_null() ? "" : value.dump();
  const auto& text = value.get_ref<const std::string&>();
  // A spreadsheet would run text that starts like this as a formula.
  std::string cell = text.find_first_of("=+-@\t\r") == 0 ? "'" : "";
  for (const char letter : text) cell.append(letter == '"' ? 2 : 1, letter);
  return text.find_first_of(",;\"\t\r\n") == std::string::npos ? cell : '"' + cell + '"';
}

}  // namespace

double rounded(double measured) { return std::stod(fmt::format("{:.6g}", measured)); }

std::string format_csv(const Json& records, const std::vector<std::string>& columns) {
  std::string text = fmt::format("{}\r\n", fmt::join(columns, ","));
  for (const Json& record : records) {
    std::vector<std::string> cells;
    for (const std::string& column : columns)
      cells.push_back(csv_cell(record.value(column, Json())));
    text += fmt::format("{}\r\n", fmt::join(cells, ","));
  }
  return text;
}

Json without_folders(Json document) {
  const auto shorten = [](Json& text) {
    const std::filesystem::path path = text.is_string() ? text.get<std::string>() : "";
    if (path.is_absolute()) text = path.filename().string();
  };
  if (!document.is_structured()) return document;
  if (document.contains("error") && document["error"].is_string())
    document["error"] = error_without_folders(document);
  for (const auto& [key, value] : document.items()) {
    // A number or a text is a range of itself alone.
    if (key == "file" || key == "suite" || key == "target" || key == "tuning")
      std::ranges::for_each(value, shorten);
    if (value.is_structured()) value = without_folders(std::move(value));
  }
  return document;
}

std::string fill_page(std::string page, std::string_view placeholder, const Json& data) {
  // With no '<' in it, no name can end the script element that holds the data.
  std::string text;
  for (const char letter : dump(without_folders(data), -1))
    text += letter == '<' ? "\\u003c" : std::string(1, letter);
  return page.replace(page.find(placeholder), placeholder.size(), text);
}

}  // namespace pumice::reports
