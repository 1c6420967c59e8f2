// Follows a method's instructions, which work on numbered values in planned memory.
#include "frontends/pte/method.h"

#include <algorithm>
#include <numeric>

#include "frontends/pte/operators.h"
#include "frontends/pte/vulkan_payload.h"
#include "frontends/pte/xnnpack_payload.h"
#include "ir/limits.h"

namespace pumice::pte {
namespace {

TracedTensor type_of(const schema::Tensor& tensor) {
  TracedTensor type = dense_type(dtype_of(tensor.dtype()), items_of(tensor.sizes()));
  const std::vector<int64_t> order = items_of(tensor.dim_order());
  std::vector<int64_t> axes(type.shape.size());
  std::iota(axes.begin(), axes.end(), 0);
  if (!std::ranges::is_permutation(order, axes) || tensor.storage_offset() != 0) {
    fail("it is damaged: a tensor of shape {} has an impossible layout", type.shape);
  }
  int64_t stride = 1;
  for (auto axis = order.rbegin(); axis != order.rend(); ++axis) {
    type.strides[*axis] = stride;
    stride *= type.shape[*axis];
  }
  return type;
}

using Address = std::pair<uint32_t, uint64_t>;

// An empty tensor's address may be that of another.
std::optional<Address> address_of(const schema::Tensor* tensor) {
  if (!tensor || !tensor->address() || element_count(type_of(*tensor).shape) == 0) return {};
  const schema::Address& address = *tensor->address();
  return Address{address.arena(), uint64_t{address.high()} << 32 | address.low()};
}

constexpr uint32_t kSharedArena = 2;

// `share_mutable_buffers` gives all methods one more arena, with each buffer at the same address.
bool has_shared_arena(const File& file) {
  std::set<int64_t> sizes;
  for (const schema::Method* method : file.methods()) {
    const auto* arenas = method->arena_bytes();
    if (!arenas || arenas->size() <= 1) continue;  // It gives a constant.
    if (arenas->size() != kSharedArena + 1) return false;
    sizes.insert(arenas->Get(kSharedArena));
  }
  return sizes.size() == 1;
}

// What a stretch of memory holds, from when a tensor is put there until another is.
struct Memory {
  Argument content;
  std::optional<Argument> owner;  // the input or state that it belongs to
  bool is_state = false;
  bool was_read = false;
  int version = 0;
};

// A value is a view of a memory, as of one version.
struct Binding {
  Argument argument;
  size_t memory;
  int version;
};

struct Machine {
  std::vector<Memory> memories;
  std::map<Address, size_t> at;
  std::map<int64_t, Binding> values;
};

class MethodReader {
 public:
  MethodReader(File& file, const schema::Method& method)
      : file_(file), method_(method), instructions_(instructions_of(method)) {
    for (const schema::Instruction* instruction : instructions_) {
      const schema::KernelCall* call = instruction->action_as_KernelCall();
      if (call &&
          name_of(item_of(method.kernels(), call->kernel(), "kernel")->name()) == "aten::copy_")
        buffers_.insert(item_of(call->arguments(), 0, "argument"));
    }
  }

  SourceProgram read() && {
    const Signature signature(method_);
    Argument::List inputs;
    for (const int64_t index : items_of(method_.inputs())) {
      inputs.push_back(read_input(index, signature.input_name(inputs.size())));
    }
    run(0, instructions_.size());

    const std::vector<int64_t> outputs = items_of(method_.outputs());
    Argument::List results;
    for (const int64_t index : std::span(outputs).last(signature.result_count())) {
      results.push_back(read_result(index));
    }
    for (const Memory& memory : machine_.memories) {
      if (!memory.owner || memory.version == 0) continue;
      builder_.write_back(*memory.owner,
                          builder_.reshape(memory.content, *builder_.type_of(*memory.owner)));
    }
    signature.describe(inputs, results, builder_.program);
    return std::move(builder_).finish(results);
  }

