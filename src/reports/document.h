// Reports to JSON and back. Only document.cpp sees the JSON library, which is slow to compile.
#pragma once

#include <map>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <variant>

#include "pumice/error.h"
#include "reports/fields.h"

namespace pumice::reports {

/// The text is not JSON, or a field is missing or of the wrong type.
class Malformed : public Error {
 public:
  using Error::Error;
};

/// JSON that is about to be written, or has just been read.
///
/// A struct is an object of its PUMICE_FIELDS. If it also has a member `Document unknown`, that
/// holds the fields that a later release added, so that rewriting a file loses none.
class Document {
 public:
  /// Null, which counts as having no fields.
  Document();
  static Document of(const auto& value);
  static Document parse(std::string_view text);

  /// Throws Malformed, which names the field at fault.
  template <typename T>
  T as() const;
  bool has(std::string_view field) const;
  /// With the fields of `other` too, which take the place of any with the same names.
  Document with(const Document& other) const;
  /// For saving: each absolute path is cut to its last part.
  Document without_folders() const;

  /// Bytes that are not UTF-8, as a file's name may have, are replaced.
  std::string indented() const;
  std::string on_one_line() const;
  /// Each field's text: that of a string, or else its JSON.
  std::map<std::string, std::string> field_texts() const;
  /// For a list of objects, with a row for each. Text stays text in a spreadsheet.
  std::string csv(const std::vector<std::string>& columns) const;
  /// An HTML page, with this in the script element that holds `placeholder`.
  std::string in_page(std::string page, std::string_view placeholder) const;

 private:
  using Json = nlohmann::ordered_json;
  class Writer;
  class Reader;

  explicit Document(Json json);

  std::shared_ptr<Json> json_;  // Copies share it, so it is not changed once it is made.
};

/// To six digits, which is more than any measurement has.
double rounded(double measured);
/// The last part of a path that is absolute, and all of any other.
std::string without_folder(const std::string& path);

template <typename T, template <typename...> typename Template>
inline constexpr bool kIsA = false;
template <typename... Arguments, template <typename...> typename Template>
inline constexpr bool kIsA<Template<Arguments...>, Template> = true;

// Fills one place in a document.
class Document::Writer {
 public:
  explicit Writer(Json& json) : json_(json) {}

  void write(bool flag);
  void write(int64_t number);
  void write(uint64_t number);
  void write(double number);
  void write(const std::string& text);
  void write(const Document& document);
  void add_all(const Document& fields);

  template <typename T>
  void write(const T& value) {
    if constexpr (std::is_integral_v<T>) {
      write(static_cast<int64_t>(value));
    } else if constexpr (std::is_enum_v<T>) {
      write(std::string(word_for(value)));
    } else if constexpr (kIsA<T, std::optional> || kIsA<T, Nullable>) {
      if (value) write(*value);
    } else if constexpr (kIsA<T, std::variant>) {
      std::visit([this](const auto& held) { this->write(held); }, value);
    } else if constexpr (kIsA<T, std::vector>) {
      start_list();
      for (const auto& item : value) new_item().write(item);
    } else if constexpr (kIsA<T, std::map>) {
      start_object();
      for (const auto& [name, item] : value) new_field(name).write(item);
    } else {
      start_object();
      value.for_each_field(
          [this](std::string_view name, const auto& field) { this->add(name, field); });
      if constexpr (requires { value.unknown; }) add_all(value.unknown);
    }
  }

 private:
  template <typename T>
  void add(std::string_view name, const T& field) {
    if constexpr (kIsA<T, std::optional>) {
      if (!field) return;
    }
    new_field(name).write(field);
  }
  void start_list();
  void start_object();
  Writer new_item();
  Writer new_field(std::string_view name);

  Json& json_;
};

// Reads one place in a document. Errors call it `path`, as in "models[0].counters".
class Document::Reader {
 public:
  Reader(const Json& json, std::string path) : json_(json), path_(std::move(path)) {}

  void read(bool& flag) const;
  void read(int64_t& number) const;
  void read(uint64_t& number) const;
  void read(double& number) const;
  void read(std::string& text) const;
  void read(Document& document) const;

  template <typename T>
  void read(T& value) const {
    if constexpr (std::is_enum_v<T>) {
      const auto words = words_of(value);
      value = static_cast<T>(position_among({words.begin(), words.end()}));
    } else if constexpr (kIsA<T, std::optional> || kIsA<T, Nullable>) {
      if (!is_null()) read(value.emplace());
    } else if constexpr (kIsA<T, std::vector>) {
      value.resize(item_count());
      for (size_t i = 0; i < value.size(); ++i) item(i).read(value[i]);
    } else if constexpr (kIsA<T, std::map>) {
      for (const std::string& name : field_names()) field(name).read(value[name]);
    } else {
      std::vector<std::string> unread = field_names();
      value.for_each_field([&]<typename Field>(std::string_view name, Field& member) {
        if (cross_off(name, unread) || !kIsA<Field, std::optional>) field(name).read(member);
      });
      if constexpr (requires { value.unknown; }) value.unknown = fields(unread);
    }
  }

 private:
  /// Whether `name` was among them.
  static bool cross_off(std::string_view name, std::vector<std::string>& names);
  void require(bool holds, std::string_view what) const;
  bool is_null() const;
  size_t position_among(const std::vector<std::string_view>& words) const;
  size_t item_count() const;
  Reader item(size_t position) const;
  std::vector<std::string> field_names() const;
  Reader field(std::string_view name) const;
  Document fields(const std::vector<std::string>& names) const;

  const Json& json_;
  std::string path_;
};

Document Document::of(const auto& value) {
  Document document;
  Writer(*document.json_).write(value);
  return document;
}

template <typename T>
T Document::as() const {
  T value{};
  Reader(*json_, "").read(value);
  return value;
}

}  // namespace pumice::reports
