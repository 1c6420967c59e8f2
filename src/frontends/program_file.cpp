#include "frontends/program_file.h"

#include "base/os/paths.h"
#include "frontends/packed_file.h"
#include "frontends/pt2.h"
#include "frontends/pte.h"

namespace pumice {

namespace {

std::vector<std::string> plain_method_names(const Blob& file) {
  return is_executorch_file(file) ? pte_method_names(file) : pt2_model_names(file);
}

SourceProgram read_plain(Source& source, const std::string& method) {
  const Blob file = source.model().bytes;
  return is_executorch_file(file) ? read_pte(source, method) : read_pt2(file, method);
}

SourceProgram read_packed(const Blob& file, const std::string& method) {
  const PackedFile packed(file);
  Source source = packed.source();
  return packed.with_weights(read_plain(source, method));
}

}  // namespace

std::vector<std::string> methods_in(const Source& source) {
  const Blob& file = source.model().bytes;
  return naming_file(utf8(source.model().path), [&] {
    return plain_method_names(is_packed_file(file) ? PackedFile(file).source().model().bytes
                                                   : file);
  });
}

SourceProgram read_program(Source source, const std::string& method) {
  const Source::File model = source.model();
  SourceProgram program = naming_file(utf8(model.path), [&] {
    return is_packed_file(model.bytes) ? read_packed(model.bytes, method)
                                       : read_plain(source, method);
  });
  program.source = std::make_shared<Source>(std::move(source));
  return program;
}

}  // namespace pumice