 private:
  const schema::Value& value(int64_t index) const {
    const schema::Value& found = *item_of(method_.values(), index, "value");
    required(static_cast<const uint8_t*>(found.content()), "a value");
    return found;
  }
  const schema::Tensor* tensor_at(int64_t index) const { return value(index).content_as_Tensor(); }

  ResultType result_type(int64_t index) {
    const schema::Tensor* tensor = tensor_at(index);
    if (!tensor) return std::nullopt;
    builder_.program.sizes_are_bounds |= tensor->dynamism() != 0;
    return type_of(*tensor);
  }

  Argument read_input(int64_t index, const std::string& name) {
    const ResultType traced = result_type(index);
    if (!traced) {
      const Argument frozen = read(index);
      frozen_inputs_.insert(index);
      return frozen;
    }
    if (!traced->dtype) fail<Refusal>("its input {} has a dtype that is not supported", name);
    TensorType type{*traced->dtype};
    std::vector<SizeSymbol>& symbols = builder_.program.symbols;
    for (const int64_t size : traced->shape) {
      if (tensor_at(index)->dynamism() == 0 || size < 2) {
        type.shape.emplace_back(size);
        continue;
      }
      if (std::ssize(symbols) == limits::kSymbols) {
        fail<Refusal>("its dynamic inputs have more than the limit of {} axes", limits::kSymbols);
      }
      type.shape.push_back(Expr::symbol(static_cast<int>(symbols.size()), 1, size, size));
      symbols.push_back({1, size, size});
    }
    const Argument input = builder_.input(name, type, *traced);
    place(index, {input, input});
    return input;
  }

  // A method such as `get_max_seq_len` exists to give numbers, so they are made outputs.
  Argument read_result(int64_t index) {
    Argument result = read(index, true);
    if (count_of(method_.inputs()) > 0) return result;
    const auto as_output = [&](DType dtype) {
      const Argument tensor =
          builder_.call("aten.scalar_tensor.default", {result}, {dense_type(dtype, {})})[0];
      return builder_.call("executorch.position.default", {tensor}, {std::nullopt})[0];
    };
    if (result.as<int64_t>()) return as_output(DType::Int64);
    if (result.as<double>()) return as_output(DType::Float64);
    if (result.as<bool>()) return as_output(DType::Bool);
    return result;
  }

  // Puts a new tensor or number in a value, and so in that value's memory.
  void place(int64_t index, Memory memory) {
    const size_t position = machine_.memories.size();
    machine_.values[index] = {memory.content, position, 0};
    if (const auto address = address_of(tensor_at(index))) machine_.at[*address] = position;
    machine_.memories.push_back(std::move(memory));
  }

  void write(int64_t index, const Argument& result) {
    const auto address = address_of(tensor_at(index));
    if (address && machine_.at.contains(*address) &&
        machine_.memories[machine_.at.at(*address)].is_state) {
      read_tensor(index);
    }
    if (!machine_.values.contains(index)) return place(index, {result});
    Binding& binding = machine_.values.at(index);
    Memory& memory = machine_.memories[binding.memory];
    if (memory.owner && branch_depth_ > 0) fail<Refusal>("it writes to a buffer inside a branch");
    binding.argument = memory.content = result;
    binding.version = ++memory.version;
  }

  // A tensor that no instruction made is a constant, a buffer, or a view of what has its address.
  void bind_unwritten(int64_t index, const schema::Tensor& tensor) {
    const TracedTensor type = type_of(tensor);
    const std::optional<Address> address = address_of(&tensor);
    if (address && machine_.at.contains(*address)) {
      machine_.values[index] = {{}, machine_.at.at(*address), -1};
      return;
    }
    const std::optional<Blob> data = file_.data_of(tensor);
    if (element_count(type.shape) == 0 || (data && !address)) {
      return place(index, {builder_.constant(array_in(data.value_or(Blob()), type))});
    }
    if (!address && !tensor.naming()) fail("it is damaged: value {} is read but never set", index);
    // One that is first used inside a branch is met again after it.
    const Address key = address.value_or(Address{UINT32_MAX, index});
    std::string name = tensor.naming() ? name_of(tensor.naming()->name()) : "";
    if (name.empty() && key.first == kSharedArena && has_shared_arena(file_))
      name = fmt::format("at byte {} of the shared arena", key.second);
    if (!states_.contains(key)) states_[key] = builder_.state(initial_value(type, data), name);
    place(index, {states_.at(key), states_.at(key), true});
  }

