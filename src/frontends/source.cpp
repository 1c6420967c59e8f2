#include "frontends/source.h"

#include <algorithm>

namespace pumice {

Source::Source(const std::filesystem::path& model) { add(model); }

Source Source::copy_of(std::span<const std::byte> contents) {
  const Bytes own = Bytes::allocate(contents.size());
  std::ranges::copy(contents, own.data.begin());
  return Source({{"bytes", Blob(own)}});
}

std::vector<std::filesystem::path> Source::neighbours(std::string_view extension) const {
  std::vector<std::filesystem::path> paths;
  if (has_folder_) {
    const std::filesystem::path folder = model().path.parent_path();
    std::error_code error;
    for (std::filesystem::directory_iterator entry(folder / ".", error), end;
         !error && entry != end; entry.increment(error)) {
      paths.push_back(folder / entry->path().filename());
    }
  } else {
    for (const File& file : files_) paths.push_back(file.path);
  }
  std::erase_if(paths, [&](const std::filesystem::path& path) {
    return path.extension() != extension || path.filename() == model().path.filename();
  });
  std::ranges::sort(paths);
  return paths;
}

Blob Source::open(const std::filesystem::path& path) const {
  const auto known = std::ranges::find(files_, path, &File::path);
  return known == files_.end() ? Blob(os::InputFile(path)) : known->bytes;
}

Blob Source::add(const std::filesystem::path& path) {
  Blob bytes = open(path);
  if (std::ranges::count(files_, path, &File::path) == 0) files_.push_back({path, bytes});
  return bytes;
}

void Source::settle() const {
  for (const File& file : files_) file.bytes.settle();
}

}  // namespace pumice
