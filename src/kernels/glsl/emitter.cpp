#include "kernels/glsl/emitter.h"

#include <algorithm>
#include <limits>

#include "embedded_glsl.h"

namespace pumice::glsl {
namespace {

using Kind = Scalar::Kind;

constexpr int kWordBytes = 4;

std::string item_type(int bytes) {
  if (bytes < kWordBytes) return fmt::format("uint{}_t", 8 * bytes);
  return bytes == kWordBytes ? "uint" : fmt::format("uvec{}", bytes / kWordBytes);
}

// Terms may wrap, as long as their sum is a position that exists.
std::string wrapped(int64_t value) {
  return std::abs(value) <= std::numeric_limits<int32_t>::max() ? std::to_string(value)
                                                                : literal(value, DType::Int32);
}

ScalarId checked_scalar(const Kernel& kernel, int variable) {
  const auto found = std::ranges::find(kernel.scalars, variable, &Scalar::variable);
  return static_cast<ScalarId>(found - kernel.scalars.begin());
}

// Whether it is 1 + exp(x), as in a sigmoid.
bool is_logistic_divisor(const Kernel& kernel, ScalarId id) {
  const auto is = [](const Scalar& scalar, MapOp op) {
    return scalar.kind == Kind::Map && scalar.op == op;
  };
  const Scalar& sum = kernel.scalars[id];
  if (!is(sum, MapOp::Add)) return false;
  const Scalar& one = kernel.scalars[sum.inputs[0]];
  return one.kind == Kind::Literal && as_double(one.literal) == 1 &&
         is(kernel.scalars[sum.inputs[1]], MapOp::Exp);
}

}  // namespace

std::string Memory::item(BufferId buffer, int bytes, const std::string& index) {
  if (kernel_.keeps_in_shared_memory(buffer)) return fmt::format("kept[{}]", index);
  const auto holds = [&](const Binding& binding) {
    return std::ranges::count(binding.buffers, buffer) != 0;
  };
  const int binding =
      static_cast<int>(std::ranges::find_if(kernel_.bindings, holds) - kernel_.bindings.begin());
  views_.emplace(binding, bytes);
  if (is_unbound_) return fmt::format("tensor{}_{}[uint({})]", binding, bytes, index);
  if (const auto found = std::ranges::find(addressed_, buffer); found != addressed_.end()) {
    return fmt::format("Tensor{0}_{1}(address_of(low{2}, high{2}, {3}, {1})).item", binding, bytes,
                       found - addressed_.begin(), index);
  }
  const auto pushed = std::ranges::find(kernel_.pushed_offsets, buffer);
  if (pushed == kernel_.pushed_offsets.end())
    return fmt::format("tensor{}_{}[{}]", binding, bytes, index);
  return fmt::format("tensor{}_{}[offset{} * {} + {}]", binding, bytes,
                     pushed - kernel_.pushed_offsets.begin(), kVectorBytes / bytes, index);
}

bool Memory::uses_items_of(int bytes) const {
  return std::ranges::any_of(views_, [&](const auto& view) { return view.second == bytes; });
}

std::string Memory::declarations() const {
  std::string text = "layout(push_constant) uniform Call {\n  int first_group;\n";
  for (size_t i = 0; i < kernel_.pushed_offsets.size(); ++i)
    text += fmt::format("  int offset{};\n", i);
  for (const int symbol : kernel_.pushed_symbols) text += fmt::format("  int size{};\n", symbol);
  for (size_t i = 0; i < addressed_.size(); ++i)
    text += fmt::format("  uint low{0}, high{0};\n", i);
  text += "};\n";
  // Not constants, of which the front end would refuse some uses in code that never runs.
  for (const int symbol : sizes_.empty() ? std::vector<int>() : kernel_.pushed_symbols)
    text += fmt::format("int known{0} = {1};\n#define size{0} known{0}\n", symbol, sizes_[symbol]);
  if (uses_addresses() && !is_unbound_) text += embedded::addresses;
  for (const auto& [binding, bytes] : views_) {
    const Binding& use = kernel_.bindings[binding];
    const char* access = !use.writes ? "readonly restrict" : (use.reads ? "coherent" : "restrict");
    // Qualifiers go on the member of a reference, since a cast drops those of its block.
    const char* form =
        "layout(std430, binding = {0}) {1} buffer Tensor{0}_{2} {{ {3} tensor{0}_{2}[]; }};\n";
    if (is_unbound_) {
      form =
          "layout(std430, buffer_reference, buffer_reference_align = {2}) buffer Tensor{0}_{2} {{ "
          "{1} {3} items[]; }};\n"
          "#define tensor{0}_{2} Tensor{0}_{2}(uvec2(low{0}, high{0})).items\n";
    } else if (std::ranges::count(addressed_, use.buffers[0]) != 0) {
      form =
          "layout(std430, buffer_reference, buffer_reference_align = {2}) buffer Tensor{0}_{2} {{ "
          "{1} {3} item; }};\n";
    }
    text += fmt::format(fmt::runtime(form), binding, access, bytes, item_type(bytes));
  }
  return text;
}

void Emitter::open(const std::string& head) {
  line("{} {{", head);
  scopes_.push_back(names_);
}

void Emitter::close() {
  names_ = std::move(scopes_.back());
  scopes_.pop_back();
  line("}}");
}

std::string Emitter::atom(const Atom& atom, int lane) {
  if (atom.kind == Atom::Kind::Symbol) return fmt::format("size{}", atom.id);
  if (atom.kind == Atom::Kind::Index) {
    constexpr std::array kNames{"batch", "row", "column"};
    if (atom.id >= index_id::kFirstLoaded) return value(checked_scalar(kernel_, atom.id), lane);
    return kNames.at(atom.id - index_id::kBatch);
  }
  if (memory_.is_wide) return convert(wide_atom(atom, lane), DType::Int64, DType::Int32);
  const std::string a = integer(atom.a, lane);
  if (atom.kind == Atom::Kind::IsNegative) return fmt::format("int({} < 0)", a);
  // Unsigned division is the cheaper kind, and GLSL defines no other for negative numbers.
  const bool is_unsigned = provably_nonnegative(atom.a) && atom.b.min() > 0;
  const char* function = atom.kind == Atom::Kind::Min ? "min" : "max";
  if (atom.kind == Atom::Kind::FloorDiv) function = is_unsigned ? "DIVIDE" : "floor_div";
  if (atom.kind == Atom::Kind::Mod) function = is_unsigned ? "DIVIDE_REST" : "floor_mod";
  return fmt::format("{}({}, {})", function, a, integer(atom.b, lane));
}

std::string Emitter::wide_atom(const Atom& atom, int lane) {
  using enum Atom::Kind;
  if (atom.kind == Symbol || atom.kind == Index)
    return fmt::format("to_int64({})", this->atom(atom, lane));
  const std::string a = wide_integer(atom.a, lane);
  if (atom.kind == IsNegative) return fmt::format("uvec2(is_negative({}), 0)", a);
  const char* function = atom.kind == Min ? "op_min" : "op_max";
  if (atom.kind == FloorDiv) function = "floor_div";
  if (atom.kind == Mod) function = "floor_mod";
  return fmt::format("{}({}, {})", function, a, wide_integer(atom.b, lane));
}

std::string Emitter::wide_integer(const Expr& expr, int lane) {
  const Expr fixed = expr.with_index(index_id::kLane, lane);
  std::string sum = literal(fixed.offset(), DType::Int64);
  for (const Term& term : fixed.terms()) {
    std::string product = literal(term.coefficient, DType::Int64);
    for (const AtomPtr& factor : term.factors)
      product = apply(MapOp::Mul, DType::Int64, {product, wide_atom(*factor, lane)});
    sum = apply(MapOp::Add, DType::Int64, {sum, product});
  }
  return sum;
}

std::string Emitter::integer(const Expr& expr, int lane) {
  const Expr fixed = expr.with_index(index_id::kLane, lane);
  // Terms that a template's loop leaves unchanged come first, and the rest are bracketed, so that a
  // compiler computes each part once.
  Texts terms;
  Texts looping;
  for (const Term& term : fixed.terms()) {
    Texts factors;
    uint64_t indices = 0;
    for (const AtomPtr& factor : term.factors) {
      factors.push_back(atom(*factor, lane));
      indices |= factor->indices;
    }
    if (term.coefficient != 1) factors.push_back(wrapped(term.coefficient));
    ((indices >> index_id::kColumn & 1) != 0 ? looping : terms)
        .push_back(fmt::format("{}", fmt::join(factors, " * ")));
  }
  if (fixed.offset() != 0 || fixed.is_constant()) terms.push_back(wrapped(fixed.offset()));
  if (!looping.empty()) terms.push_back(fmt::format("({})", fmt::join(looping, " + ")));
  return fmt::format("{}", fmt::join(terms, " + "));
}

std::string Emitter::condition(const Expr& expr, int lane) {
  const Expr fixed = expr.with_index(index_id::kLane, lane);
  if (fixed.is_constant()) return fixed != 0 ? "true" : "false";
  const Term& term = fixed.terms()[0];
  const auto is_test = [](const AtomPtr& factor) { return factor->kind == Atom::Kind::IsNegative; };
  if (memory_.is_wide || fixed.terms().size() > 1 || fixed.offset() != 0 ||
      !std::ranges::all_of(term.factors, is_test)) {
    return integer(fixed, lane) + " != 0";
  }
  // Both ends of a range are one unsigned comparison.
  std::vector<Expr> negatives;
  for (const AtomPtr& factor : term.factors) negatives.push_back(factor->a);
  Texts tests;
  while (!negatives.empty()) {
    const Expr first = negatives.back();
    negatives.pop_back();
    const auto length_with = [&](const Expr& other) { return -1 - first - other; };
    const auto other_end = std::ranges::find_if(negatives, [&](const Expr& other) {
      return length_with(other).indices() == 0 && length_with(other).min() >= 0;
    });
    if (other_end == negatives.end()) {
      tests.push_back(integer(first, lane) + " < 0");
      continue;
    }
    const Expr& start = first.terms()[0].coefficient < 0 ? first : *other_end;
    tests.push_back(fmt::format("uint({}) < uint({})", integer(-1 - start, lane),
                                integer(length_with(*other_end))));
    negatives.erase(other_end);
  }
  // With `&&` each test would be a branch, out of which no compiler moves what a loop leaves
  // unchanged.
  std::string all = tests[0];
  for (size_t i = 1; i < tests.size(); ++i) all = fmt::format("all(bvec2({}, {}))", all, tests[i]);
  return all;
}

bool Emitter::varies_by_lane(const Expr& expr) const {
  for (int id = index_id::kFirstLoaded; id < Expr::kIndexIds; ++id) {
    if (expr.uses_index(id) && kernel_.scalars[checked_scalar(kernel_, id)].uses(index_id::kLane))
      return true;
  }
  return expr.uses_index(index_id::kLane);
}

std::optional<Expr> Emitter::vector_index(const Expr& offset, int repeats) const {
  const Expr first = offset - Expr::index(index_id::kLane, lanes_) / repeats;
  return varies_by_lane(first) ? std::nullopt : exact_quotient(first, lanes_ / repeats);
}

int Emitter::run_length(const Expr& offset, const Expr& guard) const {
  const auto in_lane = [](const Expr& expr, int lane) {
    return expr.with_index(index_id::kLane, lane);
  };
  if (varies_by_lane(in_lane(offset, 0)) || varies_by_lane(in_lane(guard, 0))) return 1;
  const auto continues = [&](int lane, int length) {
    const int first = lane - lane % length;
    if (lane == first) return exact_quotient(in_lane(offset, lane), length).has_value();
    return in_lane(offset, lane) - in_lane(offset, first) == lane - first &&
           in_lane(guard, lane) == in_lane(guard, first);
  };
  int length = lanes_ / 2;
  while (length > 1 && !std::ranges::all_of(axis_range(0, lanes_),
                                            [&](int lane) { return continues(lane, length); }))
    length /= 2;
  return std::max(length, 1);
}

// Loads run number `index`, of `count` elements, with the first element in the lowest bits.
Texts Emitter::load_words(const Scalar& load, const Expr& index, int count, int lane) {
  const int bytes = count * static_cast<int>(size_of(memory_.stored_type(load.buffer)));
  const int item_bytes = std::clamp(bytes, kWordBytes, kVectorBytes);
  const int items = std::max(bytes / kVectorBytes, 1);
  const std::string guard = condition(load.guard, lane);
  // A guard that is always false may come with a constant index that GLSL would refuse.
  const Expr position = index.with_index(index_id::kLane, lane);
  const std::string at = position.max() < 0 ? "0" : integer(position, lane);
  Texts words;
  for (int i = 0; i < items; ++i) {
    std::string item = items > 1 ? fmt::format("({}) * {} + {}", at, items, i) : at;
    std::string shift;
    if (const int per_word = kWordBytes / bytes; per_word > 1) {
      const Expr place = position % per_word;
      const bool is_known = place.is_constant() && position.max() >= 0;
      item = is_known ? integer((position - place) / per_word, lane)
                      : fmt::format("DIVIDE({}, {})", at, per_word);
      shift = is_known ? fmt::format(" >> {}", place.offset() * 8 * bytes)
                       : fmt::format(" >> DIVIDE_REST({}, {}) * {}", at, per_word, 8 * bytes);
    }
    std::string name = fmt::format("raw{}", temporaries_++);
    const bool is_early = loads_early_ && load.inputs.empty();
    if (guard != "true") {
      // The position stays out of the branch too.
      const std::string place =
          fmt::format("int {}_at = {};", name, std::exchange(item, name + "_at"));
      if (is_early) {
        early_code_ += fmt::format("  {}\n", place);
      } else {
        line("{}", place);
      }
    }
    std::string text = memory_.item(load.buffer, item_bytes, item);
    if (guard != "true") text = fmt::format("{} ? {} : {}(0)", guard, text, item_type(item_bytes));
    if (is_early) {
      early_fields_ += fmt::format("  {} {};\n", item_type(item_bytes), name);
      early_bytes_ += item_bytes;
      name.insert(0, "early.");
      early_code_ += fmt::format("  {} = {};\n", name, text);
    } else {
      late_bytes_ += item_bytes;
      line("{} {} = {};", item_type(item_bytes), name, text);
    }
    for (int word = 0; word < item_bytes / kWordBytes; ++word) {
      words.push_back(item_bytes == kWordBytes ? "(" + name + shift + ")"
                                               : name + '.' + "xyzw"[word]);
    }
  }
  return words;
}

Texts Emitter::words(ScalarId id, DType stored) {
  const Scalar& scalar = kernel_.scalars[id];
  if (scalar.kind == Kind::Load && memory_.stored_type(scalar.buffer) == stored &&
      lanes_ * size_of(stored) >= kWordBytes && !varies_by_lane(scalar.guard)) {
    if (const auto index = vector_index(scalar.index)) return load_words(scalar, *index, lanes_, 0);
  }
  if (std::ranges::count(kernel_.watched_operands, id) != 0) watch("operand", all_lanes(id));
  const bool is_float32_operand =
      scalar.dtype == DType::Float32 && std::ranges::count(kernel_.operands, id) != 0;
  return pack(all_lanes(id), stored, is_float32_operand);
}

void Emitter::watch(const char* what, const Texts& values) {
  for (const std::string& value : values) line("watch(least_for_{}, {});", what, value);
}

std::string Emitter::value(ScalarId id, int lane) {
  if (!names_.contains(id)) {
    Texts names = compute(id);
    names_[id] = std::move(names);
  }
  const Texts& names = names_.at(id);
  return names.at(names.size() == 1 ? 0 : lane);
}

Texts Emitter::all_lanes(ScalarId id) {
  Texts names;
  for (int lane = 0; lane < lanes_; ++lane) names.push_back(value(id, lane));
  return names;
}

Texts Emitter::compute(ScalarId id) {
  const Scalar& scalar = kernel_.scalars[id];
  if (scalar.kind == Kind::Literal) return {literal(scalar.literal, scalar.dtype)};
  const int count = scalar.uses(index_id::kLane) ? lanes_ : 1;
  Texts vector;
  int repeats = 1;
  for (; scalar.kind == Kind::Load && repeats < count && !varies_by_lane(scalar.guard);
       repeats *= 2) {
    if (const auto index = vector_index(scalar.index, repeats)) {
      vector = load_words(scalar, *index, count / repeats, 0);
      break;
    }
  }
  const int run = scalar.kind == Kind::Load && count > 1 && vector.empty()
                      ? run_length(scalar.index, scalar.guard)
                      : 1;
  Texts names;
  for (int lane = 0; lane < count; ++lane) {
    names.push_back(fmt::format("v{}_{}", temporaries_++, lane));
    std::string text;
    if (run > 1) {
      if (lane % run == 0)
        vector =
            load_words(scalar, scalar.index.with_index(index_id::kLane, lane) / run, run, lane);
      text = unpack(vector, lane % run, memory_.stored_type(scalar.buffer));
    } else if (!vector.empty()) {
      text = unpack(vector, lane / repeats, memory_.stored_type(scalar.buffer));
    } else {
      text = scalar.kind == Kind::Checked ? check_index(scalar, names.back(), lane)
                                          : compute_lane(id, lane);
    }
    line("{} {} = {};", type_name(scalar.dtype), names.back(), text);
  }
  return names;
}

std::string Emitter::compute_lane(ScalarId id, int lane) {
  if (const DecodedWeight* decoded = kernel_.find_decoded(&DecodedWeight::code, id)) {
    return fmt::format("field_as_float({}, {}, {}u)", value(decoded->word, lane),
                       integer(decoded->shift, lane), (1 << decoded->code_bits) - 1);
  }
  const Scalar& scalar = kernel_.scalars[id];
  Texts inputs;
  for (const ScalarId input : scalar.inputs) inputs.push_back(value(input, lane));
  switch (scalar.kind) {
    case Kind::Accumulator: return fmt::format("results[{}]", integer(scalar.index, lane));
    case Kind::Index:
      if (memory_.is_wide)
        return convert(wide_integer(scalar.index, lane), DType::Int64, scalar.dtype);
      return convert("(" + integer(scalar.index, lane) + ")", DType::Int32, scalar.dtype);
    case Kind::Load:
      return unpack(load_words(scalar, scalar.index, 1, lane), 0,
                    memory_.stored_type(scalar.buffer));
    case Kind::Select:
      return apply(MapOp::Where, scalar.dtype,
                   joined(Texts{condition(scalar.guard, lane)}, inputs));
    case Kind::Map: {
      const DType source = kernel_.scalars[scalar.inputs.back()].dtype;
      if (scalar.op == MapOp::Reinterpret)
        return unpack({"(" + pack(inputs, source)[0] + ")"}, 0, scalar.dtype);
      if (scalar.op == MapOp::Div && is_logistic_divisor(kernel_, scalar.inputs[1]))
        return fmt::format("logistic_div({}, {})", inputs[0], inputs[1]);
      return scalar.op == MapOp::Cast ? convert(inputs[0], source, scalar.dtype)
                                      : apply(scalar.op, source, inputs);
    }
    default: fail("internal error: a reduction is used before it is complete");
  }
}

// A bad index is reported and replaced by 0, so that it is never a wild access.
std::string Emitter::check_index(const Scalar& scalar, const std::string& name, int lane) {
  const ScalarId input = scalar.inputs[0];
  const std::string raw = convert(value(input, lane), kernel_.scalars[input].dtype, DType::Int64);
  const std::string extent = integer(scalar.index, lane);
  const std::string guard = condition(scalar.guard, lane);
  line("int {}_checked = checked_index({}, {}, {});", name, raw, extent, scalar.wraps_negative);
  line("if ({}_checked < 0 && {}) {} = uvec4({}, {}, {});", name, guard,
       memory_.item(kernel_.fault_buffer.value(), kVectorBytes, "0"),
       &scalar - kernel_.scalars.data() + 1, extent, raw);
  return fmt::format("max({}_checked, 0)", name);
}

void Emitter::store_elements(const Store& store, const Expr& index, const Texts& words, int count,
                             int lane) {
  const int bytes = count * static_cast<int>(size_of(memory_.stored_type(store.buffer)));
  const std::string at = integer(index, lane);
  if (bytes < kWordBytes && !kernel_.features.narrow_storage) {
    // Another thread may own the rest of the word.
    const std::string word = memory_.item(store.buffer, kWordBytes,
                                          fmt::format("DIVIDE({}, {})", at, kWordBytes / bytes));
    const std::string shift =
        fmt::format("DIVIDE_REST({}, {}) * {}", at, kWordBytes / bytes, 8 * bytes);
    line("atomicAnd({}, ~({:#x}u << {}));", word, (1U << 8 * bytes) - 1, shift);
    line("atomicOr({}, ({}) << {});", word, words[0], shift);
    return;
  }
  const int item_bytes = std::min(bytes, kVectorBytes);
  const int items = bytes / item_bytes;
  const int per_item = std::max(item_bytes / kWordBytes, 1);
  for (int i = 0; i < items; ++i) {
    line("{} = {}({});",
         memory_.item(store.buffer, item_bytes,
                      items > 1 ? fmt::format("({}) * {} + {}", at, items, i) : at),
         item_type(item_bytes), fmt::join(part(words, i * per_item, (i + 1) * per_item), ", "));
  }
}

void Emitter::combine_atomically(const Store& store) {
  const DType stored = memory_.stored_type(store.buffer);
  const std::string update = value(store.value, 0);
  const std::string at = integer(store.offset);
  if (stored == DType::Int64) {
    line("uint before = atomicAdd({}, {}.x);",
         memory_.item(store.buffer, kWordBytes, "(" + at + ") * 2"), update);
    line("atomicAdd({0}, {1}.y + uint(before + {1}.x < before));",
         memory_.item(store.buffer, kWordBytes, "(" + at + ") * 2 + 1"), update);
    return;
  }
  const int per_word = kWordBytes / static_cast<int>(size_of(stored));
  const std::string word =
      memory_.item(store.buffer, kWordBytes, fmt::format("DIVIDE({}, {})", at, per_word));
  if (store.combine == ReduceOp::Sum && stored == DType::Int32)
    return line("atomicAdd({}, uint({}));", word, update);
  if (store.combine == ReduceOp::Sum && stored == DType::Float32) {
    // A thread takes the total out and puts it back with its own. Whatever it displaces becomes its
    // own. Unlike comparing and swapping, that takes no longer for each as more threads crowd in.
    line("uint own = floatBitsToUint({});", update);
    open("do");
    line("float total = uintBitsToFloat(atomicExchange({}, 0u)) + uintBitsToFloat(own);", word);
    line("own = atomicExchange({}, floatBitsToUint(total));", word);
    close();
    return line("while (own != 0u);");
  }
  const std::string combined = apply(step_of(store.combine.value()), stored,
                                     {unpack({"(seen >> shift)"}, 0, stored), update});
  line("int shift = DIVIDE_REST({}, {}) * {};", at, per_word, 32 / per_word);
  open(
      fmt::format("for (uint seen = atomicOr({}, 0u), expected = ~seen; seen != expected;)", word));
  line("expected = seen;");
  line("uint wanted = bitfieldInsert(seen, {}, shift, {});", pack({combined}, stored)[0],
       32 / per_word);
  line("if (wanted != seen) seen = atomicCompSwap({}, seen, wanted);", word);
  close();
}

void Emitter::store(const Store& store, int count) {
  const DType stored = memory_.stored_type(store.buffer);
  if (store.guard != 1) open(fmt::format("if ({})", condition(store.guard)));
  Texts in_range;
  for (const ScalarId index : store.checked) in_range.push_back(value(index, 0) + "_checked >= 0");
  if (!in_range.empty()) open(fmt::format("if ({})", fmt::join(in_range, " && ")));
  if (store.is_watched) watch("store", part(all_lanes(store.value), 0, count));
  if (store.combine) {
    combine_atomically(store);
  } else if (const auto index = vector_index(store.offset)) {
    store_elements(store, *index, words(store.value, stored), lanes_, 0);
  } else {
    const int run = count > 1 ? run_length(store.offset, 1) : 1;
    for (int lane = 0; lane < count; lane += run) {
      Texts values;
      for (int i = 0; i < run; ++i) values.push_back(value(store.value, lane + i));
      store_elements(store, store.offset.with_index(index_id::kLane, lane) / run,
                     pack(values, stored), run, lane);
    }
  }
  if (!in_range.empty()) close();
  if (store.guard != 1) close();
}

}  // namespace pumice::glsl
