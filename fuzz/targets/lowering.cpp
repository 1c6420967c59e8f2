// A short program of any operators, with arguments of any kind and size, made from the bytes. Or,
// if they are JSON, a graph that began as a valid one, which reaches further into complex ops.
#include <array>
#include <cmath>
#include <limits>

#include "exercise.h"
#include "frontends/description.h"
#include "frontends/pt2_program.h"
#include "ops/table.h"

namespace pumice::fuzz {
namespace {

constexpr int64_t kLargest = std::numeric_limits<int64_t>::max();

enum class Kind : uint8_t { Tensor, Tensors, Integer, Integers, Real, Flag, Text, Dtype, None };

// What a parameter most likely takes, so that little time goes on calls that fail at once.
Kind usual_kind(const ops::Parameter& parameter) {
  const auto among = [&](std::string_view names) {
    return names.find(" " + parameter.name + " ") != std::string_view::npos;
  };
  if (among(" tensors params ")) return Kind::Tensors;
  if (among(" dtype out_dtype output_dtype target_dtype scale_dtype zero_point_dtype "))
    return Kind::Dtype;
  if (among(" equation indexing reduce rounding_mode side ")) return Kind::Text;
  if (among(" size sizes dims stride padding dilation kernel_size output_size output_padding pad "
            "repeats shifts split_sizes normalized_shape dims_self dims_other cuts block_size ")) {
    return Kind::Integers;
  }
  if (among(" dim dim0 dim1 dim2 dimension start end step steps length k n chunks groups group "
            "num_groups num_layers num_heads split_size factor N C HxW reduction mode ")) {
    return Kind::Integer;
  }
  if (among(" eps momentum p dropout ")) return Kind::Real;
  if (among(" train training transposed align_corners has_biases bidirectional batch_first "))
    return Kind::Flag;
  if (!parameter.fallback || parameter.fallback->as<std::monostate>()) return Kind::Tensor;
  if (parameter.fallback->as<bool>()) return Kind::Flag;
  if (parameter.fallback->as<std::string>()) return Kind::Text;
  return parameter.fallback->as<double>() ? Kind::Real : Kind::Integer;
}

class Writer {
 public:
  explicit Writer(std::span<const uint8_t> bytes) : bytes_(bytes) {}

  SourceProgram program() && {
    constexpr size_t kMostOps = 4;
    program_.symbols = {{1, 1 << 30, 4}, {1, 9, 3}};
    do {
      add_op();
    } while (!bytes_.empty() && program_.ops.size() < kMostOps);
    for (const std::string& name : results_) program_.graph.outputs.push_back({Reference{name}});
    program_.output_targets.resize(results_.size());
    return std::move(program_);
  }

 private:
  int below(int count) {
    if (bytes_.empty()) return 0;
    const int byte = bytes_[0];
    bytes_ = bytes_.subspan(1);
    return byte % count;
  }

  template <typename T>
  T one_of(std::initializer_list<T> choices) {
    return choices.begin()[below(static_cast<int>(choices.size()))];
  }

  int64_t integer() {
    if (below(8) < 7) return one_of({1, 0, 2, 3, -1, 4, 1, 2, -2, 5, 6, 8, -3, 12});
    return one_of<int64_t>({17, 65, -100, 1 << 16, (1LL << 31) - 1, 1LL << 31, -(1LL << 31),
                            1LL << 32, 1LL << 40, 1LL << 62, kLargest, -kLargest, -kLargest - 1});
  }

  DType dtype() { return below(3) < 2 ? DType::Float32 : static_cast<DType>(below(12)); }

  Expr symbol() {
    const int id = below(2);
    const SizeSymbol& range = program_.symbols[id];
    return Expr::symbol(id, range.min, range.max, range.hint);
  }

  Argument input(const TensorType& type, const std::optional<Expr>& number = {}) {
    const std::string name = fmt::format("x{}", program_.graph.inputs.size());
    program_.graph.inputs.push_back(name);
    if (!number && !is_complex(type.dtype) && type.size().is_constant() &&
        type.size().offset() < 1000 && below(4) == 3) {
      program_.payloads[name] =
          counting(type.dtype, evaluate(type.shape, program_.example_sizes()));
    } else {
      program_.inputs.push_back({name, type, number});
    }
    return {Reference{name}};
  }

  Argument tensor() {
    const int choice = below(8);
    if (choice >= 6 && !results_.empty())
      return {Reference{results_[below(static_cast<int>(results_.size()))]}};
    if (choice >= 4) last_type_.dtype = choice == 4 ? DType::Int64 : dtype();
    if (choice < 3 || choice == 4) {
      last_type_.shape.resize(one_of({2, 1, 3, 4, 0, 5}));
      for (Expr& size : last_type_.shape) {
        const int64_t fixed = one_of({2, 3, 1, 4, 2, 3, 4, 6, 0, -1, -1, 1 << 20});
        size = fixed < 0 ? symbol() : fixed;
      }
    }
    if (choice < 3) last_type_.dtype = choice < 2 ? DType::Float32 : dtype();
    element_count(evaluate(last_type_.shape, program_.example_sizes()));  // as a reader does
    return input(last_type_);
  }

  Argument list(Kind kind) {
    Argument::List items(one_of({2, 1, 3, 4, 0, 6, 5, 20}));
    for (Argument& item : items) item = below(16) < 15 ? argument(kind) : Argument();
    return {items};
  }

