#include "base/os/output_file.h"

#include <random>

#include "base/fail.h"

namespace pumice::os {

std::filesystem::path OutputFile::hidden_name() const {
  return target_.parent_path() / fmt::format(".{:08x}.partial", std::random_device()());
}

void write_file(const std::filesystem::path& path, std::initializer_list<std::string_view> parts,
                Purpose purpose) {
  OutputFile file(path, purpose);
  file.write(parts);
  file.commit();
}

void require_writable(const std::filesystem::path& path) {
  // Opening a pipe would wait for its reader, and closing it would end that reader's input.
  if (!is_pipe_or_device(path)) const OutputFile never_committed(path);
}

}  // namespace pumice::os
