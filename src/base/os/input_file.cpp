#include "base/os/input_file.h"

#include "base/fail.h"
#include "base/os/paths.h"

namespace pumice::os {

InputFile::InputFile(std::filesystem::path path)
    : path_(std::move(path)), descriptor_(open_to_read(path_)), opened_(stamp()) {
  constexpr std::string_view kPointer = "version https://git-lfs";
  std::string opening(kPointer.size(), ' ');
  if (read(0, std::as_writable_bytes(std::span(opening))) && opening == kPointer)
    fail("{} is a Git LFS pointer. Fetch its contents with `git lfs pull`", utf8(path_));
}

InputFile::InputFile(Descriptor::Number descriptor, std::filesystem::path name)
    : path_(std::move(name)), descriptor_(Descriptor::duplicate(descriptor)), opened_(stamp()) {}

bool InputFile::has_changed() const {
  const Stamp now = stamp();
  // Losing a name, as when another file is renamed over it, counts as a change too.
  return now.size != opened_.size || now.modified != opened_.modified ||
         (now.changed != opened_.changed && now.names == opened_.names);
}

}  // namespace pumice::os
