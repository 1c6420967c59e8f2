// What `lower` works with. Ops that hold graphs are in control_flow.cpp.
#pragma once

#include <map>

#include "ops/aliases.h"
#include "ops/lower.h"
#include "ops/table.h"

namespace pumice::ops {

using Slot = std::variant<Aliases::Handle, Scalar>;

/// The named values of one source graph.
struct Scope {
  const SourceGraph& graph;
  std::unordered_map<std::string, Slot> slots;
  bool autocast = false;

  const TracedTensor* traced(const std::string& name) const {
    const auto found = graph.tensors.find(name);
    return found == graph.tensors.end() ? nullptr : &found->second;
  }
  const Slot& slot(const std::string& name) const {
    if (!slots.contains(name)) fail("the value {} is used before it is defined", name);
    return slots.at(name);
  }
};

class Lowerer {
 public:
  /// The payloads that are `written` become state, with any that share their memory.
  Lowerer(const SourceProgram& program, const std::vector<StoredArray>& written);
  void run();
  std::vector<StoredArray> written_payloads() const;
  Lowered finish() &&;

 private:
  using GraphPointer = std::shared_ptr<const SourceGraph>;
  struct Returned {
    Values results;
    std::map<size_t, Value> written;  // the new values of operands, by position
  };

  explicit Lowerer(const SourceProgram& program);
  void bind_payloads(const std::vector<StoredArray>& written);
  Aliases::Handle add_state(const StoredArray& initial);
  Aliases::Handle bind_payload(const StoredArray& array, bool is_state);
  void write_back_mutations();
  Value tensor_of(const Bound& value);
  static Aliases::Handle handle_of(const Argument& argument, const Scope& scope);
  static Aliases::Handle listed_handle(const SourceOp& op, size_t position, const Scope& scope);
  Bound resolve(const Argument& argument, const Scope& scope);
  void run(Scope& scope);
  Call bind(const SourceOp& op, const Definition& definition, const std::vector<Bound>& values);
  void lower_op(const SourceOp& op, std::vector<Bound> arguments, Scope& scope);
  void stand_in(int position, const std::vector<Bound>& arguments, std::string reason,
                Scope& scope);
  Graph& graph() { return result_.graph; }

  void inline_wrapper(const SourceOp& op, Scope& outer);
  Returned call_graph(const SourceOp& op, size_t position, const Bound::List& operands);
  void set_results(const SourceOp& op, const Values& results, Scope& scope);
  void lower_branches(const SourceOp& op, const std::vector<Bound>& arguments, Scope& scope);
  void lower_loop(const SourceOp& op, const std::vector<Bound>& arguments, Scope& scope);

  const SourceProgram& program_;
  const Sizes example_;
  Lowered result_;
  Aliases aliases_;
  Scope scope_;
  std::vector<Aliases::Handle> inputs_;
  std::vector<Aliases::Handle> states_;
  std::multimap<Blob::Place, std::pair<StoredArray, Aliases::Handle>> payloads_;
  std::map<int, std::string> failures_;
  /// The results of ops that failed, which for all we know are views, with the op of each.
  std::map<Aliases::Handle, int> possible_views_;
};

}  // namespace pumice::ops
