#include "runtime/conversion.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <set>

#include "backends/cpu/blocks.h"
#include "base/fail.h"

namespace pumice {
namespace {

const char* kind_of(DType dtype) {
  if (dtype == DType::Bool) return "boolean";
  if (is_complex(dtype)) return "complex";
  return is_floating(dtype) ? "floating-point" : "integer";
}

template <typename T>
std::pair<T, T> finite_extremes(const Array& array) {
  const cpu::BlockReader reader(array);
  std::array<T, cpu::kBlock> scratch;
  T least = 0;
  T most = 0;
  for (int64_t start = 0, size = array.size(); start < size; start += cpu::kBlock) {
    const int count = static_cast<int>(std::min<int64_t>(cpu::kBlock, size - start));
    for (const T value : std::span(reader.read(start, count, scratch.data()), count)) {
      if (value - value != 0) continue;
      least = std::min(least, value);
      most = std::max(most, value);
    }
  }
  return {least, most};
}

bool refers_to(const Argument& argument, const std::set<std::string>& names) {
  if (const auto* reference = argument.as<Reference>()) return names.contains(reference->name);
  const auto* items = argument.as<Argument::List>();
  return items &&
         std::ranges::any_of(*items, [&](const Argument& item) { return refers_to(item, names); });
}

bool has_subscripts(const SourceOp& op) {
  return op.arguments.size() > 1 &&
         (op.target == "aten.index.Tensor" || op.target.starts_with("aten.index_put"));
}

// Whether a branch or a loop's body of `op` has square brackets, around whichever operand.
bool nests_subscripts(const SourceProgram& program, const SourceOp& op) {
  return std::ranges::any_of(op.arguments, [&](const NamedArgument& given) {
    const auto* body = given.argument.as<std::shared_ptr<const SourceGraph>>();
    return body && std::ranges::any_of((*body)->ops, [&](int position) {
             const SourceOp& inner = program.ops[position];
             return has_subscripts(inner) || nests_subscripts(program, inner);
           });
  });
}

bool sets_dtype(const SourceOp& op) {
  return std::ranges::any_of(op.arguments, [](const NamedArgument& given) {
    return given.argument.as<DType>() != nullptr;
  });
}

// Whether it, or something that is made from it and takes its dtype, may stand in square brackets.
bool is_subscript(const SourceProgram& program, const UserInput& input) {
  std::set<std::string> names{input.name};
  for (const int position : program.graph.ops) {
    const SourceOp& op = program.ops[position];
    const auto uses = [&](const NamedArgument& given) { return refers_to(given.argument, names); };
    if (std::ranges::none_of(op.arguments, uses) || sets_dtype(op)) continue;
    if ((has_subscripts(op) && uses(op.arguments[1])) || nests_subscripts(program, op)) return true;
    for (const std::string& name : op.outputs) {
      const auto traced = program.graph.tensors.find(name);
      if (traced != program.graph.tensors.end() && traced->second.dtype == input.type.dtype)
        names.insert(name);
    }
  }
  return false;
}

}  // namespace

std::optional<Number> value_that_is_lost(const Array& given, DType dtype) {
  if (is_complex(dtype)) return value_that_is_lost(as_real(given), part_of(dtype));
  if (!is_floating(dtype)) {
    const auto [least, most] = finite_extremes<int64_t>(given);
    for (const int64_t value : {most, least}) {
      if (convert(value, dtype) != Number(value)) return value;
    }
    return std::nullopt;
  }
  const auto [least, most] = finite_extremes<double>(given);
  const double largest = most < -least ? least : most;
  const Array narrow = cpu::dense(cpu::filled(DType::Float64, {}, largest), dtype);
  const double rounded = *cpu::dense(narrow, DType::Float64).as<double>();
  const bool vanishes = dtype == DType::Float16 && rounded == 0 && largest != 0;
  return std::isinf(rounded) || vanishes ? std::optional(largest) : std::nullopt;
}

void check_conversion(const SourceProgram& program, const UserInput& expected, const Array& given) {
  const DType dtype = expected.type.dtype;
  if (given.dtype == dtype) return;
  // Such as an image of bytes that was never normalised, or a mask in place of indices.
  if (std::string_view(kind_of(given.dtype)) != kind_of(dtype)) {
    fail("the input {} must be {}{}; it got {}", expected.name, name_of(dtype),
         dtype == DType::Bool ? "" : fmt::format(", or another {} dtype", kind_of(dtype)),
         name_of(given.dtype));
  }
  if ((given.dtype == DType::UInt8 || dtype == DType::UInt8) && is_subscript(program, expected)) {
    fail("the input {} must be {}; it got {}. As an index, PyTorch takes uint8 for a mask",
         expected.name, name_of(dtype), name_of(given.dtype));
  }
  if (promote(given.dtype, dtype) == dtype) return;
  if (const std::optional<Number> lost = value_that_is_lost(given, dtype)) {
    fail("the input {} must be {}, which cannot hold its value {}", expected.name, name_of(dtype),
         std::visit([](auto value) { return fmt::to_string(value); }, *lost));
  }
}

}  // namespace pumice