  // ExecuTorch saves a buffer's first value only when asked to.
  static StoredArray initial_value(const TracedTensor& type, const std::optional<Blob>& data) {
    if (data) return array_in(*data, type);
    static int64_t zero = 0;
    StoredArray zeros = array_in(Blob({std::as_writable_bytes(std::span(&zero, 1))}), {type.dtype});
    zeros.shape = type.shape;
    zeros.strides.resize(type.shape.size());
    return zeros;
  }

  Argument read_tensor(int64_t index) {
    if (!machine_.values.contains(index)) bind_unwritten(index, *tensor_at(index));
    Binding& binding = machine_.values.at(index);
    Memory& memory = machine_.memories[binding.memory];
    memory.was_read = true;
    if (binding.version != memory.version) {
      binding.argument = builder_.reshape(memory.content, type_of(*tensor_at(index)));
      binding.version = memory.version;
    }
    return binding.argument;
  }

  Argument read(int64_t index, bool in_list = false) {
    const schema::Value& found = value(index);
    if (found.content_as_Tensor()) return read_tensor(index);
    if (machine_.values.contains(index)) return machine_.values.at(index).argument;
    if (found.content_as_None()) return {};
    if (const auto* integer = found.content_as_Integer()) return {integer->value()};
    if (const auto* real = found.content_as_Real()) return {real->value()};
    if (const auto* flag = found.content_as_Boolean()) return {flag->value()};
    if (const auto* text = found.content_as_Text()) return {flatbuffers::GetString(text->value())};
    if (in_list) fail("it is damaged: a list stands where a single value must");

    Argument::List items;
    if (const auto* reals = found.content_as_Reals()) {
      for (const double item : items_of(reals->items())) items.push_back({item});
    } else if (const auto* flags = found.content_as_Booleans()) {
      for (const int64_t item : items_of(flags->items())) items.push_back({item != 0});
    } else {
      for (const int64_t item : members_of(found)) {
        items.push_back(item == -1 ? Argument() : read_operand(item, true));
      }
    }
    builder_.count_arguments(std::ssize(items));
    return {std::move(items)};
  }

  // The export wrote a fixed number into the instructions, so one that is read was dynamic.
  Argument read_operand(int64_t index, bool in_list = false) {
    if (frozen_inputs_.contains(index)) {
      fail<Refusal>("it takes a dynamic number as an input. Pass that number as a tensor");
    }
    return read(index, in_list);
  }

  static std::vector<int64_t> members_of(const schema::Value& list) {
    if (const auto* sizes = list.content_as_Integers()) return items_of(sizes->values());
    if (const auto* tensors = list.content_as_Tensors()) return items_of(tensors->values());
    return items_of(
        required(list.content_as_OptionalTensors(), "a value of a known kind").values());
  }

  // The last argument is what the kernel returns, which an out-variant also takes before that.
  std::vector<int64_t> take_results(std::vector<int64_t>& operands, bool in_place) {
    if (operands.empty()) fail("it is damaged: a call has no result");
    const auto spread = [&](int64_t index) {
      return value(index).content_as_Tensors() ? members_of(value(index)) : std::vector{index};
    };
    const std::vector<int64_t> results = spread(operands.back());
    operands.pop_back();
    if (in_place || operands.empty()) return results;
    if (spread(operands.back()) == results) {
      operands.pop_back();
    } else if (operands.size() >= results.size() &&
               std::ranges::equal(results, std::span(operands).last(results.size()))) {
      operands.resize(operands.size() - results.size());
    }
    return results;
  }

