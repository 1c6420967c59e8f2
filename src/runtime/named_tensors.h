// A model's weights and state, under the names that they have in its module.
#pragma once

#include "compiler/replace_weights.h"

namespace pumice {

using NamedArrays = std::map<std::string, Array>;
using NamedWeights = std::map<std::string, StoredArray>;

/// Whether the caller's memory is copied, or is kept and never written to again.
enum class Holding : uint8_t { Copy, Borrow };

/// In the same memory, with an identity of its own.
StoredArray as_weight(const Array& array);
/// Each of `arrays` as such a weight.
NamedWeights as_weights(const NamedArrays& arrays, Holding holding);

/// The named payloads that are not state in this method.
std::vector<TensorInfo> describe_weights(const Executable& executable);
/// The initial value of each of the method's states.
NamedWeights states_by_name(const Executable& executable);
std::vector<TensorInfo> describe_states(const Executable& executable);

/// `value` in the dtype of `outline`. Fails unless the shapes are equal, and the dtypes are equal
/// or both floating, with no value lost.
Array fitted(const std::string& name, const Array& value, const StoredArray& outline);

/// All the module's tensors that can be read, used or not.
NamedWeights named_payloads(const SourceProgram& program);
/// What `weights` replace in `program`. Fails if one does not fit, or is not there.
Replacements find_replacements(const SourceProgram& program, const NamedWeights& weights);

bool have_same_values(const StoredArray& a, const StoredArray& b);
/// Whether it overlaps another payload, as a view of a larger buffer does.
bool is_entangled(const SourceProgram& program, const StoredArray& array);

}  // namespace pumice
