// The container: a verified program, and where its weights and its delegates' payloads lie.
#pragma once

#include <cstring>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "base/fail.h"
#include "frontends/pte/weights_files.h"
#include "schemas/program.h"

namespace pumice::pte {

/// The file is sound, but a method cannot run. It is still planned, with this as the reason.
struct Refusal : Error {
  using Error::Error;
};

/// Fails unless `size` bytes from `offset` lie within `whole`.
Blob part_of(const Blob& whole, uint64_t offset, uint64_t size, std::string_view what);

/// The root table of a FlatBuffer, which must be 8-aligned and outlive it.
template <typename Root>
const Root& verified(const Bytes& bytes, std::string_view what) {
  constexpr flatbuffers::uoffset_t kDeepest = 16;
  const size_t size = std::min<size_t>(bytes.data.size(), FLATBUFFERS_MAX_BUFFER_SIZE - 1);
  const auto* data = reinterpret_cast<const uint8_t*>(bytes.data.data());
  // A table takes at least 4 bytes, so more than this many can only come from sharing them.
  const auto most_tables = static_cast<flatbuffers::uoffset_t>(size / 4);
  if (!flatbuffers::Verifier(data, size, kDeepest, most_tables).VerifyBuffer<Root>(nullptr)) {
    fail("{} is cut short or damaged", what);
  }
  return *flatbuffers::GetRoot<Root>(data);
}

// Any field of a verified table may still be absent, and any position out of range.

template <typename T>
const T& required(const T* field, std::string_view what) {
  if (!field) fail("it is damaged: {} is missing", what);
  return *field;
}

template <typename T>
int64_t count_of(const flatbuffers::Vector<T>* list) {
  return list ? list->size() : 0;
}

template <typename T>
auto item_of(const flatbuffers::Vector<T>* list, int64_t position, std::string_view what) {
  if (position < 0 || position >= count_of(list)) fail("it is damaged: no {} {}", what, position);
  if constexpr (std::is_arithmetic_v<T>) {
    T item;  // The verifier lets a list of 8-byte numbers be misaligned.
    std::memcpy(&item, list->Data() + position * sizeof(T), sizeof(T));
    return item;
  } else {
    return list->Get(position);
  }
}

template <typename T>
auto items_of(const flatbuffers::Vector<T>* list) {
  std::vector<std::conditional_t<std::is_integral_v<T>, int64_t, decltype(list->Get(0))>> items;
  for (int64_t i = 0; i < count_of(list); ++i) items.push_back(item_of(list, i, "item"));
  return items;
}

/// Names end up in messages, so anything but printable ASCII is replaced.
std::string name_of(const flatbuffers::String* text);

/// The weights of a .ptd file, by name.
std::map<std::string, Blob> read_weights_file(const Blob& file);

class File {
 public:
  explicit File(Source& source);

  std::vector<const schema::Method*> methods() const { return items_of(program_->methods()); }
  /// From the start of a tensor's saved elements onwards; nothing if it has none.
  std::optional<Blob> data_of(const schema::Tensor& tensor);
  Located payload_of(const schema::Delegate& delegate) const;
  /// Looks in the program, then in the .ptd files beside it. Throws Refusal if that fails.
  Located named(const std::string& key);

 private:
  Blob segment(int64_t position) const;
  Blob inline_blob(const schema::Blob& blob) const;

  Source::File file_;
  Bytes tables_;
  Blob segments_;
  const schema::Program* program_;
  std::map<std::string, Blob> named_;
  WeightsFiles weights_files_;
};

/// The instructions of a method, in order.
std::vector<const schema::Instruction*> instructions_of(const schema::Method& method);

/// A Vulkan or XNNPACK payload.
struct Payload {
  /// `magic` marks the header that both have, unless they are a bare graph.
  Payload(const Blob& whole, std::string_view magic);

  /// Where the elements of a list in `graph` lie in the file.
  template <typename T>
  Blob bytes_of(const flatbuffers::Vector<T>* list) const {
    if (!list) return {};
    const auto* start = reinterpret_cast<const std::byte*>(list->Data());
    return part_of(tables, start - graph.data.data(), list->size() * sizeof(T), "a weight");
  }

  Blob tables;
  Bytes graph;  // the same, read
  Blob constants;
};

constexpr std::string_view kVulkanBackend = "VulkanBackend";
constexpr std::string_view kXnnpackBackend = "XnnpackBackend";

}  // namespace pumice::pte
