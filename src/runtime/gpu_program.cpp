#include "runtime/gpu_program.h"

#include <algorithm>

#include "backends/cpu/blocks.h"
#include "backends/vulkan/disk_cache.h"
#include "base/progress.h"
#include "base/threads.h"
#include "compiler/passes/half_precision.h"
#include "kernels/glsl/shader.h"

namespace pumice {

GpuProgram::GpuProgram(const Blueprint& blueprint, std::shared_ptr<vulkan::Device> device)
    : blueprint_(blueprint),
      compilation_(blueprint.compilation()),
      schedule_(compilation_->schedule),
      arenas_(std::move(device), schedule_) {}

std::vector<BufferId> GpuProgram::buffers_in(Arena arena) const {
  std::vector<BufferId> ids;
  for (BufferId id = 0; id < std::ssize(schedule_.buffers); ++id) {
    if (schedule_.buffers[id].arena == arena) ids.push_back(id);
  }
  return ids;
}

void GpuProgram::take_states(std::vector<Array>& states) const {
  arenas_.upload(buffers_in(Arena::State), [&](BufferId id, std::byte* out) {
    const Buffer& buffer = schedule_.buffers[id];
    Array& state = states[compilation_->graph[buffer.node].as<prim::State>()->position];
    cpu::convert_into(std::exchange(state, {}), buffer.type.dtype, out);
  });
}

void GpuProgram::read_states(std::vector<Array>& states) const {
  for (const BufferId id : buffers_in(Arena::State)) {
    const Buffer& buffer = schedule_.buffers[id];
    const Node& node = compilation_->graph[buffer.node];
    states[node.as<prim::State>()->position] =
        cpu::dense(read(id, {Arena::State, 0, buffer.offset}, {}), node.type.dtype);
  }
}

Array GpuProgram::read(BufferId buffer, const Range& range, const Sizes& sizes) const {
  const TensorType& type = schedule_.buffers[buffer].type;
  Array array = Array::allocate(type.dtype, evaluate(type.shape, sizes));
  array.strides = evaluate(type.strides(), sizes);
  arenas_.download(
      {range.arena, range.allocation, range.offset, static_cast<int64_t>(array.nbytes())},
      array.data);
  return array;
}

std::map<std::string, Error> GpuProgram::compile(const std::vector<Shader>& shaders) {
  std::vector<const Shader*> fresh;
  std::set<std::string_view> seen;
  for (const Shader& shader : shaders) {
    // An interrupted compilation leaves empty entries.
    if (!pipelines_[shader.source] && seen.insert(shader.source).second) fresh.push_back(&shader);
  }
  Progress progress("compiling kernels", std::ssize(fresh));
  std::vector<std::string> errors(fresh.size());
  std::atomic<bool> cache_grew = false;
  parallel_for(std::ssize(fresh), 1, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      try {
        auto pipeline = std::make_shared<vulkan::Pipeline>(arenas_.device(), *fresh[i]);
        if (!pipeline->was_cached) cache_grew = true;
        pipelines_.at(fresh[i]->source) = std::move(pipeline);
      } catch (const Error& error) {
        errors[i] = error.what();
      }
      progress.advance();
    }
  });
  if (cache_grew) vulkan::trim_shader_cache();
  std::map<std::string, Error> failures;
  for (size_t i = 0; i < fresh.size(); ++i) {
    if (errors[i].empty()) continue;
    failures.emplace(fresh[i]->source, errors[i]);
    pipelines_.erase(fresh[i]->source);
  }
  return failures;
}

