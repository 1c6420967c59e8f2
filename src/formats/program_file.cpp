#include "formats/program_file.h"

#include "formats/pt2.h"
#include "formats/pte.h"
#include "formats/source.h"

namespace pumice {

std::vector<std::string> methods_in(const std::filesystem::path& path) {
  const Bytes file = map_file(path);
  return naming_file(path.string(), [&] {
    return is_executorch_file(file) ? pte_method_names(file) : pt2_model_names(file);
  });
}

SourceProgram read_program(const std::filesystem::path& path, const std::string& method) {
  const auto source = std::make_shared<Source>(path);
  const Bytes file = source->model().bytes;
  SourceProgram program = naming_file(path.string(), [&] {
    return is_executorch_file(file) ? read_pte(file, source.get(), method) : read_pt2(file, method);
  });
  program.source = source;
  return program;
}

}  // namespace pumice
