#include "frontends/pte/file.h"

#include <algorithm>

namespace pumice::pte {
namespace {

constexpr size_t kTableAlignment = 8;

template <typename T>
T read_at(const Blob& bytes, uint64_t offset) {
  T value;
  std::memcpy(&value, part_of(bytes, offset, sizeof(T), "a header").read().data.data(), sizeof(T));
  return value;
}

bool has_mark(const Blob& bytes, size_t offset, std::string_view mark) {
  return bytes.peek(offset, mark.size()).text() == mark;
}

Blob rest_of(const Blob& whole, uint64_t offset, std::string_view what) {
  return part_of(whole, offset, whole.size() - std::min(offset, whole.size()), what);
}

template <typename Root>
Blob segment_in(const Root& root, const Blob& segments, int64_t position) {
  const schema::Segment& segment = *item_of(root.segments(), position, "segment");
  // An empty segment may lie past the end of the file.
  if (segment.size() == 0) return segments.part(0, 0);
  return part_of(segments, segment.offset(), segment.size(), "a segment");
}

template <typename Root>
std::map<std::string, Blob> index_of(const Root& root, const Blob& segments) {
  std::map<std::string, Blob> index;
  for (const schema::NamedSegment* entry : items_of(root.named()))
    index[flatbuffers::GetString(entry->key())] = segment_in(root, segments, entry->segment());
  return index;
}

// No FlatBuffer is larger, so whatever follows is not read.
Bytes read_tables(const Blob& bytes) {
  return bytes.part(0, std::min<uint64_t>(bytes.size(), FLATBUFFERS_MAX_BUFFER_SIZE))
      .read(kTableAlignment);
}

}  // namespace

Blob part_of(const Blob& whole, uint64_t offset, uint64_t size, std::string_view what) {
  if (offset > whole.size() || size > whole.size() - offset) {
    fail("it is cut short or damaged: {} needs {} bytes from {}, where there are {} in all", what,
         size, offset, whole.size());
  }
  return whole.part(offset, size);
}

std::map<std::string, Blob> read_weights_file(const Blob& file) {
  constexpr uint64_t kSegmentsField = 32;
  if (!has_mark(file, 4, "FT01FH01")) fail("it is not a weights file");
  const auto base = read_at<uint64_t>(file, kSegmentsField);
  const Blob segments = rest_of(file, base, "its data");
  const Bytes tables = read_tables(base == 0 ? file : file.part(0, base));
  return index_of(verified<schema::Weights>(tables, "its index"), segments);
}

std::string name_of(const flatbuffers::String* text) {
  constexpr size_t kLongest = 256;
  std::string name(flatbuffers::GetStringView(text).substr(0, kLongest));
  std::ranges::replace_if(name, [](char letter) { return letter < ' ' || letter > '~'; }, '?');
  return name;
}

File::File(Source& source) : file_(source.model()), segments_(file_.bytes), weights_files_(source) {
  constexpr uint64_t kSizeField = 16;
  constexpr uint64_t kSegmentsField = 24;
  const Blob& whole = file_.bytes;
  if (!has_mark(whole, 4, "ET12")) {
    fail("this ExecuTorch program is of another version than ET12, which this release reads");
  }
  Blob tables = whole;
  if (has_mark(whole, 8, "eh00")) {
    tables = part_of(whole, 0, read_at<uint64_t>(whole, kSizeField), "the program");
    const auto base = read_at<uint64_t>(whole, kSegmentsField);
    segments_ = rest_of(whole, std::min(base, whole.size()), "the data");
  }
  tables_ = read_tables(tables);
  program_ = &verified<schema::Program>(tables_, "the ExecuTorch program");
  if (count_of(program_->methods()) == 0) fail("the ExecuTorch program has no methods");
  for (int64_t position = 0; position < count_of(program_->segments()); ++position) {
    segment(position);  // so that a download that stopped early is noticed whatever is asked of it
  }
  named_ = index_of(*program_, segments_);
}

Blob File::segment(int64_t position) const { return segment_in(*program_, segments_, position); }

Blob File::inline_blob(const schema::Blob& blob) const {
  if (!blob.bytes()) return file_.bytes.part(0, 0);
  const auto* start = reinterpret_cast<const std::byte*>(blob.bytes()->data());
  return part_of(file_.bytes, start - tables_.data.data(), blob.bytes()->size(), "a blob");
}

std::optional<Blob> File::data_of(const schema::Tensor& tensor) {
  const schema::Naming* naming = tensor.naming();
  if (naming && naming->is_external()) return named(flatbuffers::GetString(naming->name())).bytes;
  if (tensor.data() == 0) return std::nullopt;
  const schema::SegmentParts* parts = program_->constants();
  if (tensor.address()) {
    const auto position = static_cast<int64_t>(naming ? naming->mutable_segment() : 0);
    parts = item_of(program_->initial_values(), position, "segment of initial values");
  } else if (!parts || count_of(parts->offsets()) == 0) {
    return inline_blob(*item_of(program_->inline_constants(), tensor.data(), "constant"));
  }
  return rest_of(segment(parts->segment()), item_of(parts->offsets(), tensor.data(), "constant"),
                 "a constant");
}

Located File::payload_of(const schema::Delegate& delegate) const {
  const schema::PayloadPlace& place = required(delegate.payload(), "a delegate's payload");
  return {place.in_segment()
              ? segment(place.position())
              : inline_blob(*item_of(program_->inline_payloads(), place.position(), "payload")),
          file_.path};
}

Located File::named(const std::string& key) {
  return named_.contains(key) ? Located{named_.at(key), file_.path} : weights_files_.find(key);
}

std::vector<const schema::Instruction*> instructions_of(const schema::Method& method) {
  if (count_of(method.chains()) > 1) fail("it has several chains of instructions, not one");
  return items_of(item_of(method.chains(), 0, "chain of instructions")->instructions());
}

Payload::Payload(const Blob& whole, std::string_view magic) : tables(whole) {
  enum Field : uint8_t { kGraph = 10, kGraphSize = 14, kConstants = 18, kConstantsSize = 22 };
  if (has_mark(whole, 4, magic)) {
    tables = part_of(whole, read_at<uint32_t>(whole, kGraph), read_at<uint32_t>(whole, kGraphSize),
                     "a delegate's graph");
    if (const auto size = read_at<uint64_t>(whole, kConstantsSize); size != 0) {
      constants = part_of(whole, read_at<uint32_t>(whole, kConstants), size, "a delegate's data");
    }
  }
  graph = read_tables(tables);
}

}  // namespace pumice::pte
