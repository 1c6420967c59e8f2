#include "frontends/program_file.h"

#include "base/os/paths.h"
#include "frontends/pt2.h"
#include "frontends/pte.h"

namespace pumice {

std::vector<std::string> methods_in(const Source& source) {
  const Blob& file = source.model().bytes;
  return naming_file(utf8(source.model().path), [&] {
    return is_executorch_file(file) ? pte_method_names(file) : pt2_model_names(file);
  });
}

SourceProgram read_program(Source source, const std::string& method) {
  const Source::File model = source.model();
  SourceProgram program = naming_file(utf8(model.path), [&] {
    return is_executorch_file(model.bytes) ? read_pte(source, method)
                                           : read_pt2(model.bytes, method);
  });
  program.source = std::make_shared<Source>(std::move(source));
  return program;
}

}  // namespace pumice