std::vector<vulkan::Variant> GpuProgram::variants_for(const std::vector<Tile>& tiles,
                                                      const Running& running) {
  std::vector<Shader> shaders;
  std::vector<Rejection> rejections;
  for (const auto& [i, is_wide] : running) {
    try {
      shaders.push_back(generate_shader(schedule_.kernels[i], tiles[i], schedule_.buffers,
                                        blueprint_.profile(), is_wide));
    } catch (const Error& error) {
      rejections.emplace_back(schedule_.kernels[i].ops, error);
    }
  }
  if (!rejections.empty()) throw KernelsRejected(std::move(rejections));
  const auto failures = compile(shaders);
  std::vector<vulkan::Variant> variants(tiles.size());
  for (size_t position = 0; position < running.size(); ++position) {
    const int i = running[position].first;
    const std::string& source = shaders[position].source;
    if (failures.contains(source)) {
      rejections.emplace_back(schedule_.kernels[i].ops, failures.at(source));
    } else {
      variants[i] = {tiles[i], pipelines_.at(source)};
    }
  }
  if (!rejections.empty()) throw KernelsRejected(std::move(rejections));
  return variants;
}

// False if that rounds a float32 which is beyond the range of half precision.
bool GpuProgram::write_stored(BufferId buffer, const Array& value, std::byte* out) const {
  const DType stored = schedule_.buffers[buffer].type.dtype;
  if (value.dtype == DType::Float32 && stored == DType::Float16)
    return cpu::round_to_half(value, out);
  cpu::convert_into(value, stored, out);
  return true;
}

void GpuProgram::upload_weights() const {
  const Graph& graph = compilation_->graph;
  const passes::Settings& storage = blueprint_.storage();
  std::vector<NodeId> too_large;
  cpu::SlicedWeights sliced;
  arenas_.upload(buffers_in(Arena::Weights), [&](BufferId id, std::byte* out) {
    const NodeId node = schedule_.buffers[id].node;
    const Array value = cpu::evaluate_constant(graph, node, &sliced);
    const bool holds_lines = storage.half_precision && storage.weight_bits != 0 &&
                             value.dtype == DType::BFloat16 && value.rank() == 3 &&
                             value.shape[2] == 2;
    if (!write_stored(id, value, out) ||
        (holds_lines && passes::largest_low_bit_weight(value, storage) > passes::kLargestHalf))
      too_large.push_back(node);
  });
  if (too_large.empty()) return;
  if (std::set<int> ops = passes::products_that_round(graph, too_large); !ops.empty())
    throw HalfOverflow(std::move(ops));
}

vulkan::Recording& GpuProgram::recording_for(const Sizes& sizes,
                                             const Instrumentation& instrumentation) {
  constexpr size_t kMostRecordings = 32;
  const auto known = std::ranges::find_if(recordings_, [&](const Cached& cached) {
    return cached.sizes == sizes && cached.instrumentation == instrumentation;
  });
  if (known != recordings_.end()) {
    recordings_.splice(recordings_.begin(), recordings_, known);
    return *known->recording;
  }

  MemoryPlan plan = plan_memory(schedule_, blueprint_.profile(), sizes, instrumentation.keep_all);
  std::pair<Sizes, Running> key{blueprint_.bucket_of(sizes), {}};
  auto& [bucket, running] = key;
  for (const std::vector<Dispatch>& dispatches : plan.stages) {
    for (const Dispatch& dispatch : dispatches)
      running.emplace_back(dispatch.kernel, dispatch.is_wide);
  }
  if (!variants_.contains(key))
    variants_.emplace(key, variants_for(blueprint_.tiles_for(bucket), running));
  const auto variants = instrumentation.tiles.empty()
                            ? variants_.at(key)
                            : variants_for(instrumentation.tiles, running);
  // Only now, so that a compilation whose kernels are rejected never packs its weights.
  if (!has_weights_) upload_weights();
  has_weights_ = true;

  std::list<Cached> earlier = std::exchange(recordings_, {});
  if (!arenas_.reserve(plan.activation_bytes, vulkan::Staging(schedule_, plan).bytes))
    recordings_ = std::move(earlier);
  if (recordings_.size() == kMostRecordings) recordings_.pop_back();
  const vulkan::Recording::Request request{
      schedule_,
      blueprint_.profile(),
      variants,
      sizes,
      instrumentation.timing,
      find_resident_buffers(blueprint_, instrumentation.residence)};
  recordings_.push_front({sizes, instrumentation,
                          std::make_unique<vulkan::Recording>(arenas_, std::move(plan), request)});
  return *recordings_.front().recording;
}

