#include "kernels/glsl/glsl_types.h"

#include <bit>
#include <cmath>

#include "base/fail.h"

namespace pumice::glsl {
namespace {

std::string wrap(const std::string& integer, DType dtype) {
  if (dtype == DType::UInt8) return fmt::format("({} & 0xff)", integer);
  if (dtype != DType::Int8 && dtype != DType::Int16) return integer;
  return fmt::format("bitfieldExtract({}, 0, {})", integer, 8 * size_of(dtype));
}

std::string bits_of(const std::string& value, DType stored) {
  if (stored == DType::Float32) return fmt::format("floatBitsToUint({})", value);
  if (stored == DType::Int8) return fmt::format("(uint({}) & 0xffu)", value);
  return fmt::format(fmt::runtime(stored == DType::Int16 ? "(uint({}) & 0xffffu)" : "uint({})"),
                     value);
}

// As `literal` spells floats.
bool is_literal(const std::string& text) {
  return text.starts_with("uintBitsToFloat(0x") || text.starts_with("(-") ||
         (text.starts_with('(') && text[1] >= '0' && text[1] <= '9');
}

// A driver folds a number that it can see into its neighbours, and drops a product with zero.
// Hiding one costs nothing for each element.
std::string without_literal(const std::string& text) {
  return is_literal(text) ? fmt::format("opaque({})", text) : text;
}

// Sums and products stay plain, so that they can fuse. Only a difference is guarded: see op_sub.
std::string sum_of(const std::string& a, const std::string& b) {
  if (b.starts_with("(-")) return fmt::format("op_sub({}, -{})", a, b);
  if (a.starts_with("(-")) return fmt::format("op_sub({}, -{})", b, a);
  return fmt::format("({} + {})", without_literal(a), without_literal(b));
}

}  // namespace

std::string_view type_name(DType dtype) {
  if (dtype == DType::Float64) fail("GPU kernels have no float64");
  if (dtype == DType::Bool) return "bool";
  if (dtype == DType::Int64) return "uvec2";
  return is_floating(dtype) ? "float" : "int";
}

std::string literal(Number number, DType dtype) {
  number = pumice::convert(number, dtype);
  if (is_floating(dtype)) {
    const auto real = static_cast<float>(std::get<double>(number));
    if (std::isnormal(real) || std::bit_cast<uint32_t>(real) == 0)
      return fmt::format("({:#.9g})", real);
    return fmt::format("uintBitsToFloat({:#x}u)", std::bit_cast<uint32_t>(real));
  }
  const int64_t integer = std::get<int64_t>(number);
  if (dtype == DType::Bool) return integer != 0 ? "true" : "false";
  if (dtype != DType::Int64) return fmt::format("int({:#x}u)", static_cast<uint32_t>(integer));
  return fmt::format("uvec2({:#x}u, {:#x}u)", static_cast<uint32_t>(integer),
                     static_cast<uint32_t>(integer >> 32));
}

std::string convert(const std::string& value, DType from, DType to) {
  if (from == to) return value;
  if (to == DType::Bool) return fmt::format("!op_equal({}, {})", value, literal({}, from));
  if (is_floating(to)) {
    std::string real =
        is_floating(from)
            ? value
            : fmt::format("{}({})", from == DType::Int64 ? "to_float" : "float", value);
    // A driver that sees a mask or a position behind a factor drops the product where that is 0.
    if (from == DType::Bool || from == DType::Int32 || from == DType::Int64)
      real = fmt::format("opaque({})", real);
    real = without_literal(real);
    if (to == DType::Float16) return fmt::format("round_to_half({})", real);
    return to == DType::BFloat16 ? fmt::format("uintBitsToFloat(bfloat16_bits({}) << 16)", real)
                                 : real;
  }
  if (to == DType::Int64)
    return fmt::format("to_int64({}({}))", is_floating(from) ? "float" : "int", value);
  return wrap(fmt::format("int({}{})", value, from == DType::Int64 ? ".x" : ""), to);
}

std::string apply(MapOp op, DType dtype, const Texts& operands) {
  if (op == MapOp::Where) {
    return fmt::format("({} ? {} : {})", operands[0], without_literal(operands[1]),
                       without_literal(operands[2]));
  }
  if (is_floating(dtype) && op == MapOp::Add) return sum_of(operands[0], operands[1]);
  if (is_floating(dtype) && op == MapOp::Mul)
    return fmt::format("({} * {})", without_literal(operands[0]), without_literal(operands[1]));
  const std::string call = fmt::format("op_{}({})", name_of(op), fmt::join(operands, ", "));
  return op < MapOp::Equal ? wrap(call, dtype) : call;
}

std::string unpack(const Texts& words, int position, DType stored) {
  const int bits = 8 * static_cast<int>(size_of(stored));
  const size_t first = position * bits / 32;
  const std::string& word = words.at(first);
  const int shift = position * bits % 32;
  switch (stored) {
    case DType::Int64: return fmt::format("uvec2({}, {})", word, words.at(first + 1));
    case DType::Float32: return fmt::format("uintBitsToFloat({})", word);
    case DType::Int32: return fmt::format("int({})", word);
    case DType::Float16: return fmt::format("unpackHalf2x16({}).{}", word, shift == 0 ? 'x' : 'y');
    case DType::BFloat16:
      return fmt::format("uintBitsToFloat({} {})", word, shift == 0 ? "<< 16" : "& 0xffff0000u");
    case DType::Bool: return fmt::format("(bitfieldExtract({}, {}, 8) != 0u)", word, shift);
    case DType::UInt8: return fmt::format("int(bitfieldExtract({}, {}, 8))", word, shift);
    default: return fmt::format("bitfieldExtract(int({}), {}, {})", word, shift, bits);
  }
}

Texts pack(const Texts& values, DType stored, bool are_operands) {
  Texts words;
  const size_t per_word = std::max<size_t>(4 / size_of(stored), 1);
  for (size_t first = 0; first < values.size(); first += per_word) {
    const size_t count = std::min(per_word, values.size() - first);
    if (stored == DType::Int64) {
      words.insert(words.end(), {values[first] + ".x", values[first] + ".y"});
    } else if (stored == DType::Float16) {
      words.push_back(fmt::format("pack_{}(vec2({}, {}))", are_operands ? "operands" : "halves",
                                  values[first], count > 1 ? values[first + 1] : "0.0"));
    } else if (stored == DType::BFloat16) {
      words.push_back(fmt::format("pack_bfloat16s(vec2({}, {}))", values[first],
                                  count > 1 ? values[first + 1] : "0.0"));
    } else {
      words.push_back(bits_of(values[first], stored));
      for (size_t i = 1; i < count; ++i) {
        words.back() +=
            fmt::format(" | {} << {}", bits_of(values[first + i], stored), i * 8 * size_of(stored));
      }
    }
  }
  return words;
}

}  // namespace pumice::glsl
