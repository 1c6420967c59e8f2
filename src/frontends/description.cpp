#include "frontends/description.h"

#include "base/fail.h"
#include "ir/limits.h"

namespace pumice {
namespace {

// The parser is ten times slower than this, and what it builds ten times larger than the text.
void check_limits(std::string_view text) {
  int depth = 0;
  int64_t values = 0;
  int64_t ops = 0;
  for (size_t at = 0; at < text.size(); ++at) {
    const char mark = text[at];
    if (mark == '"') {
      const size_t start = ++at;
      while (at < text.size() && text[at] != '"') at += text[at] == '\\' ? 2 : 1;
      if (text.substr(start).starts_with("target\"") && ++ops > limits::kOps)
        fail("it has more than the limit of {} ops", limits::kOps);
    } else if (mark == ']' || mark == '}') {
      --depth;
    } else if (mark == '[' || mark == '{' || mark == ',') {
      if (mark != ',' && ++depth > limits::kDescriptionDepth)
        fail("its description nests deeper than the limit of {}", limits::kDescriptionDepth);
      if (++values > limits::kDescriptionValues)
        fail("its description has more than the limit of {} values", limits::kDescriptionValues);
    }
  }
}

}  // namespace

nlohmann::json parse_description(std::string_view text) {
  check_limits(text);
  return nlohmann::json::parse(text);
}

}  // namespace pumice