  Argument argument(Kind kind) {
    switch (kind) {
      case Kind::Tensor: return tensor();
      case Kind::Tensors: return list(Kind::Tensor);
      case Kind::Integers: return list(Kind::Integer);
      case Kind::Integer:
        if (const int choice = below(32); choice >= 30)
          return choice == 30 ? input({DType::Int64}, symbol()) : tensor();
        return {integer()};
      case Kind::Real:
        return {one_of<double>({0.5, 1, 2, 0, -1, 1.5, 1e-5, 1e10, 1e300, -1e30, INFINITY, NAN})};
      case Kind::Flag: return {below(2) == 1};
      case Kind::Dtype: return {dtype()};
      case Kind::Text: return {text()};
      default: return {};
    }
  }

  std::string text() {
    if (below(2) == 0) {
      return one_of({"constant", "reflect",  "replicate", "circular",  "same",  "valid",
                     "floor",    "trunc",    "sum",       "prod",      "mean",  "amax",
                     "add",      "tanh",     "xy",        "fro",       "right", "linear",
                     "nearest",  "midpoint", "ij,jk->ik", "...i,...i", "ii->i"});
    }
    std::string letters(below(12), ' ');
    for (char& letter : letters) letter = one_of({'a', 'b', 'c', ',', '.', '-', '>', 'Z', '\xff'});
    return letters;
  }

  void add_op() {
    const auto& definitions = ops::Table::instance().definitions();
    static const std::vector all(definitions.begin(), definitions.end());
    const int high = below(256);
    const auto& [target, definition] = all[(high * 256 + below(256)) % all.size()];
    SourceOp op{fmt::format("op{}", program_.ops.size()), target};
    const int form = below(16);
    if (form == 15 && target.starts_with("aten.")) op.target.insert(target.rfind('.'), "_");
    for (const ops::Parameter& parameter : definition.parameters) {
      const int choice = below(32);
      if (choice < 12 && parameter.fallback) continue;
      const Kind kind = choice < 23 ? usual_kind(parameter) : static_cast<Kind>(choice - 23);
      op.arguments.push_back({parameter.name, argument(kind), false});
    }
    for (int i = form > 11 ? (form - 12) % 3 + 2 : 1; i > 0; --i)
      op.outputs.push_back(fmt::format("y{}", results_.size() + op.outputs.size()));
    if (form == 15) op.outputs.resize(1);
    results_ = joined(results_, op.outputs);
    program_.graph.ops.push_back(static_cast<int>(program_.ops.size()));
    program_.ops.push_back(std::move(op));
  }

  std::span<const uint8_t> bytes_;
  SourceProgram program_;
  TensorType last_type_;
  std::vector<std::string> results_;
};

SourceProgram program_of(const nlohmann::json& graph) {
  SourceProgram program;
  program.symbols = {{1, 1 << 30, 4}};
  program.graph = read_pt2_graph(graph, program.ops);
  for (const SourceOp& op : program.ops) {
    if (!op.outputs.empty()) program.graph.outputs.push_back({Reference{op.outputs[0]}});
  }
  program.output_targets.resize(program.graph.outputs.size());
  for (const std::string& name : program.graph.inputs) {
    const TracedTensor& traced = program.graph.tensors[name];
    TensorType type{traced.dtype.value_or(DType::Float32)};
    for (const int64_t size : traced.shape)
      type.shape.push_back(size < 0 ? Expr::symbol(0, 1, 1 << 30, 4) : size);
    program.inputs.push_back({name, type});
  }
  return program;
}

std::string to_text(const Argument& argument) {
  return std::visit(
      []<typename T>(const T& value) -> std::string {
        if constexpr (std::is_same_v<T, Argument::List>) {
          std::vector<std::string> items;
          for (const Argument& item : value) items.push_back(to_text(item));
          return fmt::format("[{}]", fmt::join(items, ", "));
        } else if constexpr (std::is_same_v<T, Reference>) {
          return value.name;
        } else if constexpr (std::is_same_v<T, DType>) {
          return std::string(name_of(value));
        } else if constexpr (std::is_arithmetic_v<T> || std::is_same_v<T, std::string>) {
          return fmt::format("{}", value);
        }
        return "None";
      },
      argument.value);
}

void print(const SourceProgram& program) {
  for (const UserInput& input : program.inputs)
    fmt::print(stderr, "{}: {}\n", input.name, to_string(input.type));
  for (const auto& [name, array] : program.payloads)
    fmt::print(stderr, "{}: constant {}{}\n", name, name_of(array.dtype), array.shape);
  for (const SourceOp& op : program.ops) {
    std::vector<std::string> arguments;
    for (const NamedArgument& given : op.arguments)
      arguments.push_back(given.name + "=" + to_text(given.argument));
    fmt::print(stderr, "{} = {}({})\n", fmt::join(op.outputs, ", "), op.target,
               fmt::join(arguments, ", "));
  }
}

}  // namespace
}  // namespace pumice::fuzz

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  static const bool prints = std::getenv("PUMICE_FUZZ_PRINT") != nullptr;
  try {
    const std::string_view text(reinterpret_cast<const char*>(data), size);
    const pumice::SourceProgram program =
        text.starts_with("{\"") ? pumice::fuzz::program_of(pumice::parse_description(text))
                                : pumice::fuzz::Writer({data, size}).program();
    if (prints) pumice::fuzz::print(program);
    pumice::fuzz::exercise(program);
  } catch (const pumice::Error&) {  // NOLINT(bugprone-empty-catch): a refusal is a right answer
  } catch (const nlohmann::json::exception&) {  // NOLINT(bugprone-empty-catch): and so is this
  }
  return 0;
}
