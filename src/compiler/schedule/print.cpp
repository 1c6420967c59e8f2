#include "compiler/schedule/schedule.h"
#include "kernels/template.h"

namespace pumice {
namespace {

std::string buffer_list(const std::vector<BufferId>& ids) {
  std::string text;
  for (const BufferId id : ids) text += fmt::format(" b{}", id);
  return text;
}

}  // namespace

std::string to_string(const Schedule& schedule) {
  constexpr std::array kArenas{"weight", "activation", "state", "faults"};
  std::string text;
  for (BufferId id = 0; id < std::ssize(schedule.buffers); ++id) {
    const Buffer& buffer = schedule.buffers[id];
    text += fmt::format("b{} = {} {}{}\n", id, kArenas.at(static_cast<size_t>(buffer.arena)),
                        to_string(buffer.type),
                        buffer.node == kNoNode ? "" : fmt::format(", holds %{}", buffer.node));
  }
  for (const Stage& stage : schedule.stages) {
    text += "\nstage\n";
    for (const NodeId id : stage.cpu_results) text += fmt::format("on the cpu %{}\n", id);
    if (!stage.uploads.empty()) text += fmt::format("upload{}\n", buffer_list(stage.uploads));
    for (const std::vector<int>& level : stage.levels) {
      text += "\nlevel\n";
      for (const int index : level) text += to_string(schedule.kernels[index]);
    }
    if (!stage.downloads.empty())
      text += fmt::format("\ndownload{}\n", buffer_list(stage.downloads));
  }
  return text;
}

}  // namespace pumice
