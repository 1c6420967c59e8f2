// What `lower` works with. Ops that hold graphs are in control_flow.cpp and sequences.cpp.
#pragma once

#include <map>

#include "ops/aliases.h"
#include "ops/batching.h"
#include "ops/lower.h"
#include "ops/table.h"

namespace pumice::ops {

using Slot = std::variant<Aliases::Handle, Scalar>;

/// The named values of one source graph.
struct Scope {
  const SourceGraph& graph;
  std::unordered_map<std::string, Slot> slots;

  const TracedTensor* traced(const std::string& name) const {
    const auto found = graph.tensors.find(name);
    return found == graph.tensors.end() ? nullptr : &found->second;
  }
  bool is_complex(const std::string& name) const {
    return traced(name) && traced(name)->dtype && pumice::is_complex(*traced(name)->dtype);
  }
  const Slot& slot(const std::string& name) const {
    if (!slots.contains(name)) fail("the value {} is used before it is defined", name);
    return slots.at(name);
  }
};

/// The argument at `position` of an op that holds graphs.
const Bound::List& list_at(const std::vector<Bound>& arguments, size_t position);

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

  /// A graph of its own, for a loop to repeat or for a batch to run.
  struct Body {
    std::shared_ptr<const Graph> graph;
    Values operands;  // the values here of its inputs, but for a key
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
  Results results_of(const SourceOp& op, const Definition& definition, std::vector<Bound> arguments,
                     const Scope& scope);
  void lower_op(const SourceOp& op, const std::vector<Bound>& arguments, Scope& scope);
  void stand_in(int position, const std::vector<Bound>& arguments, std::string reason,
                Scope& scope);
  Graph& graph() { return result_.graph; }

  void inline_wrapper(const SourceOp& op, Scope& outer);
  Returned call_graph(const SourceOp& op, size_t position, const Bound::List& operands);
  void set_results(const SourceOp& op, const Values& results, Scope& scope);
  void lower_branches(const SourceOp& op, const std::vector<Bound>& arguments, Scope& scope);
  Values call_pure_graph(const SourceOp& op, size_t position, const Bound::List& operands);
  /// The first `varying` operands become inputs, and so do those of the others that have to.
  /// `outputs` is given the body's lowerer, and the operands as they are there.
  Body lower_body(Bound::List operands, size_t varying,
                  const std::function<Values(Lowerer&, Bound::List)>& outputs);
  Values repeat_body(const Body& body, Value condition, int carried, int sliced);
  void lower_loop(const SourceOp& op, const std::vector<Bound>& arguments, Scope& scope);
  Values scan_slices(const SourceOp& op, const Bound::List& carried, const Bound::List& sliced,
                     const Bound::List& others);
  void lower_scan(const SourceOp& op, const std::vector<Bound>& arguments, Scope& scope);
  void lower_map(const SourceOp& op, const std::vector<Bound>& arguments, Scope& scope);
  void lower_associative_scan(const SourceOp& op, const std::vector<Bound>& arguments,
                              Scope& scope);
  void lower_vmap_step(const SourceOp& op, const std::vector<Bound>& arguments, Scope& scope);
  /// False if `op` is none of the above.
  bool lower_control_flow(const SourceOp& op, const std::vector<Bound>& arguments, Scope& scope);

  const SourceProgram& program_;
  Lowered result_;
  Aliases aliases_;
  Scope scope_;
  std::vector<Aliases::Handle> inputs_;
  std::vector<Aliases::Handle> states_;
  std::multimap<Blob::Place, std::pair<StoredArray, Aliases::Handle>> payloads_;
  std::map<int, std::string> failures_;
  /// The calls of `torch.vmap` that are open, outermost first.
  std::vector<Batcher> batches_;
  /// The results of ops that failed, which for all we know are views, with the op of each.
  std::map<Aliases::Handle, int> possible_views_;
};

}  // namespace pumice::ops
