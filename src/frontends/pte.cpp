#include "frontends/pte.h"

#include <algorithm>

#include "frontends/pte/builder.h"
#include "frontends/pte/method.h"

namespace pumice {
namespace {

std::string identifier_of(const Blob& file) {
  constexpr size_t kSize = 4;
  return file.size() < 2 * kSize ? "" : std::string(file.peek(kSize, kSize).text());
}

pte::File open_program(Source& source) {
  const Blob& file = source.model().bytes;
  if (identifier_of(file).starts_with("FT")) {
    fail("this is an ExecuTorch weights file. Give the .pte, and keep this file beside it");
  }
  if (identifier_of(file).starts_with("BP")) {
    fail("this is an ExecuTorch program bundled with tests. Give the .pte that it was made from");
  }
  return pte::File(source);
}

std::vector<std::string> names_in(const pte::File& file) {
  std::vector<std::string> names;
  for (const auto* method : file.methods()) names.push_back(pte::name_of(method->name()));
  return names;
}

// Stands for a method that cannot be read, so that it is still planned and its split reported.
SourceProgram refused(const std::string& reason) {
  pte::Builder builder;
  builder.call("executorch.method", {}, {}, reason);
  return std::move(builder).finish({});
}

}  // namespace

bool is_executorch_file(const Blob& file) {
  const std::string mark = identifier_of(file);
  return (mark.starts_with("ET") || mark.starts_with("FT") || mark.starts_with("BP")) &&
         mark.find_first_not_of("0123456789", 2) == std::string_view::npos;
}

std::vector<std::string> pte_method_names(const Blob& file) {
  Source alone({{"", file}});
  return names_in(open_program(alone));
}

SourceProgram read_pte(Source& source, const std::string& name) {
  pte::File file = open_program(source);
  const std::vector<std::string> names = names_in(file);
  const std::string unnamed = names.size() == 1 ? names[0] : "forward";
  const auto chosen = std::ranges::find(names, name.empty() ? unnamed : name);
  if (chosen == names.end()) {
    fail("the program has the method{} {}; choose one as the method", names.size() == 1 ? "" : "s",
         fmt::join(names, ", "));
  }
  const pte::schema::Method& method = *file.methods()[chosen - names.begin()];
  SourceProgram program;
  try {
    program = pte::read_method(file, method);
  } catch (const pte::Refusal& refusal) {
    program = refused(refusal.what());
  }
  program.name = *chosen;
  program.delegation = pte::describe_delegation(file, method);
  return program;
}

}  // namespace pumice
