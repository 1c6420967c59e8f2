#include "frontends/pte/weights_files.h"

#include <algorithm>

#include "base/os/paths.h"
#include "frontends/pte/file.h"

namespace pumice::pte {
namespace {

// What ExecuTorch calls it, unless it is told otherwise.
constexpr std::string_view kDefaultName = "_default_external_constant.ptd";

// Delegates name a weight by the SHA-256 of its bytes, so it is the same in whichever file.
bool is_digest(std::string_view key) {
  constexpr size_t kDigits = 64;
  constexpr std::string_view kScales = "scale_";  // XNNPACK's
  if (key.starts_with(kScales)) key.remove_prefix(kScales.size());
  return key.size() == kDigits && key.find_first_not_of("0123456789abcdef") == std::string::npos;
}

std::set<std::string> weights_needed_by(const Source& source, const std::filesystem::path& path) {
  std::set<std::string> keys;
  try {
    Source alone({{path, source.open(path)}});
    const File file(alone);
    for (const schema::Method* method : file.methods()) {
      for (const schema::Value* value : items_of(method->values())) {
        const schema::Tensor* tensor = value->content_as_Tensor();
        if (tensor && tensor->naming() && tensor->naming()->is_external())
          keys.insert(flatbuffers::GetString(tensor->naming()->name()));
      }
    }
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): what is no program needs no weights
  }
  return keys;
}

}  // namespace

// NAME.ptd and NAME.ANYTHING.ptd belong to NAME.pte. Empty if there is no such program.
WeightsFiles::Path WeightsFiles::owner_of(const Path& weights) const {
  for (Path name = weights.filename(); name.has_extension();) {
    name = name.stem();
    const auto owner = std::ranges::find(programs_, name, &Path::stem);
    if (owner != programs_.end()) return *owner;
  }
  return {};
}

bool WeightsFiles::holds_for(const Path& program, const std::string& key) const {
  return std::ranges::any_of(holders_.at(key),
                             [&](const Path& path) { return owner_of(path) == program; });
}

void WeightsFiles::survey() {
  if (std::exchange(is_surveyed_, true)) return;
  programs_ = source_.neighbours(".pte");
  programs_.insert(programs_.begin(), source_.model().path);
  for (const Path& path : source_.neighbours(".ptd")) {
    try {
      for (const auto& [key, _] : read_weights_file(source_.open(path)))
        holders_[key].push_back(path);
    } catch (const Error& fault) {
      const std::string message = fmt::format("{}: {}", utf8(path.filename()), fault.what());
      // Another file must not stand in for it.
      if (owner_of(path) == programs_[0]) fail<Refusal>("its weights are in {}", message);
      faults_ += ". " + message;
    }
  }
}

// Another program that has nowhere else to take the weight from.
std::optional<WeightsFiles::Path> WeightsFiles::rival_for(const std::string& key) {
  for (const Path& other : std::span(programs_).subspan(1)) {
    std::error_code ignored;
    if (holds_for(other, key) || std::filesystem::equivalent(other, programs_[0], ignored))
      continue;
    if (!needs_.contains(other)) needs_[other] = weights_needed_by(source_, other);
    if (needs_.at(other).contains(key)) return other;
  }
  return std::nullopt;
}

void WeightsFiles::require_agreement(const std::vector<Path>& paths, const std::string& key) const {
  const auto value_in = [&](const Path& path) {
    return read_weights_file(source_.open(path))[key].read();
  };
  for (const Path& other : std::span(paths).subspan(1)) {
    if (value_in(other).text() == value_in(paths[0]).text()) continue;
    fail<Refusal>(
        "{} and {} have different values for the weight {:?}. Rename the right one to {}.ptd",
        utf8(paths[0].filename()), utf8(other.filename()), key, utf8(programs_[0].stem()));
  }
}

WeightsFiles::Path WeightsFiles::choose(const std::string& key) {
  const Path& program = programs_[0];
  std::vector<Path> paths = holders_[key];
  if (paths.empty()) {
    fail<Refusal>(
        "it needs the weight {:?} from a .ptd file, and none beside it has that. Put the .ptd "
        "that was exported with it in the same folder{}",
        key, faults_);
  }
  const auto namesake = std::ranges::find(paths, program.stem(), &Path::stem);
  if (namesake != paths.end()) return *namesake;
  if (is_digest(key)) return paths[0];

  const std::string found = utf8(paths[0].filename());
  const auto is_own = [&](const Path& path) { return owner_of(path) == program; };
  std::ranges::stable_partition(paths, is_own);
  if (!source_.has_folder()) return paths[0];  // It has only the files that were chosen before.
  const bool has_own = is_own(paths[0]);
  std::erase_if(paths, [&](const Path& path) {
    if (is_own(path)) return false;
    if (!owner_of(path).empty()) return true;
    // A backup such as NAME.old.ptd must not outrank what was exported with the program.
    return has_own && (path.filename() != kDefaultName || rival_for(key));
  });
  if (!paths.empty()) require_agreement(paths, key);
  if (has_own) return paths[0];

  const auto by_default = std::ranges::find(paths, Path(kDefaultName), &Path::filename);
  const std::string remedy = fmt::format(
      "If it was exported with this one, rename it, or link to it, as {0}.ptd or {0}.ANYTHING.ptd",
      utf8(program.stem()));
  if (by_default == paths.end()) {
    fail<Refusal>("it needs the weight {:?}, which {} has, but that may be another model's. {}",
                  key, found, remedy);
  }
  if (const std::optional<Path> rival = rival_for(key)) {
    fail<Refusal>("it needs the weight {:?}, which {} has, but that may belong to {}. {}", key,
                  kDefaultName, utf8(rival->filename()), remedy);
  }
  return *by_default;
}

Located WeightsFiles::find(const std::string& key) {
  survey();
  const Path path = choose(key);
  if (!in_use_.contains(path)) in_use_[path] = read_weights_file(source_.add(path));
  const Index& index = in_use_.at(path);
  if (!index.contains(key)) fail("{} was replaced while it was being read", utf8(path));
  return {index.at(key), path};
}

}  // namespace pumice::pte
