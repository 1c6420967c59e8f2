#pragma once

#include "frontends/pte/file.h"
#include "ir/source.h"

namespace pumice::pte {

/// A method's kernels and its Vulkan and XNNPACK partitions as one graph. Throws Refusal.
SourceProgram read_method(File& file, const schema::Method& method);

/// JSON that says how a method is split between delegates. docs/json.md has its schema.
std::string describe_delegation(File& file, const schema::Method& method);

/// How a method's arguments and results nest.
class Signature {
 public:
  explicit Signature(const schema::Method& method);

  /// A .pte keeps no names but those of keyword arguments and dictionary keys.
  std::string input_name(size_t position) const;
  /// Outputs before the results give back inputs that were written.
  size_t result_count() const { return result_paths_.size(); }
  /// Sets the calling convention and output names. Inputs that are not references were frozen.
  void describe(const Argument::List& inputs, const Argument::List& results,
                SourceProgram& program) const;

 private:
  std::string arguments_;
  std::string results_;
  std::vector<std::string> input_paths_;
  std::vector<std::string> result_paths_;
};

}  // namespace pumice::pte
