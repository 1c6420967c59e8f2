#include "runtime/pipeline_cache.h"

#include "backends/vulkan/disk_cache.h"
#include "base/progress.h"
#include "base/threads.h"
#include "compiler/specialize.h"

namespace pumice {
namespace {

struct Outcome {
  std::shared_ptr<const vulkan::Pipeline> pipeline;
  std::string error;
};

void compile_pipelines(const std::shared_ptr<vulkan::Device>& device,
                       const std::vector<std::pair<const Shader*, Outcome*>>& jobs) {
  Progress progress("compiling kernels", std::ssize(jobs));
  std::atomic<bool> cache_grew = false;
  parallel_for(std::ssize(jobs), 1, [&](int64_t begin, int64_t end) {
    for (const auto& [shader, outcome] : std::span(jobs).subspan(begin, end - begin)) {
      try {
        outcome->pipeline = vulkan::make_shared_on<vulkan::Pipeline>(device, *shader);
        if (!outcome->pipeline->was_cached) cache_grew = true;
      } catch (const Error& error) {
        outcome->error = error.what();
      }
      progress.advance();
    }
  });
  if (cache_grew) vulkan::trim_shader_cache();
}

}  // namespace

vulkan::Pipelines PipelineCache::get(const std::shared_ptr<vulkan::Device>& device,
                                     const Executable& executable, const std::vector<Tile>& tiles,
                                     const CommandList& commands) {
  std::erase_if(known_, [](const auto& entry) { return entry.second.expired(); });
  const std::vector<Shader> shaders = shaders_for(executable, tiles, commands);
  std::map<std::string_view, Outcome> outcomes;
  std::vector<std::pair<const Shader*, Outcome*>> jobs;
  for (const Shader& shader : shaders) {
    if (outcomes.contains(shader.source)) continue;
    Outcome& outcome = outcomes[shader.source];
    outcome.pipeline = known_[{device.get(), shader.source}].lock();
    if (!outcome.pipeline) jobs.emplace_back(&shader, &outcome);
  }
  compile_pipelines(device, jobs);
  for (const auto& [shader, outcome] : jobs)
    known_[{device.get(), shader->source}] = outcome->pipeline;

  vulkan::Pipelines pipelines(tiles.size());
  std::vector<Rejection> rejections;
  auto shader = shaders.begin();
  for (const CommandStage& stage : commands.stages) {
    for (const Dispatch& dispatch : stage.dispatches) {
      const auto& [pipeline, error] = outcomes.at(shader++->source);
      if (!pipeline)
        rejections.emplace_back(executable.schedule.kernels[dispatch.kernel].ops, Error(error));
      pipelines[dispatch.kernel] = pipeline;
    }
  }
  if (!rejections.empty()) throw KernelsRejected(std::move(rejections));
  return pipelines;
}

}  // namespace pumice
