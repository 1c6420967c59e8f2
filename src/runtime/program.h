#pragma once

#include "frontends/source.h"
#include "runtime/form.h"
#include "runtime/named_tensors.h"
#include "runtime/shared_payloads.h"

namespace pumice {

class Instance;

/// A position among a program's methods.
using MethodId = size_t;

/// The ways in which one method has been compiled.
struct Method {
  /// As it was first compiled, for what no adjustment changes: its ops, inputs and options.
  std::shared_ptr<const Executable> given;
  /// What runs at the example's sizes, and at any others that it fits.
  std::shared_ptr<Form> usual;
  /// For the last sizes at which some kernels of `usual` were rejected: those of `plainer_ops`.
  std::shared_ptr<Form> plainer;
  std::set<int> plainer_ops;
  /// Kernels are simplified on the promise that no size is 0, so such a call runs on the CPU.
  std::shared_ptr<Form> for_empty_sizes;
};

/// The methods of a model, with their weights and pipelines. Any thread may use it. A step that
/// replaces a form does nothing if another thread has replaced that one already.
class Program {
 public:
  /// `profile` is that of `adapter`, or within it. Neither is there for the CPU.
  Program(std::string name, Options options, const vulkan::Adapter* adapter,
          std::optional<DeviceProfile> profile);

  /// It shares the parameters and buffers that earlier methods have under the same names. If it
  /// writes to one that they only read, they are compiled again. `weights` stand in for those of
  /// its file. All or nothing.
  MethodId add(SourceProgram program, const NamedWeights& weights = {});
  /// Adds it from the files of the earlier ones, unless it is there.
  MethodId find_or_read(const std::string& name);

  /// By the names in one method, for all that share them, those added later too. All or nothing.
  void set_weights(MethodId id, const NamedWeights& weights);
  /// The same, by the arrays that the methods were added with. Those are not read again.
  void set_weights(const Replacements& of_originals);
  /// All that have been given so far, each under the first method that has it.
  std::vector<NamedWeights> given_weights() const;

  void add_instance(const std::shared_ptr<Instance>& instance);
  std::vector<std::shared_ptr<Instance>> instances() const;

  /// It grows whenever `methods` changes.
  uint64_t version() const { return version_; }
  std::vector<Method> methods() const;

  /// After `form` rejected kernels. What fails only at other sizes than the example's is demoted
  /// only for those.
  void demote(MethodId id, const Form& form, const KernelsRejected& rejected, const Sizes& sizes);
  /// `usual` gets these source ops in float32. Says whether it was this call that did it.
  bool promote(MethodId id, const Form& usual, std::set<int> float32_ops);
  /// `usual` stores these inputs as they are given.
  void unround_inputs(MethodId id, const Form& usual, std::set<int> positions);
  void prepare_for_empty_sizes(MethodId id);

  const Options& options() const { return options_; }
  const std::string& name() const { return name_; }
  const vulkan::Adapter* adapter() const { return adapter_; }
  /// This process is a fork, made while another thread was changing it.
  bool is_abandoned() const { return turns_.is_abandoned(); }

 private:
  MethodId add_in_turn(SourceProgram program, const NamedWeights& weights);
  void replace_in_turn(const Replacements& of_originals);
  std::shared_ptr<Form> compile_beside(const std::vector<Method>& methods, SourceProgram program,
                                       const Adjustments* earlier,
                                       const std::vector<StoredArray>& written) const;
  std::shared_ptr<Form> load(Executable executable, const Placed& placed) const;
  Placed placed_beside(MethodId id) const;
  void replace_usual(MethodId id, std::shared_ptr<Form> form);

  const std::string name_;
  const Options options_;
  const vulkan::Adapter* const adapter_;
  const std::shared_ptr<vulkan::Device> borrowed_;  // which owns the adapter
  const std::optional<DeviceProfile> profile_;
  const TunedTiles tuned_;
  const std::shared_ptr<Loader> loader_ = std::make_shared<Loader>();

  mutable Turns turns_;
  std::atomic<uint64_t> version_ = 0;
  std::vector<Method> methods_;
  std::vector<StoredArray> written_;  // by any method
  std::vector<Rivals> rivals_;
  /// The payloads of each method as the file has them, and what stands in for any of those.
  std::vector<SourceProgram> originals_;
  Replacements given_;
  std::vector<std::weak_ptr<Instance>> instances_;
};

}  // namespace pumice
