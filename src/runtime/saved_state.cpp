#include "runtime/saved_state.h"

#include <algorithm>

#include "backends/cpu/blocks.h"
#include "ops/lowerer.h"
#include "runtime/written_inputs.h"

namespace pumice {
namespace {

// The bytes, in the dtypes and shapes of `outlines`.
std::vector<Array> read_as(const std::vector<StoredArray>& outlines,
                           std::span<const std::string_view> saved) {
  const auto bytes_of = [](const StoredArray& array) {
    return array.size() * size_of(array.dtype);
  };
  if (!std::ranges::equal(saved, outlines, {}, &std::string_view::size, bytes_of))
    fail("the saved state does not fit the model");
  std::vector<Array> values;
  for (const StoredArray& outline : outlines) {
    const std::string_view bytes = saved[values.size()];
    std::ranges::copy(
        bytes, values.emplace_back(Array::allocate(outline.dtype, outline.shape)).as<char>());
  }
  return values;
}

// Format 1 has an entry for each buffer that starts where a written one does. Buffers that share
// memory are one state, so each entry goes to its place in that.
std::vector<Array> read_format_1(const SourceProgram& program,
                                 const std::vector<StoredArray>& initial,
                                 std::span<const std::string_view> saved) {
  ops::Lowerer lowerer(program, {});
  lowerer.run();
  const std::vector<StoredArray> written = lowerer.written_payloads();
  const auto place_of = [](const StoredArray& array) { return array.bytes.place(); };
  std::vector<StoredArray> buffers;
  for (const std::string& name : program.graph.inputs) {
    if (!program.payloads.contains(name)) continue;
    const StoredArray& buffer = program.payloads.at(name);
    if (std::ranges::count(written, place_of(buffer), place_of) != 0 &&
        std::ranges::count(buffers, buffer) == 0)
      buffers.push_back(buffer);
  }
  const std::vector<Array> values = read_as(buffers, saved);

  std::vector<Array> states;
  for (const StoredArray& whole : initial) {
    const Array first = whole.read();
    Array& state = states.emplace_back(Array::of(cpu::copy_of(first)));
    for (size_t i = 0; i < buffers.size(); ++i) {
      const StoredArray& buffer = buffers[i];
      const uint64_t offset = buffer.bytes.offset() - whole.bytes.offset();
      const bool is_within = first.is_contiguous() && offset < first.nbytes() &&
                             place_of(buffer).first == place_of(whole).first;
      if (buffer == whole) {
        state = values[i];
      } else if (is_within && std::ranges::count(written, buffer) != 0) {
        const Array part{buffer.dtype, buffer.shape, buffer.strides, state.data + offset};
        WriteBack(part, Array::of(cpu::copy_of(part)), values[i]).apply();
      }
    }
  }
  return states;
}

}  // namespace

std::vector<StoredArray> stored_states(const Executable& executable) {
  std::vector<StoredArray> states;
  for (const StateSlot& state : executable.lowered->graph.states) states.push_back(state.initial);
  return states;
}

std::vector<Array> read_saved_states(const SourceProgram& first,
                                     const std::vector<StoredArray>& initial,
                                     std::span<const std::string_view> saved, int format_version) {
  if (format_version > 1) return read_as(initial, saved);
  if (!saved.empty()) return read_format_1(first, initial, saved);
  std::vector<Array> values;
  for (const StoredArray& state : initial) values.push_back(state.read());
  return values;
}

}  // namespace pumice