  void call_kernel(const schema::KernelCall& call) {
    const schema::Kernel& kernel = *item_of(method_.kernels(), call.kernel(), "kernel");
    const std::string name = name_of(kernel.name());
    const std::string target = kernel_target(name, name_of(kernel.overload()));
    const bool in_place = name.ends_with('_') && !name.ends_with("__");
    std::vector<int64_t> operands = items_of(call.arguments());
    std::vector<int64_t> results = take_results(operands, in_place);
    Argument::List arguments;
    for (const int64_t index : operands) arguments.push_back(read_operand(index));
    for (const size_t position : written_arguments(target)) {
      if (position < operands.size()) results.push_back(operands[position]);
    }
    std::vector<ResultType> types;
    for (const int64_t index : results) types.push_back(result_type(index));
    const Argument::List values = builder_.call(target, std::move(arguments), types);

    const bool is_view = name == "executorch_prim::et_view";
    if ((in_place || is_view) && (values.size() != 1 || operands.empty() ||
                                  !tensor_at(operands[0]) || !tensor_at(results[0]))) {
      fail("it is damaged: {} does not have its tensors", name);
    }
    if (in_place) write(operands[0], values[0]);
    if (in_place || is_view) {
      const size_t memory = machine_.values.at(operands[0]).memory;
      machine_.values[results[0]] = {values[0], memory, machine_.memories[memory].version};
      return;
    }
    for (size_t i = 0; i < results.size(); ++i) write(results[i], values[i]);
  }

  // Nothing marks where a delegate's inputs end, but its outputs hold nothing yet. An address that
  // holds a tensor of the same size, as yet unread, makes a value a view of that.
  bool holds_nothing(int64_t index) const {
    const schema::Tensor* tensor = tensor_at(index);
    if (machine_.values.contains(index) || frozen_inputs_.contains(index)) return false;
    if (!tensor) return true;
    if (tensor->data() != 0 || tensor->naming()) return false;
    const std::optional<Address> address = address_of(tensor);
    if (!address || !machine_.at.contains(*address)) return true;
    const Memory& memory = machine_.memories[machine_.at.at(*address)];
    const TracedTensor* held = builder_.type_of(memory.content);
    return memory.was_read || !held ||
           element_count(held->shape) != element_count(type_of(*tensor).shape);
  }

  void call_delegate(const schema::DelegateCall& call) {
    const schema::Delegate& delegate = *item_of(method_.delegates(), call.delegate(), "delegate");
    const std::string backend = name_of(delegate.backend());
    const std::vector<int64_t> indices = items_of(call.arguments());
    builder_.count_arguments(std::ssize(indices));
    builder_.location = fmt::format("partition {}", partitions_++);
    if (backend == kVulkanBackend) {
      call_vulkan(delegate, indices);
    } else if (backend == kXnnpackBackend) {
      call_xnnpack(delegate, indices);
    } else {
      auto outputs = indices.end();
      while (outputs != indices.begin() && (outputs == indices.end() || holds_nothing(outputs[-1])))
        --outputs;
      Argument::List inputs;
      std::vector<ResultType> types;
      for (auto at = indices.begin(); at != outputs; ++at) inputs.push_back(read(*at));
      for (auto at = outputs; at != indices.end(); ++at) types.push_back(result_type(*at));
      for (const Argument& result :
           builder_.call("delegate." + backend, inputs, types, refusal_of_delegate(backend))) {
        write(*outputs++, result);
      }
    }
    builder_.location.clear();
  }

  void call_xnnpack(const schema::Delegate& delegate, const std::vector<int64_t>& indices) {
    std::vector<ResultType> types;
    for (const int64_t index : indices) types.push_back(result_type(index));
    XnnpackPayload payload(file_, delegate, builder_, std::move(types));
    // It is also passed sizes, which it never reads.
    Argument::List inputs;
    auto index = indices.begin();
    for (; inputs.size() < payload.input_count(); ++index)
      inputs.push_back(tensor_at(*index) ? read_tensor(*index) : Argument());
    for (const Argument& result : payload.call(inputs)) write(*index++, result);
  }