void GpuProgram::check_faults(const vulkan::Recording& recording, int stage) const {
  std::vector<std::pair<const Kernel*, FaultRecord>> faults;
  for (const Dispatch& dispatch : recording.plan().stages[stage]) {
    const Kernel& kernel = schedule_.kernels[dispatch.kernel];
    if (!kernel.fault_buffer) continue;
    const FaultRecord record = arenas_.fault_in(*kernel.fault_buffer);
    if (record.bad_index_id != 0 || record.store_overflowed != 0 || record.operand_overflowed != 0)
      faults.emplace_back(&kernel, record);
  }
  if (faults.empty()) return;

  // An overflow comes first, since it may be what made an index bad.
  std::vector<NodeId> too_large;
  std::set<int> products;
  for (const auto& [kernel, record] : faults) {
    for (const Store& store : kernel->stores) {
      if (store.is_watched && record.store_overflowed != 0)
        too_large.push_back(schedule_.buffers[store.buffer].node);
    }
    if (record.operand_overflowed != 0 && !kernel->watched_operands.empty()) {
      const std::vector<int>& ops = compilation_->graph[kernel->anchor].origin.ops;
      products.insert(ops.begin(), ops.end());
    }
  }
  products.merge(passes::products_that_round(compilation_->graph, too_large));
  if (!products.empty()) throw HalfOverflow(std::move(products));

  const auto& [kernel, record] = faults.front();
  const auto id = static_cast<size_t>(record.bad_index_id) - 1;
  if (id >= kernel->scalars.size() || kernel->scalars[id].kind != Scalar::Kind::Checked) {
    fail<DeviceError>("the device reported a fault that the kernel of {} cannot have",
                      describe_ops(blueprint_.program(), kernel->ops));
  }
  fail("{}: index {} is out of range for a size of {}",
       describe_ops(blueprint_.program(), kernel->scalars[id].ops), record.index, record.extent);
}

void GpuProgram::run_stage(vulkan::Recording& recording, int index, const Sizes& sizes,
                           cpu::Values& values, const vulkan::Attachments& attachments) {
  const Stage& stage = schedule_.stages[index];
  std::vector<NodeId> too_large;
  for (const BufferId id : stage.uploads) {
    const NodeId node = schedule_.buffers[id].node;
    if (!attachments.contains(id) && !write_stored(id, values.at(node), recording.host_memory(id)))
      too_large.push_back(node);
  }
  if (!too_large.empty())
    throw HalfOverflow(passes::products_that_round(compilation_->graph, too_large));
  if (std::exchange(may_hold_faults_, true)) arenas_.clear_faults();
  try {
    recording.run(index, attachments);
  } catch (const DeviceError& error) {
    if (stage.levels.empty()) throw;
    const auto& ops = [&](const std::vector<int>& level) {
      return schedule_.kernels[level[0]].ops;
    };
    fail<DeviceError>("{}, while running from {} to {}", error.what(),
                      describe_ops(blueprint_.program(), ops(stage.levels.front())),
                      describe_ops(blueprint_.program(), ops(stage.levels.back())));
  }
  check_faults(recording, index);
  may_hold_faults_ = false;
  for (const BufferId id : stage.downloads) {
    const Buffer& buffer = schedule_.buffers[id];
    const Extents shape = evaluate(buffer.type.shape, sizes);
    values[buffer.node] = {buffer.type.dtype, shape, row_major_strides(shape),
                           recording.host_memory(id)};
  }
}

}  // namespace pumice
