#include "base/glob.h"

#include <algorithm>

namespace pumice {
namespace {

// Removes the first character of `text`. In UTF-8 their bytes sort as their code points do.
std::string_view take_character(std::string_view& text) {
  size_t size = std::min<size_t>(1, text.size());
  while (size < text.size() && (text[size] & 0xc0) == 0x80) ++size;
  const std::string_view character = text.substr(0, size);
  text.remove_prefix(size);
  return character;
}

bool is_in_set(std::string_view set, std::string_view character) {
  while (!set.empty()) {
    const std::string_view first = take_character(set);
    std::string_view last = first;
    if (set.size() > 1 && set[0] == '-') {
      set.remove_prefix(1);
      last = take_character(set);
    }
    if (first <= character && character <= last) return true;
  }
  return false;
}

// Removes from `glob` what stands for one character, and says whether that may be this one.
bool take_match(std::string_view& glob, std::string_view character) {
  const std::string_view first = take_character(glob);
  if (first == "\\") return take_character(glob) == character;
  if (first == "[") {
    const size_t negations = glob.starts_with('!') || glob.starts_with('^') ? 1 : 0;
    if (const size_t end = glob.find(']', negations + 1); end != std::string_view::npos) {
      const bool is_in = is_in_set(glob.substr(negations, end - negations), character);
      glob.remove_prefix(end + 1);
      return is_in == (negations == 0);
    }
  }
  return first == "?" || first == character;
}

// On a mismatch only the latest star need take more, so the time is never exponential.
bool matches_segment(std::string_view glob, std::string_view name) {
  bool has_star = false;
  std::string_view after_star;
  std::string_view not_taken;
  while (!glob.empty() || !name.empty()) {
    if (glob.starts_with('*')) {
      glob.remove_prefix(1);
      has_star = true;
      after_star = glob;
      not_taken = name;
    } else if (name.empty() || !take_match(glob, take_character(name))) {
      if (!has_star || not_taken.empty()) return false;
      take_character(not_taken);
      glob = after_star;
      name = not_taken;
    }
  }
  return true;
}

}  // namespace

bool matches_glob(std::string_view glob, std::string_view path) {
  for (;;) {
    const size_t glob_end = glob.find('.');
    const size_t path_end = path.find('.');
    if (!matches_segment(glob.substr(0, glob_end), path.substr(0, path_end))) return false;
    if (glob_end == std::string_view::npos) return true;
    if (path_end == std::string_view::npos) return false;
    glob.remove_prefix(glob_end + 1);
    path.remove_prefix(path_end + 1);
  }
}

}  // namespace pumice