  bool has_content(int64_t index) const {
    const schema::Tensor* tensor = tensor_at(index);
    return machine_.values.contains(index) || frozen_inputs_.contains(index) ||
           buffers_.contains(index) || (tensor && (tensor->data() != 0 || tensor->naming()));
  }

  // A view in another shape may have no instruction, and then looks like memory that is reused.
  bool may_be_view(int64_t index) const {
    const std::optional<Address> address = address_of(tensor_at(index));
    if (!address || !machine_.at.contains(*address)) return false;
    const TracedTensor* held =
        builder_.type_of(machine_.memories[machine_.at.at(*address)].content);
    const TracedTensor own = type_of(*tensor_at(index));
    return held && held->dtype == own.dtype && held->shape != own.shape &&
           element_count(held->shape) == element_count(own.shape);
  }

  // `spare` ends a call's arguments: inputs that the payload has dropped, and then the results.
  ResultMatch match_outputs(std::span<const int64_t> spare,
                            const std::vector<ResultType>& outputs) {
    std::vector<ResultMatch> found;
    size_t count = 0;
    while (count < spare.size() && !has_content(spare[spare.size() - count - 1])) ++count;
    for (size_t tried = count;; --tried) {
      std::vector<ResultType> results;
      for (const int64_t index : spare.last(tried)) results.push_back(result_type(index));
      found = joined(found, match_results(outputs, results, builder_));
      if (tried <= outputs.size() || !may_be_view(spare[spare.size() - tried])) break;
    }
    if (found.empty()) {
      // A payload has its own bounds on dynamic sizes, and takes some tensors for numbers.
      if (count > outputs.size()) fail("it is damaged: a Vulkan partition has too few outputs");
      ResultMatch in_order{outputs.size() - count, std::vector<size_t>(count)};
      std::iota(in_order.outputs.begin(), in_order.outputs.end(), in_order.updates);
      return in_order;
    }
    if (found.size() > 1) {
      fail<Refusal>(
          "a Vulkan partition has merged results that are equal, such as y and y.clone(), and the "
          "file does not say which. Return that tensor itself each time, or export the model with "
          "no partitioner");
    }
    return found[0];
  }

  void call_vulkan(const schema::Delegate& delegate, const std::vector<int64_t>& indices) {
    VulkanPayload payload(file_, delegate, builder_);
    const std::vector<ResultType> wanted = payload.input_types();
    const int64_t spare = std::ssize(indices) - std::ssize(wanted);
    if (spare < 0) fail("it is damaged: a Vulkan partition is given too few inputs");
    const ResultMatch match = match_outputs(std::span(indices).last(spare), payload.output_types());
    const int64_t result_count = std::ssize(match.outputs);

    // The payload drops inputs that it came not to need, and the call still passes them.
    std::vector<int64_t> given(indices.begin(), indices.end() - result_count);
    if (given.size() > wanted.size()) given = needed_inputs(given, wanted);
    Argument::List inputs;
    for (const int64_t index : given) inputs.push_back(read_operand(index, true));

    const size_t write_backs = builder_.write_backs();
    const Argument::List results = payload.call(inputs, match);
    if (branch_depth_ > 0 && builder_.write_backs() != write_backs) {
      fail<Refusal>("it writes to a buffer inside a branch");
    }
    auto output = indices.end() - result_count;
    for (const Argument& result : results) {
      const ResultType type = result_type(*output);
      write(*output++, type ? builder_.cast(result, type->dtype) : result);
    }
  }

