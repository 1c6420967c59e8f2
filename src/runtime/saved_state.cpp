#include "runtime/saved_state.h"

#include <algorithm>

#include "cpu/blocks.h"
#include "ops/lowerer.h"
#include "runtime/written_inputs.h"

namespace pumice {
namespace {

// The bytes, in the dtypes and shapes of `outlines`.
std::vector<Array> read_as(const std::vector<Array>& outlines,
                           std::span<const std::string_view> saved) {
  if (!std::ranges::equal(saved, outlines, {}, &std::string_view::size, &Array::nbytes))
    fail("the saved state does not fit the model");
  std::vector<Array> values;
  for (const Array& outline : outlines) {
    const std::string_view bytes = saved[values.size()];
    std::ranges::copy(
        bytes, values.emplace_back(Array::allocate(outline.dtype, outline.shape)).as<char>());
  }
  return values;
}

// Format 1 has an entry for each buffer that starts where a written one does. Buffers that share
// memory are one state, so each entry goes to its place in that.
std::vector<Array> read_format_1(const SourceProgram& program, std::vector<Array> states,
                                 std::span<const std::string_view> saved) {
  ops::Lowerer lowerer(program, {});
  lowerer.run();
  const std::vector<Array> written = lowerer.written_payloads();
  std::vector<Array> buffers;
  for (const std::string& name : program.graph.inputs) {
    if (!program.payloads.contains(name)) continue;
    const Array& buffer = program.payloads.at(name);
    if (std::ranges::count(written, buffer.data, &Array::data) != 0 &&
        std::ranges::count(buffers, buffer) == 0)
      buffers.push_back(buffer);
  }
  const std::vector<Array> values = read_as(buffers, saved);

  for (Array& state : states) {
    const Array initial = std::exchange(state, Array::of(cpu::copy_of(state)));
    for (size_t i = 0; i < buffers.size(); ++i) {
      Array place = buffers[i];
      const bool is_within = initial.is_contiguous() && !std::less()(place.data, initial.data) &&
                             std::less()(place.data, initial.element(initial.size()));
      if (place == initial) {
        state = values[i];
      } else if (is_within && std::ranges::count(written, place) != 0) {
        place.data = state.data + (place.data - initial.data);
        WriteBack(place, place, values[i]).apply();
      }
    }
  }
  return states;
}

}  // namespace

std::vector<Array> initial_states(const Blueprint& blueprint) {
  std::vector<Array> states;
  for (const StateSlot& state : blueprint.lowered().graph.states) states.push_back(state.initial);
  return states;
}

std::vector<Array> read_saved_states(const Blueprint& blueprint,
                                     std::span<const std::string_view> saved, int format_version) {
  const std::vector<Array> initial = initial_states(blueprint);
  if (format_version > 1) return read_as(initial, saved);
  return saved.empty() ? initial : read_format_1(blueprint.program(), initial, saved);
}

}  // namespace pumice
