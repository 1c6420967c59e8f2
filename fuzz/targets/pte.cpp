// An ExecuTorch program. The files under tests/pte are its seeds.
#include "frontends/pte.h"

#include "exercise.h"
#include "ops/executorch.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace pumice;
  const Blob file(fuzz::as_file(data, size));
  Source source({{"input", file}});
  try {
    for (const std::string& method : pte_method_names(file)) {
      fuzz::exercise(ops::settle_sizes(read_pte(source, method)));
    }
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a refusal is a right answer
  }
  return 0;
}
