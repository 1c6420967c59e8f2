#include "frontends/pte/builder.h"

#include <algorithm>

#include "frontends/pte/file.h"
#include "frontends/pte/operators.h"
#include "ir/limits.h"

namespace pumice::pte {
namespace {

constexpr int64_t kMostArguments = int64_t{1} << 22;

// The exporter turns the 2 of `x * 2` into a tensor. As a number again, it needs no memory.
std::optional<Argument> number_in(const StoredArray& stored) {
  if (stored.rank() != 0) return std::nullopt;
  const Array array = stored.read();
  switch (array.dtype) {
    case DType::Int32: return Argument{int64_t{*array.as<int32_t>()}};
    case DType::Int64: return Argument{*array.as<int64_t>()};
    case DType::Float32: return Argument{double{*array.as<float>()}};
    case DType::Float64: return Argument{*array.as<double>()};
    default: return std::nullopt;
  }
}

// "add" for "aten.add.Tensor".
std::string function_of(const std::string& target) {
  const size_t start = target.find('.') + 1;
  return target.substr(start, target.find('.', start) - start);
}

void restore_dtypes(const std::string& target, Argument::List& arguments,
                    const std::vector<ResultType>& results) {
  for (const auto& [position, result] : dtype_arguments(target)) {
    arguments.resize(std::max(arguments.size(), position + 1));
    std::optional<DType> dtype;
    if (result && *result < results.size() && results[*result]) {
      dtype = results[*result]->dtype;
    } else if (const auto* code = arguments[position].as<int64_t>()) {
      dtype = dtype_of(*code);
    } else {
      continue;
    }
    arguments[position] = dtype ? Argument{*dtype} : Argument{Opaque{"dtype that Pumice lacks"}};
  }
}

}  // namespace

TracedTensor dense_type(std::optional<DType> dtype, const Extents& shape) {
  if (std::ssize(shape) > kMaxRank) fail("it has a tensor of rank {}", shape.size());
  if (element_count(shape) >
      limits::kTensorBytes / int64_t(size_of(dtype.value_or(DType::UInt8)))) {
    fail("it has a tensor of shape {}, above the limit of {} bytes", shape, limits::kTensorBytes);
  }
  return {dtype, shape, row_major_strides(shape)};
}

TracedTensor unsized_type(std::optional<DType> dtype, int rank) {
  return {dtype, Extents(rank, -1)};
}

Argument list_of(const Extents& integers) {
  Argument::List items;
  for (const int64_t integer : integers) items.push_back({integer});
  return {std::move(items)};
}

StoredArray array_in(const Blob& bytes, const TracedTensor& type) {
  if (!type.dtype)
    fail<Refusal>("it has a weight of shape {} in a dtype that is not supported", type.shape);
  return {*type.dtype, type.shape, type.strides,
          part_of(bytes, 0, element_count(type.shape) * size_of(*type.dtype), "a weight")};
}

const std::string& name_in(const Argument& reference) {
  if (!reference.as<Reference>()) fail("it is damaged: a constant stands where a tensor must");
  return reference.as<Reference>()->name;
}

void Builder::count_arguments(int64_t count) {
  arguments_ += count;
  if (arguments_ > kMostArguments) fail("its calls have more than {} arguments", kMostArguments);
}

Argument Builder::input(const std::string& name, const TensorType& type,
                        const TracedTensor& traced) {
  if (!program.graph.tensors.emplace(name, traced).second) fail("two inputs are called {}", name);
  program.inputs.push_back({name, type});
  program.graph.inputs.push_back(name);
  return {Reference{name}};
}

Argument Builder::payload(const StoredArray& array) {
  const std::string name = fmt::format("weight #{}", program.payloads.size());
  program.payloads[name] = array;
  program.graph.inputs.push_back(name);
  program.graph.tensors[name] = {array.dtype, array.shape, array.strides};
  return {Reference{name}};
}

Argument Builder::constant(const StoredArray& array) {
  const std::optional<Argument> number = number_in(array);
  if (!number) return payload(array);
  return call("aten.scalar_tensor.default", {*number}, {dense_type(array.dtype, {})})[0];
}

// Equal bytes are saved once, and states are told apart by their place, so each needs its own.
Argument Builder::state(StoredArray initial, const std::string& name) {
  const Bytes own = Bytes::allocate(initial.bytes.size());
  const Bytes saved = initial.bytes.read();
  std::ranges::copy(saved.data, own.data.begin());
  initial.bytes = Blob(own);
  Argument input = payload(initial);
  if (!name.empty()) program.payload_names[input.as<Reference>()->name] = name;
  return input;
}

void Builder::write_back(const Argument& target, const Argument& value) {
  write_backs_.emplace_back(name_in(target), value);
}

Argument::List Builder::call(const std::string& target, Argument::List arguments,
                             const std::vector<ResultType>& results, std::string refusal) {
  count_arguments(std::ssize(arguments) + std::ssize(results) + 1);
  if (std::ssize(program.ops) == limits::kOps)
    fail("it has more than the limit of {} ops", limits::kOps);
  SourceOp op{.name = fmt::format("{}_{}", function_of(target), program.ops.size()),
              .target = target,
              .location = location,
              .refusal = std::move(refusal)};
  restore_dtypes(target, arguments, results);
  const std::optional<size_t> before_dtype = arguments_before_dtype(target);
  if (before_dtype) arguments.resize(std::min(arguments.size(), *before_dtype));
  for (Argument& argument : arguments) op.arguments.push_back({"", std::move(argument)});
  if (before_dtype && target != "aten.clone.default" && !results.empty() && results[0] &&
      results[0]->dtype) {
    op.arguments.push_back({"dtype", {*results[0]->dtype}, false});
  }

  Argument::List references;
  for (const ResultType& type : results) {
    op.outputs.push_back(fmt::format("{} #{}", op.name, op.outputs.size()));
    if (type) program.graph.tensors[op.outputs.back()] = *type;
    references.push_back({Reference{op.outputs.back()}});
  }
  program.graph.ops.push_back(static_cast<int>(program.ops.size()));
  program.ops.push_back(std::move(op));
  return references;
}

const TracedTensor* Builder::type_of(const Argument& value) const {
  if (!value.as<Reference>()) return nullptr;
  const auto found = program.graph.tensors.find(name_in(value));
  return found == program.graph.tensors.end() ? nullptr : &found->second;
}

Argument Builder::cast(const Argument& value, std::optional<DType> dtype) {
  const TracedTensor* type = type_of(value);
  if (!type || type->dtype == dtype) return value;
  const bool is_sized = type->strides.size() == type->shape.size();
  return call("aten._to_copy.default", {value},
              {is_sized ? dense_type(dtype, type->shape) : unsized_type(dtype, rank_of(value))})[0];
}

int Builder::rank_of(const Argument& tensor) const {
  return static_cast<int>(required(type_of(tensor), "a tensor").shape.size());
}

Argument Builder::apply(const std::string& target, const Argument& x, const Argument::List& rest,
                        std::optional<DType> dtype, std::optional<int> rank) {
  if (!dtype) dtype = required(type_of(x), "a tensor").dtype;
  return call(target, joined(Argument::List{x}, rest),
              {unsized_type(dtype, rank.value_or(rank_of(x)))})[0];
}

Argument Builder::permute(const Argument& x, const Extents& order) {
  return apply("aten.permute_copy.default", x, {list_of(order)});
}

void Builder::expect(const Argument& tensor, const TracedTensor& type) {
  const TracedTensor& known = required(type_of(tensor), "a tensor");
  if (known.shape != type.shape && known.shape != Extents(type.shape.size(), -1))
    fail("it is damaged: it gives one tensor the shapes {} and {}", known.shape, type.shape);
  if (known.shape != type.shape) program.graph.tensors[name_in(tensor)] = type;
}

Argument Builder::reshape(const Argument& value, const TracedTensor& type) {
  const TracedTensor& before = required(type_of(value), "the tensor under a view");
  if (before.shape == type.shape && before.dtype == type.dtype) return value;
  return call("aten.view_copy.default", {value, list_of(type.shape)}, {type})[0];
}

Builder::Branch Builder::end_branch(size_t begin, Argument::List results) {
  std::vector<int>& ops = program.graph.ops;
  Branch branch{{ops.begin() + static_cast<int64_t>(begin), ops.end()}, std::move(results)};
  ops.resize(begin);
  return branch;
}

Argument::List Builder::choose(const Argument& condition, const Branch& if_true,
                               const Branch& if_false) {
  std::set<std::string> used;
  std::set<std::string> made;
  for (const Branch* branch : {&if_true, &if_false}) {
    collect_references({branch->results}, used);
    for (const int position : branch->ops) {
      const SourceOp& op = program.ops[position];
      for (const NamedArgument& given : op.arguments) collect_references(given.argument, used);
      made.insert(op.outputs.begin(), op.outputs.end());
    }
  }
  SourceGraph shared;
  Argument::List operands;
  for (const std::string& name : used) {
    if (made.contains(name)) continue;
    shared.inputs.push_back(name);
    operands.push_back({Reference{name}});
  }
  used.merge(made);
  count_arguments(std::ssize(used));
  for (const std::string& name : used) {
    if (const TracedTensor* type = type_of({Reference{name}})) shared.tensors[name] = *type;
  }
  const auto graph_of = [&](const Branch& branch) {
    return Argument{std::make_shared<const SourceGraph>(
        SourceGraph{shared.inputs, branch.ops, branch.results, shared.tensors})};
  };
  std::vector<ResultType> types;
  for (const Argument& result : if_true.results) {
    types.push_back(type_of(result) ? ResultType(*type_of(result)) : std::nullopt);
  }
  return call("higher_order.cond", {condition, graph_of(if_true), graph_of(if_false), {operands}},
              types);
}

SourceProgram Builder::finish(const Argument::List& outputs) && {
  program.graph.outputs = outputs;
  program.output_targets.resize(outputs.size());
  for (const auto& [target, value] : write_backs_) {
    program.graph.outputs.push_back(value);
    program.output_targets.push_back(target);
  }
  keep_positions_on_device(program);
  return std::move(program);
}

}  // namespace pumice::pte
