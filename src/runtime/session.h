#pragma once

#include "runtime/instance.h"
#include "runtime/promotion.h"

namespace pumice {

/// One method of one instance, which is what users and tools call. It checks each call, and finds a
/// form that can make it. Its copies are the same session.
class Session {
 public:
  /// The method that `options` name, on the device that they choose. `weights` stand in for those
  /// of its file.
  Session(const Source& source, const Options& options, const NamedWeights& weights = {});
  /// The same, on an adapter that has been chosen. Null for the CPU.
  Session(const Source& source, const Options& options, const vulkan::Adapter* adapter,
          const NamedWeights& weights = {});
  /// The first method of a new program. `profile` is that of `adapter`, or within it.
  Session(std::string name, SourceProgram program, const Options& options,
          const vulkan::Adapter* adapter, std::optional<DeviceProfile> profile,
          const NamedWeights& weights = {});

  /// The same method of a new instance, whose state starts from the saved values.
  Session instance() const;
  /// Another method of this instance, from the same files.
  Session method(const std::string& name) const;
  /// The names of all that those hold.
  std::vector<std::string> methods() const;
  /// Adds a method that is given.
  Session add_method(SourceProgram program) const;

  /// Inputs that the model writes in place are updated, as in PyTorch. A call that is refused or
  /// interrupted changes neither them nor the state.
  std::vector<Tensor> run(std::span<const Array> inputs,
                          const Instrumentation& instrumentation = {},
                          const Inspector& inspect = {},
                          const Delivery<std::vector<Tensor>>& deliver = {});
  /// The same, with inputs and results that may lie on the GPU. Results that are delivered may get
  /// their elements only with the commit.
  DeviceArrays run_resident(ResidentCall::Request request,
                            const Delivery<DeviceArrays>& deliver = {});
  /// A copy on the model's device.
  std::shared_ptr<const DeviceArray> to_device(const Array& array);
  /// The same, but its first axis has `rows`, of which those past the array's are uninitialised.
  std::shared_ptr<const DeviceArray> with_room(const DeviceArray& array, int64_t rows);
  /// Whether calls change anything: state, inputs, or the next random numbers.
  bool has_effects() const {
    return executable().lowered->written.size() + executable().lowered->mutated_inputs.size() > 0 ||
           executable().lowered->draws();
  }
  /// For all the instance's methods. Also opens the device again, if it was lost.
  void reset();
  /// Of the instance's random numbers, whose sequence `reseed` and `reset` start again.
  uint64_t seed() const { return instance_->seed; }
  void reseed(uint64_t seed);
  /// In place of the observer before it.
  void observe(const Observer& observer);
  /// This method's states, in its order. From within a call they are as before it.
  std::vector<Array> states() const;
  /// The same, by name, or only one of them. They are copies.
  NamedArrays named_states(const std::optional<std::string>& only = {}) const;
  /// Any of those. All or nothing.
  void set_states(const NamedArrays& values);
  /// By this method's names, for all instances and for the methods that share them. All or nothing.
  void set_weights(const NamedWeights& weights);
  /// The same, by the arrays that the methods were added with.
  void set_weights(const Replacements& of_originals);
  /// This method's, which `set_weights` can replace.
  std::vector<TensorInfo> weights() const { return describe_weights(*usual_executable()); }

  /// All that a copy of the instance needs.
  struct Saved {
    Source source;
    std::vector<std::string> methods;   // in the order in which they were added
    std::vector<Array> states;          // of each method in turn, each only once
    std::vector<NamedWeights> weights;  // that stand in for the file's, for each method
  };
  Saved save(bool with_states) const;
  /// From the row-major bytes of `Saved::states`, once its `methods` have been added.
  void restore(std::span<const std::string_view> states, int format_version,
               const std::vector<std::string>& methods);

  /// As it was first compiled, for what no adjustment changes: the program, its inputs and options.
  const Executable& executable() const { return *given_; }
  bool is_stranded() const { return instance_->is_stranded(); }
  /// What runs at the example's sizes, and at any others that it fits.
  std::shared_ptr<const Executable> usual_executable() const;
  /// The tiles that one of its executables, or the body of a loop in one, runs with at `sizes`.
  std::vector<Tile> tiles_of(const Executable& part, const Sizes& sizes) const;
  /// For tools, between calls: what made the last call, and its part on the GPU, if any.
  const Executable& latest_executable() const;
  const GpuRunner* gpu() const { return use().latest ? use().latest->gpu() : nullptr; }

 private:
  using Turn = Instance::Turn;

  Session(std::shared_ptr<Instance> instance, MethodId method);
  Instance::Use& use() const { return instance_->methods()[method_]; }
  void prepare();
  std::vector<Tensor> call(std::span<const Array> inputs, const Instrumentation& instrumentation,
                           const Inspector& inspect, ResidentCall* resident,
                           const Delivery<std::vector<Tensor>>& deliver);
  void until_it_fits(const Sizes& sizes, const Residence& residence, Promotion& promotion,
                     const std::function<void(Runner&)>& attempt);
  const std::shared_ptr<ResultPool>& result_pool();
  void start_over(const std::vector<StoredArray>& initial, const std::vector<Array>& values);
  void note_conversions(std::span<const Array> inputs);

  std::shared_ptr<Instance> instance_;
  MethodId method_;
  std::shared_ptr<const Executable> given_;
};

}  // namespace pumice
