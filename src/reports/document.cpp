#include "reports/document.h"

#include <algorithm>
#include <cmath>
#include <filesystem>
#include <nlohmann/json.hpp>

#include "base/fail.h"
#include "base/os/paths.h"
#include "base/os/system.h"

namespace pumice::reports {
namespace {

using Json = nlohmann::ordered_json;

std::string dump(const Json& json, int indent) {
  return json.dump(indent, ' ', false, Json::error_handler_t::replace);
}

constexpr const char* kSeparators = os::kSystem == os::System::Windows ? "/\\" : "/";

// Also one that lacks only a drive.
bool is_absolute(const std::string& path) {
  return path.find_first_of(kSeparators) == 0 || utf8_path(path).is_absolute();
}

// The folder of its own file is known, even if that has spaces.
std::string error_without_folders(const Json& model) {
  auto error = model["error"].get<std::string>();
  const std::string file = model.value("file", "");
  const std::string folder = file.substr(0, file.find_last_of(kSeparators) + 1);
  for (size_t at = 0;
       folder.size() > 1 && is_absolute(folder) && (at = error.find(folder)) != std::string::npos;)
    error.erase(at, folder.size());
  // Any other absolute path is taken to be one word.
  for (size_t at = 0; at < error.size(); ++at) {
    const size_t end = std::min(error.find_first_of(" \t\n\v\f\r", at), error.size());
    const size_t last =
        is_absolute(error.substr(at, end - at)) ? error.find_last_of(kSeparators, end - 1) : at;
    const size_t cut = last > at + 1 ? last + 1 - at : 0;
    error.erase(at, cut);
    at = end - cut;
  }
  return error;
}

void cut_folders(Json& json) {
  const auto shorten = [](Json& text) {
    if (text.is_string()) text = without_folder(text.get<std::string>());
  };
  if (!json.is_structured()) return;
  if (json.contains("error") && json["error"].is_string())
    json["error"] = error_without_folders(json);
  for (const auto& [key, value] : json.items()) {
    // A number or a text is a range of itself alone.
    if (key == "file" || key == "suite" || key == "target" || key == "tuning")
      std::ranges::for_each(value, shorten);
    cut_folders(value);
  }
}

std::string csv_cell(const Json& value) {
  if (!value.is_string()) return value.is_null() ? "" : dump(value, -1);
  const auto& text = value.get_ref<const std::string&>();
  // A spreadsheet would run text that starts like this as a formula.
  std::string cell = text.find_first_of("=+-@\t\r") == 0 ? "'" : "";
  for (const char letter : text) cell.append(letter == '"' ? 2 : 1, letter);
  return text.find_first_of(",;\"\t\r\n") == std::string::npos ? cell : '"' + cell + '"';
}

// Other programs may write 4 as 4.0.
bool is_whole(const Json& json, double least, double beyond) {
  const double number = json.is_number() ? json.get<double>() : NAN;
  return number == std::trunc(number) && number >= least && number < beyond;
}

}  // namespace

double rounded(double measured) { return std::stod(fmt::format("{:.6g}", measured)); }

std::string without_folder(const std::string& path) {
  return is_absolute(path) ? path.substr(path.find_last_of(kSeparators) + 1) : path;
}

Document::Document() : Document(Json()) {}
Document::Document(Json json) : json_(std::make_shared<Json>(std::move(json))) {}

Document Document::parse(std::string_view text) try {
  return Document(Json::parse(text));
} catch (const Json::exception& error) {
  throw Malformed(error.what());
}

bool Document::has(std::string_view field) const { return json_->contains(std::string(field)); }

Document Document::with(const Document& other) const {
  Json json = *json_;
  Writer(json).add_all(other);
  return Document(std::move(json));
}

Document Document::without_folders() const {
  Json json = *json_;
  cut_folders(json);
  return Document(std::move(json));
}

std::string Document::indented() const { return dump(*json_, 2); }
std::string Document::on_one_line() const { return dump(*json_, -1); }

std::map<std::string, std::string> Document::field_texts() const {
  std::map<std::string, std::string> texts;
  for (const auto& [name, value] : json_->items())
    texts[name] = value.is_string() ? value.get<std::string>() : dump(value, -1);
  return texts;
}

std::string Document::csv(const std::vector<std::string>& columns) const {
  std::string text = fmt::format("{}\r\n", fmt::join(columns, ","));
  for (const Json& record : *json_) {
    std::vector<std::string> cells;
    for (const std::string& column : columns)
      cells.push_back(csv_cell(record.value(column, Json())));
    text += fmt::format("{}\r\n", fmt::join(cells, ","));
  }
  return text;
}

std::string Document::in_page(std::string page, std::string_view placeholder) const {
  // With no '<' in it, no name can end the script element that holds the data.
  std::string text;
  for (const char letter : without_folders().on_one_line())
    text += letter == '<' ? "\\u003c" : std::string(1, letter);
  return page.replace(page.find(placeholder), placeholder.size(), text);
}

void Document::Writer::write(bool flag) { json_ = flag; }
void Document::Writer::write(int64_t number) { json_ = number; }
void Document::Writer::write(uint64_t number) { json_ = number; }
void Document::Writer::write(double number) { json_ = number; }
void Document::Writer::write(const std::string& text) { json_ = text; }
void Document::Writer::write(const Document& document) { json_ = *document.json_; }

void Document::Writer::add_all(const Document& fields) {
  for (const auto& [name, value] : fields.json_->items()) json_[name] = value;
}

void Document::Writer::start_list() { json_ = Json::array(); }
void Document::Writer::start_object() { json_ = Json::object(); }
Document::Writer Document::Writer::new_item() { return Writer(json_.emplace_back()); }
Document::Writer Document::Writer::new_field(std::string_view name) {
  return Writer(json_[std::string(name)]);
}

void Document::Reader::read(bool& flag) const {
  require(json_.is_boolean(), "true or false");
  flag = json_.get<bool>();
}

void Document::Reader::read(int64_t& number) const {
  require(is_whole(json_, -0x1p63, 0x1p63), "a whole number");
  number = json_.get<int64_t>();
}

void Document::Reader::read(uint64_t& number) const {
  require(json_.is_number_unsigned() || is_whole(json_, 0, 0x1p64), "a whole number, 0 or more");
  number = json_.get<uint64_t>();
}

void Document::Reader::read(double& number) const {
  require(json_.is_number(), "a number");
  number = json_.get<double>();
}

void Document::Reader::read(std::string& text) const {
  require(json_.is_string(), "text");
  text = json_.get<std::string>();
}

void Document::Reader::read(Document& document) const { document = Document(json_); }

bool Document::Reader::cross_off(std::string_view name, std::vector<std::string>& names) {
  return std::erase(names, name) != 0;
}

void Document::Reader::require(bool holds, std::string_view what) const {
  if (!holds) fail<Malformed>("{} must be {}", path_.empty() ? "it" : path_, what);
}

bool Document::Reader::is_null() const { return json_.is_null(); }

size_t Document::Reader::position_among(const std::vector<std::string_view>& words) const {
  std::string word;
  read(word);
  const auto found = std::ranges::find(words, word);
  require(found != words.end(), fmt::format("one of {}", fmt::join(words, ", ")));
  return found - words.begin();
}

size_t Document::Reader::item_count() const {
  require(json_.is_array(), "a list");
  return json_.size();
}

Document::Reader Document::Reader::item(size_t position) const {
  return {json_[position], fmt::format("{}[{}]", path_, position)};
}

std::vector<std::string> Document::Reader::field_names() const {
  require(json_.is_object(), "an object");
  std::vector<std::string> names;
  for (const auto& entry : json_.items()) names.push_back(entry.key());
  return names;
}

Document::Reader Document::Reader::field(std::string_view name) const {
  std::string path = fmt::format("{}{}{}", path_, path_.empty() ? "" : ".", name);
  const auto found = json_.find(std::string(name));
  if (found == json_.end()) fail<Malformed>("{} is missing", path);
  return {*found, std::move(path)};
}

Document Document::Reader::fields(const std::vector<std::string>& names) const {
  Json some = Json::object();
  for (const std::string& name : names) some[name] = json_[name];
  return Document(std::move(some));
}

}  // namespace pumice::reports
