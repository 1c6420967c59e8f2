// A .pt2 archive, the JSON of a program in one, a packed model, a .npy file or a size expression,
// by its first bytes.
#include "exercise.h"
#include "frontends/description.h"
#include "frontends/npy.h"
#include "frontends/packed_file.h"
#include "frontends/program_file.h"
#include "frontends/pt2.h"
#include "frontends/pt2_program.h"
#include "frontends/size_expression.h"

namespace pumice::fuzz {
namespace {

void read(const Bytes& file) {
  if (is_npy(file)) {
    cpu::copy_of(read_npy(file));
  } else if (file.text().starts_with("PK")) {
    exercise(read_pt2(Blob(file)));
  } else if (is_packed_file(Blob(file))) {
    exercise(read_program(Source({{"packed", Blob(file)}}), {}));
  } else if (file.text().starts_with('{')) {
    const auto payload = [](const std::string&) { return counting(DType::Float32, {3}); };
    exercise(read_pt2_program(parse_description(file.text()), payload));
  } else {
    parse_size_expression(file.text(), [](const std::string& name) {
      return Expr::symbol(name[0] % 2 == 0, 1, 1 << 30, 5);
    }).evaluate({7, 1 << 20});
  }
}

}  // namespace
}  // namespace pumice::fuzz

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  try {
    pumice::fuzz::read(pumice::fuzz::as_file(data, size));
  } catch (const pumice::Error&) {  // NOLINT(bugprone-empty-catch): a refusal is a right answer
  } catch (const nlohmann::json::exception&) {
    if (data[0] != '{') throw;  // `read_pt2` turns these into an Error.
  }
  return 0;
}
