// A .pt2 archive, the JSON of a program in one, a .npy file or a size expression, by its first
// bytes.
#include <random>

#include "exercise.h"
#include "formats/description.h"
#include "formats/npy.h"
#include "formats/pt2.h"
#include "formats/pt2_program.h"
#include "formats/size_expression.h"

extern "C" __attribute__((weak)) size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t room);

namespace pumice::fuzz {
namespace {

using Json = nlohmann::json;

void read(const Bytes& file) {
  if (is_npy(file)) {
    cpu::copy_of(read_npy(file));
  } else if (file.text().starts_with("PK")) {
    exercise(read_pt2(file));
  } else if (file.text().starts_with('{')) {
    const auto payload = [](const std::string&) { return counting(DType::Float32, {3}); };
    exercise(read_pt2_program(parse_description(file.text()), payload));
  } else {
    parse_size_expression(file.text(), [](const std::string& name) {
      return Expr::symbol(name[0] % 2 == 0, 1, 1 << 30, 5);
    }).evaluate({7, 1 << 20});
  }
}

void list_values(Json& value, std::vector<Json*>& all) {
  all.push_back(&value);
  if (!value.is_structured()) return;
  for (Json& item : value) list_values(item, all);
}

// Changes one value. Changing bytes would mostly give text that does not parse.
void mutate(Json& document, std::minstd_rand& random) {
  static const Json odd = Json::parse(
      R"([0, 1, -1, 2, 3, -3, 5, 17, 65, 65536, 2147483647, 2147483648, -2147483649, 1099511627776,
          4611686018427387904, 9223372036854775807, -9223372036854775808, 18446744073709551615,
          0.5, 1e300, null, true, "", [], {}])");
  std::vector<Json*> all;
  list_values(document, all);
  const auto pick = [&]() -> Json& { return *all[1 + random() % (all.size() - 1)]; };
  Json& value = pick();
  if (random() % 4 == 0) {
    // Most often, one of its own kind.
    Json* other = &pick();
    for (int i = 0; i < 8 && other->type() != value.type(); ++i) other = &pick();
    value = Json(*other);
  } else if (value.is_string()) {
    std::string text = value;
    const size_t size = text.size();
    text.resize(size + 32);
    text.resize(LLVMFuzzerMutate(reinterpret_cast<uint8_t*>(text.data()), size, text.size()));
    value = text;
  } else if (value.is_array() && !value.empty() && random() % 2 == 0) {
    value.push_back(Json(value[random() % value.size()]));
  } else if (value.is_structured() && !value.empty()) {
    value.erase(std::next(value.begin(), static_cast<int>(random() % value.size())));
  } else {
    value = odd[random() % odd.size()];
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

extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t room, unsigned seed) {
  nlohmann::json document = nlohmann::json::parse(data, data + size, nullptr, false);
  if (!document.is_object() || document.empty()) return LLVMFuzzerMutate(data, size, room);
  std::minstd_rand random(seed);
  pumice::fuzz::mutate(document, random);
  const std::string text = document.dump(-1, ' ', false, nlohmann::json::error_handler_t::ignore);
  if (text.size() > room) return size;
  std::ranges::copy(text, data);
  return text.size();
}
