// A model as its file gives it: ATen calls on named values, which may write in place.
#pragma once

#include <complex>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <unordered_map>
#include <variant>
#include <vector>

#include "ir/graph.h"
#include "pumice/options.h"

namespace pumice {

class Source;
struct SourceGraph;

/// The name of a tensor or a scalar that the graph computes.
struct Reference {
  std::string name;
};

/// An argument that the reader has no form for. Using it is an error.
struct Opaque {
  std::string kind;
};

struct Argument {
  using List = std::vector<Argument>;
  std::variant<std::monostate, bool, int64_t, double, std::complex<double>, std::string, DType,
               Reference, List, std::shared_ptr<const SourceGraph>, Opaque>
      value;

  template <typename T>
  const T* as() const {
    return std::get_if<T>(&value);
  }
};

struct NamedArgument {
  std::string name;
  Argument argument;
  bool positional = true;
};

struct Module {
  std::string path;  // "encoder.layer.3"
  std::string type;  // "torch.nn.modules.conv.Conv2d"
};

struct SourceOp {
  std::string name;
  std::string target;  // "aten.add.Tensor"
  std::vector<NamedArgument> arguments;
  std::vector<std::string> outputs;  // lists are flattened; an absent result has no name
  std::vector<Module> modules;       // outermost first
  std::string location;              // "model.py:12"
  /// Why it cannot run, where the reader already knows.
  std::string refusal;
};

/// What PyTorch saw of a tensor while it traced the example.
struct TracedTensor {
  std::optional<DType> dtype;  // none for one that Pumice lacks
  Extents shape;               // -1 where it depends on data
  Extents strides;
  /// Where those have a -1: the same two, with an arbitrary number for each symbol.
  std::optional<std::pair<Extents, Extents>> stand_in;
};

struct SourceGraph {
  std::vector<std::string> inputs;
  std::vector<int> ops;  // positions in SourceProgram::ops, in order of execution
  std::vector<Argument> outputs;
  std::unordered_map<std::string, TracedTensor> tensors;
};

struct UserInput {
  std::string name;
  TensorType type;
  /// For a Python integer, which is passed as an int64 of rank 0: its value, in symbols.
  std::optional<Expr> number;
};

struct SizeSymbol {
  int64_t min;
  int64_t max;
  int64_t hint;
  /// A size that the export lets be 0. `min` is still 1, which simplifies far better.
  bool may_be_empty = false;
};

/// A tensor of the model that a packed file has only in few bits.
struct CodedWeight {
  std::string name;  // in the module, where the file has it
  WeightFormat format;
  /// With the depth last, so with the tensor's last two axes swapped if `is_transposed`.
  TensorType type;
  bool is_transposed;
  std::vector<StoredArray> planes;
  std::optional<StoredArray> column_scales;
};

/// The options for weights that a file was packed with.
struct PackedWith {
  Weights weights = Weights::Model;
  int group_size = 0;
  std::vector<std::string> exempt_paths;
};

struct SourceProgram {
  std::string name;  // among the models of its file
  /// The files that it was read from. Null for a program that was built in memory.
  std::shared_ptr<const Source> source;
  SourceGraph graph;
  /// The ops of the graph and of those nested in it.
  std::vector<SourceOp> ops;
  /// Parameters, buffers and constants, by the name of the graph input that each feeds.
  std::unordered_map<std::string, StoredArray> payloads;
  /// For the same inputs, the name in the module, as "layers.0.cache", where the file has it.
  std::map<std::string, std::string> payload_names;
  /// The module's other tensors, by its names. One may be tied to a payload, or be unreadable.
  std::map<std::string, std::optional<StoredArray>> unused_payloads;
  /// In place of some payloads, by the same inputs.
  std::map<std::string, CodedWeight> coded_weights;
  PackedWith packed_with;
  std::vector<UserInput> inputs;
  /// For each output of the graph, the input that it is written back to; empty for the user's own.
  std::vector<std::string> output_targets;
  std::vector<SizeSymbol> symbols;
  std::vector<Requirement> requirements;
  /// JSON that describes the nesting of arguments and results, and the values frozen into them.
  std::string calling_convention;
  std::vector<std::string> output_names;  // of the tensors among the user's outputs
  /// The file gives only upper bounds, and does not say which of `symbols` really vary.
  bool sizes_are_bounds = false;
  /// Most calls will have the example's sizes, which are worth shaders of their own.
  bool favours_example = false;
  /// The file asks for its float32 work to be done in half precision.
  bool prefers_half = false;
  /// JSON that describes how the file splits the model between delegates, if its format does.
  std::string delegation;

  Sizes example_sizes() const;
  bool favours(const Sizes& sizes) const { return favours_example && sizes == example_sizes(); }
};

/// For messages: "aten.add.Tensor (node add_3 in encoder.layer.0, model.py:12)".
std::string describe(const SourceOp& op);

/// Adds the names of the values that `argument` refers to.
void collect_references(const Argument& argument, std::set<std::string>& names);

}  // namespace pumice
