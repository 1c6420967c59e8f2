#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "ops/aliases.h"
#include "ops/call.h"

namespace pumice::ops {

/// What a lowering returns: tensors, flattened, or one number. Complex ones are pairs.
struct Results {
  Results() = default;
  Results(Value tensor) : tensors{tensor} {}
  Results(Values tensors) : tensors(std::move(tensors)) {}
  Results(Value source, Lens lens) : tensors{lens.forward(source)}, lens(std::move(lens)) {}
  Results(Scalar number) : number(std::move(number)) {}

  Values tensors;
  std::optional<Scalar> number;
  /// If the one tensor has the memory of the first argument, and is no view of it.
  std::optional<Lens> lens;
};

using Lowering = std::function<Results(const Call&)>;

/// Whether results share memory with an argument, so that writes show in both.
enum class Aliasing : uint8_t {
  Never,
  Always,          // with the first argument, if only views lead from it to the result
  IfStridesAllow,  // the same, if PyTorch needed no copy either
  WithList,        // as `Always`, each result with its own item of a list of tensors
};

struct Parameter {
  std::string name;
  std::optional<Bound> fallback;
};

struct Definition {
  std::vector<Parameter> parameters;
  Lowering lower;
  Aliasing aliasing;
  /// For a call with a complex argument or result, if it takes such.
  Lowering on_complex;
};

/// Every operator that is supported. In-place twins (`add_`) follow from the plain ones.
class Table {
 public:
  static const Table& instance();

  /// `overloads` are separated by spaces; "aten." and ".default" may be left out, and a leading
  /// ':' marks a name that is complete. `schema` lists the arguments in PyTorch's order, with
  /// their defaults: "self dim=0 keepdim=False dtype=None mode='constant' stride=[]".
  void define(std::string_view overloads, std::string_view schema, const Lowering& lower,
              Aliasing aliasing = Aliasing::Never);

  /// The same, for a lowering that takes both real and complex tensors.
  void define_complex(std::string_view overloads, std::string_view schema, const Lowering& lower,
                      Aliasing aliasing = Aliasing::Never);
  /// Gives operators that are already defined a lowering for complex calls, from what they have.
  void extend_to_complex(std::string_view overloads,
                         const std::function<Results(const Call&, const Definition&)>& lower);

  /// For each view that is already defined, its twin that copies: `permute_copy` for `permute`.
  void define_copies(std::string_view overloads);

  const Definition* find(const std::string& target) const;
  const std::map<std::string, Definition>& definitions() const { return definitions_; }

 private:
  std::map<std::string, Definition> definitions_;
};

/// Lowers another operator. `overload` is written as for `Table::define`.
Values invoke(Graph& graph, std::string_view overload, const std::vector<Bound>& positional);

/// For "aten.add_.Tensor", "aten.add.Tensor"; nothing for an op that does not write in place.
std::optional<std::string> out_of_place_twin(const std::string& target);

// One family per file.
void define_activations(Table& table);
void define_assertions(Table& table);
void define_attention(Table& table);
void define_bessel(Table& table);
void define_bits(Table& table);
void define_complex_functions(Table& table);
void define_complex_numbers(Table& table);
void define_convolutions(Table& table);
void define_creation(Table& table);
void define_cuda(Table& table);
void define_decompositions(Table& table);
void define_detection(Table& table);
void define_einsum(Table& table);
void define_elementwise(Table& table);
void define_fourier(Table& table);
void define_ggml_blocks(Table& table);
void define_gradients(Table& table);
void define_histograms(Table& table);
void define_indexing(Table& table);
void define_joining(Table& table);
void define_linear(Table& table);
void define_losses(Table& table);
void define_normalization(Table& table);
void define_norms(Table& table);
void define_padding(Table& table);
void define_polynomials(Table& table);
void define_pooling(Table& table);
void define_random(Table& table);
void define_rearrangement(Table& table);
void define_recurrent(Table& table);
void define_reductions(Table& table);
void define_resample(Table& table);
void define_scalars(Table& table);
void define_scans(Table& table);
void define_selection(Table& table);
void define_solving(Table& table);
void define_sorting(Table& table);
void define_special(Table& table);
void define_spectrograms(Table& table);
void define_unique(Table& table);
void define_views(Table& table);

}  // namespace pumice::ops
