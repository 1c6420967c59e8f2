#include "tools/cli/files.h"

#include <algorithm>
#include <regex>
#include <set>

#include "base/fail.h"
#include "base/os/paths.h"

namespace pumice::cli {
namespace {

namespace fs = std::filesystem;

std::set<fs::path> files_in(const fs::path& folder, const char* names) {
  const std::regex pattern(names);
  std::set<fs::path> paths;
  std::error_code error;
  for (fs::directory_iterator entry(folder / ".", error), end; !error && entry != end;
       entry.increment(error)) {
    const fs::path name = entry->path().filename();
    if (std::regex_match(utf8(name), pattern)) paths.insert(folder / name);
  }
  return paths;
}

// By whatever links, and whether or not it is there yet. Any number may go to a pipe or a device.
bool is_same_file(const fs::path& a, const fs::path& b) {
  std::error_code ignored;
  if (fs::exists(a, ignored))
    return fs::is_regular_file(a, ignored) && fs::equivalent(a, b, ignored);
  const fs::path place = fs::weakly_canonical(fs::absolute(a), ignored);
  return !place.empty() && place == fs::weakly_canonical(fs::absolute(b), ignored);
}

std::set<fs::path> files_meant_by(const std::vector<std::string>& arguments) {
  std::set<fs::path> paths;
  for (const std::string& argument : arguments) {
    std::error_code ignored;
    for (const fs::path& path :
         {utf8_path(argument), utf8_path(argument.substr(argument.find('=') + 1))}) {
      if (!fs::is_regular_file(path, ignored)) continue;
      paths.insert(path);
      if (path.extension() == ".pte") paths.merge(files_in(path.parent_path(), R"(.*\.ptd)"));
    }
  }
  return paths;
}

}  // namespace

void require_apart(const std::vector<std::string>& read, const std::vector<Destination>& written) {
  if (written.empty()) return;
  const std::set<fs::path> inputs = files_meant_by(read);
  for (auto own = written.begin(); own != written.end(); ++own) {
    for (const fs::path& path :
         own->names ? files_in(own->path, own->names) : std::set{own->path}) {
      const auto is_it = [&](const fs::path& other) { return is_same_file(path, other); };
      if (std::ranges::any_of(inputs, is_it)) {
        fail("{} would replace {}, which this command reads. Give it another name", own->flag,
             utf8(path));
      }
      for (auto other = written.begin(); other != written.end(); ++other) {
        if (other == own || !is_it(other->path)) continue;
        fail("{} and {} would both write {}. Give each its own name", own->flag, other->flag,
             utf8(path));
      }
    }
  }
}

void OutputFolder::create() const {
  std::error_code error;
  fs::create_directories(folder_, error);
  if (error) fail("cannot create the folder {}: {}", utf8(folder_), error.message());
}

os::OutputFile& OutputFolder::add(const std::string& name) {
  // There may be more than a process can keep open.
  files_.empty() ? create() : files_.back().finish();
  return files_.emplace_back(paths_.emplace_back(folder_ / utf8_path(name)));
}

void OutputFolder::commit() {
  files_.empty() ? create() : files_.back().finish();
  std::set<fs::path> left_over = files_in(folder_, names_);
  for (const fs::path& path : paths_) left_over.erase(path);
  for (os::OutputFile& file : files_) file.commit();
  for (const fs::path& path : left_over) {
    if (!fs::is_directory(path)) fs::remove(path);
  }
}

}  // namespace pumice::cli
