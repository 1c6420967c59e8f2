// Language models read their position with `item()`, and then slice tables and caches by it.
#include <algorithm>
#include <map>

#include "frontends/pte/builder.h"

namespace pumice::pte {
namespace {

enum SliceArgument : uint8_t { kSelf, kDim, kStart, kEnd, kStep, kCount };

bool refers_to(const NamedArgument& given, const std::string& name) {
  return given.argument.as<Reference>() && name_in(given.argument) == name;
}

bool is_arithmetic_or_check(const std::string& target) {
  return target.starts_with("_operator.") || target.starts_with("torch.sym_") ||
         target.starts_with("aten.sym_constrain_range") || target == "aten._assert_scalar.default";
}

bool takes_tensor_for_number(const std::string& target) {
  return target.starts_with("llama.") || target == "et_vk.apply_rotary_emb_hf.default" ||
         target == "aten.scalar_tensor.default";
}

class PositionRewriter {
 public:
  explicit PositionRewriter(SourceProgram& program) : program_(program) {
    for (const int position : program.graph.ops) {
      SourceOp& op = program.ops[position];
      std::set<std::string> names;
      for (const NamedArgument& given : op.arguments) collect_references(given.argument, names);
      for (const std::string& name : names) readers_[name].push_back(&op);
      for (const std::string& name : op.outputs) writers_[name] = &op;
    }
  }

  void run() {
    for (const int position : program_.graph.ops) {
      SourceOp& op = program_.ops[position];
      if (op.target != "aten._local_scalar_dense.default" &&
          op.target != "et_vk.select_as_symint.default") {
        continue;
      }
      const auto* source =
          op.arguments.empty() ? nullptr : op.arguments[0].argument.as<Reference>();
      const auto type = program_.graph.tensors.find(source ? source->name : "");
      if (type == program_.graph.tensors.end() ||
          is_floating(type->second.dtype.value_or(DType::Float32)))
        continue;
      // The sizes that follow from it are recorded as upper bounds.
      program_.sizes_are_bounds |= !rewrite(op);
    }
  }

 private:
  // For x[start : start + length].
  std::optional<Argument> length_of_slice(const SourceOp& op) const {
    if (op.target != "aten.slice_copy.Tensor" || op.arguments.size() != kCount) return std::nullopt;
    const Argument& start = op.arguments[kStart].argument;
    const Argument& end = op.arguments[kEnd].argument;
    const auto* step = op.arguments[kStep].argument.as<int64_t>();
    if (!step || *step != 1 || !start.as<Reference>() || !end.as<Reference>() ||
        !writers_.contains(name_in(end))) {
      return std::nullopt;
    }
    const SourceOp& sum = *writers_.at(name_in(end));
    if (sum.target != "_operator.add" || sum.arguments.size() != 2) return std::nullopt;
    if (refers_to(sum.arguments[0], name_in(start))) return sum.arguments[1].argument;
    if (refers_to(sum.arguments[1], name_in(start))) return sum.arguments[0].argument;
    return std::nullopt;
  }

  // Either every use of the number can take a tensor, or nothing changes.
  bool rewrite(SourceOp& item) {
    std::set<std::string> derived(item.outputs.begin(), item.outputs.end());
    std::map<SourceOp*, Argument> slices;
    for (std::vector<std::string> pending = item.outputs; !pending.empty();) {
      const std::vector<SourceOp*>& readers = readers_[pending.back()];
      pending.pop_back();
      for (SourceOp* reader : readers) {
        if (is_arithmetic_or_check(reader->target)) {
          for (const std::string& name : reader->outputs) {
            if (derived.insert(name).second) pending.push_back(name);
          }
        } else if (const std::optional<Argument> length = length_of_slice(*reader)) {
          slices[reader] = *length;
        } else if (!takes_tensor_for_number(reader->target)) {
          return false;
        }
      }
    }
    for (const auto& [slice, length] : slices) {
      if (length.as<Reference>() && derived.contains(name_in(length))) return false;
    }
    item.target = "executorch.position.default";
    for (const auto& [slice, length] : slices) {
      slice->target = "executorch.slice_at_position.default";
      slice->arguments[kEnd].argument = length;
      slice->arguments.pop_back();
    }
    return true;
  }

  SourceProgram& program_;
  std::map<std::string, std::vector<SourceOp*>> readers_;
  std::map<std::string, const SourceOp*> writers_;
};

}  // namespace

void keep_positions_on_device(SourceProgram& program) { PositionRewriter(program).run(); }

}  // namespace pumice::pte
