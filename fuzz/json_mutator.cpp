// Has libFuzzer change one value of an input that is JSON. Changed bytes would rarely parse.
#include <algorithm>
#include <nlohmann/json.hpp>
#include <random>

extern "C" size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t room);

namespace {

using Json = nlohmann::json;

void list_values(Json& value, std::vector<Json*>& all) {
  all.push_back(&value);
  if (!value.is_structured()) return;
  for (Json& item : value) list_values(item, all);
}

void mutate(Json& document, std::minstd_rand& random) {
  static const Json odd = Json::parse(
      R"([0, 1, -1, 2, 3, -3, 5, 17, 65, 65536, 2147483647, 2147483648, -2147483649, 1099511627776,
          4611686018427387904, 9223372036854775807, -9223372036854775808, 18446744073709551615,
          0.5, 1e300, null, true, "", [], {}])");
  std::vector<Json*> all;
  list_values(document, all);
  const auto pick = [&]() -> Json& { return *all[1 + random() % (all.size() - 1)]; };
  // Most often a number or a list of them, which are what a reader has to check.
  Json* chosen = &pick();
  const auto is_numbers = [](const Json& x) {
    return x.is_number() || x.is_boolean() || x.is_array();
  };
  for (int i = 0; i < 6 && !is_numbers(*chosen); ++i) chosen = &pick();
  Json& value = *chosen;
  if (value.is_boolean()) {
    value = !value.get<bool>();
  } else if (value.is_number_integer() && random() % 2 == 0) {
    value = static_cast<int>(random() % 10) - 2;
  } else if (random() % 4 == 0) {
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

extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t room, unsigned seed) {
  Json document = Json::parse(data, data + size, nullptr, false);
  if (!document.is_object() || document.empty()) return LLVMFuzzerMutate(data, size, room);
  std::minstd_rand random(seed);
  do {
    mutate(document, random);
  } while (random() % 3 == 0);
  const std::string text = document.dump(-1, ' ', false, Json::error_handler_t::ignore);
  if (text.size() > room) return size;
  std::ranges::copy(text, data);
  return text.size();
}