  // Matches by shape, from the front and from the back. Only if both agree is the match certain.
  std::vector<int64_t> needed_inputs(std::vector<int64_t> given, std::vector<ResultType> wanted) {
    const auto match = [&] {
      std::vector<int64_t> chosen;
      for (const int64_t index : given) {
        if (chosen.size() == wanted.size()) break;
        const ResultType type = result_type(index);
        const ResultType& next = wanted[chosen.size()];
        if (type && next ? type->shape == next->shape : !type && !next) chosen.push_back(index);
      }
      return chosen;
    };
    const std::vector<int64_t> forwards = match();
    std::ranges::reverse(given);
    std::ranges::reverse(wanted);
    const std::vector<int64_t> backwards = match();
    if (forwards.size() != wanted.size() ||
        !std::equal(forwards.begin(), forwards.end(), backwards.rbegin(), backwards.rend())) {
      fail<Refusal>(
          "a Vulkan partition ignores some of its inputs, and the file does not say which. Export "
          "the model with no partitioner, or save it with torch.export.save");
    }
    return forwards;
  }

  // `torch.cond` is a jump over the first branch, which ends with a jump over the second.
  // Gives the position of what follows.
  size_t branch(size_t position, size_t end, const schema::JumpUnless& jump) {
    const auto second = static_cast<size_t>(jump.destination());
    const schema::JumpUnless* skip = second > position + 1 && second <= end
                                         ? instructions_[second - 1]->action_as_JumpUnless()
                                         : nullptr;
    const auto after = static_cast<size_t>(skip ? skip->destination() : 0);
    if (after < second || after > end || !skip) {
      fail<Refusal>("it has a loop, from `map` or `scan`, which is not supported");
    }
    if (++branch_depth_ > limits::kNesting)
      fail("its branches nest more than {} deep", limits::kNesting);
    const Argument condition = read_operand(jump.condition());
    // Each branch ends by moving its results to the same values.
    std::vector<int64_t> targets;
    const auto read_branch = [&](size_t first, size_t last) {
      builder_.count_arguments(std::ssize(machine_.values) / 16);
      const Machine before = machine_;
      const size_t begin = builder_.begin_branch();
      const std::vector<int64_t> moved = run(first, last);
      if (targets.empty()) targets = moved;
      if (moved != targets) fail("it is damaged: its branches give different values");
      Argument::List results;
      for (const int64_t index : targets) results.push_back(read(index, true));
      machine_ = before;
      return builder_.end_branch(begin, std::move(results));
    };
    const Builder::Branch if_true = read_branch(position + 1, second - 1);
    const Builder::Branch if_false = read_branch(second, after);
    --branch_depth_;
    const Argument::List results = builder_.choose(condition, if_true, if_false);
    for (size_t i = 0; i < targets.size(); ++i) write(targets[i], results[i]);
    return after;
  }

  // Gives the values that were moved to.
  std::vector<int64_t> run(size_t position, size_t end) {
    std::vector<int64_t> moved;
    while (position < end) {
      const schema::Instruction& instruction = *instructions_[position];
      if (const auto* jump = instruction.action_as_JumpUnless()) {
        position = branch(position, end, *jump);
        continue;
      }
      ++position;
      if (const auto* kernel = instruction.action_as_KernelCall()) {
        call_kernel(*kernel);
      } else if (const auto* delegate = instruction.action_as_DelegateCall()) {
        call_delegate(*delegate);
      } else if (const auto* move = instruction.action_as_Move()) {
        // The target takes the source's memory, and leaves its own as it is.
        const Argument source = read_operand(move->source(), true);
        machine_.values[move->target()] = {source, machine_.memories.size(), 0};
        machine_.memories.push_back({source});
        moved.push_back(move->target());
      } else {
        required(instruction.action_as_Free(), "an instruction of a known kind");
      }
    }
    return moved;
  }

  File& file_;
  const schema::Method& method_;
  std::vector<const schema::Instruction*> instructions_;
  Builder builder_;
  Machine machine_;
  std::map<Address, Argument> states_;
  std::set<int64_t> frozen_inputs_;
  std::set<int64_t> buffers_;  // and inputs: the values that are written back to
  int partitions_ = 0;
  int branch_depth_ = 0;
};

}  // namespace

SourceProgram read_method(File& file, const schema::Method& method) {
  return MethodReader(file, method).read();
}

}  // namespace pumice::pte
