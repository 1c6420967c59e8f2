#include "formats/pte/file.h"

#include <algorithm>

namespace pumice::pte {
namespace {

constexpr size_t kTableAlignment = 8;

template <typename T>
T read_at(const Bytes& bytes, uint64_t offset) {
  T value;
  std::memcpy(&value, part_of(bytes, offset, sizeof(T), "a header").data.data(), sizeof(T));
  return value;
}

bool has_mark(const Bytes& bytes, size_t offset, std::string_view mark) {
  return bytes.data.size() >= offset && bytes.text().substr(offset).starts_with(mark);
}

Bytes rest_of(const Bytes& whole, uint64_t offset, std::string_view what) {
  return part_of(whole, offset, whole.data.size() - std::min<uint64_t>(offset, whole.data.size()),
                 what);
}

template <typename Root>
Bytes segment_in(const Root& root, const Bytes& segments, int64_t position) {
  const schema::Segment& segment = *item_of(root.segments(), position, "segment");
  // An empty segment may lie past the end of the file.
  if (segment.size() == 0) return part_of(segments, 0, 0, "a segment");
  return part_of(segments, segment.offset(), segment.size(), "a segment");
}

template <typename Root>
std::map<std::string, Located> index_of(const Root& root, const Bytes& file, const Bytes& segments,
                                        const std::filesystem::path& path) {
  std::map<std::string, Located> index;
  for (const schema::NamedSegment* entry : items_of(root.named())) {
    const Bytes bytes = segment_in(root, segments, entry->segment());
    index[flatbuffers::GetString(entry->key())] = {
        bytes, path, static_cast<uint64_t>(bytes.data.data() - file.data.data())};
  }
  return index;
}

std::map<std::string, Located> read_weights_file(const Bytes& file,
                                                 const std::filesystem::path& path) {
  constexpr uint64_t kSegmentsField = 32;
  if (!has_mark(file, 4, "FT01FH01")) fail("it is not a weights file");
  const auto& root = verified<schema::Weights>(file, "its index");
  return index_of(root, file, rest_of(file, read_at<uint64_t>(file, kSegmentsField), "its data"),
                  path);
}

}  // namespace

Bytes part_of(const Bytes& whole, uint64_t offset, uint64_t size, std::string_view what) {
  if (offset > whole.data.size() || size > whole.data.size() - offset) {
    fail("it is cut short or damaged: {} needs {} bytes from {}, where there are {} in all", what,
         size, offset, whole.data.size());
  }
  return {whole.data.subspan(offset, size), whole.owner};
}

Bytes aligned(const Bytes& bytes, size_t alignment) {
  return reinterpret_cast<uintptr_t>(bytes.data.data()) % alignment == 0 ? bytes : copy_of(bytes);
}

std::string name_of(const flatbuffers::String* text) {
  constexpr size_t kLongest = 256;
  std::string name(flatbuffers::GetStringView(text).substr(0, kLongest));
  std::ranges::replace_if(name, [](char letter) { return letter < ' ' || letter > '~'; }, '?');
  return name;
}

File::File(const Bytes& bytes, Source* source)
    : bytes_(aligned(bytes, kTableAlignment)),
      source_(source),
      path_(source ? source->model().path : "") {
  constexpr uint64_t kSizeField = 16;
  constexpr uint64_t kSegmentsField = 24;
  if (!has_mark(bytes_, 4, "ET12")) {
    fail("this ExecuTorch program is of another version than ET12, which this release reads");
  }
  Bytes tables = segments_ = bytes_;
  if (has_mark(bytes_, 8, "eh00")) {
    tables = part_of(bytes_, 0, read_at<uint64_t>(bytes_, kSizeField), "the program");
    const auto base = read_at<uint64_t>(bytes_, kSegmentsField);
    segments_ = rest_of(bytes_, std::min<uint64_t>(base, bytes_.data.size()), "the data");
  }
  program_ = &verified<schema::Program>(tables, "the ExecuTorch program");
  if (count_of(program_->methods()) == 0) fail("the ExecuTorch program has no methods");
  for (int64_t position = 0; position < count_of(program_->segments()); ++position) {
    segment(position);  // so that a download that stopped early is noticed whatever is asked of it
  }
  named_ = index_of(*program_, bytes_, segments_, path_);
}

Bytes File::segment(int64_t position) const { return segment_in(*program_, segments_, position); }

Located File::locate(const Bytes& part) const {
  return {part, path_, static_cast<uint64_t>(part.data.data() - bytes_.data.data())};
}

Bytes File::inline_blob(const schema::Blob& blob) const {
  if (!blob.bytes()) return part_of(bytes_, 0, 0, "a blob");
  const auto* start = reinterpret_cast<const std::byte*>(blob.bytes()->data());
  return part_of(bytes_, start - bytes_.data.data(), blob.bytes()->size(), "a blob");
}

std::optional<Bytes> File::data_of(const schema::Tensor& tensor) {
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
  return locate(place.in_segment() ? segment(place.position())
                                   : inline_blob(*item_of(program_->inline_payloads(),
                                                          place.position(), "payload")));
}

// A program does not record the names of its weights files.
void File::survey_weights_files() {
  holders_.emplace();
  if (!source_) return;
  for (const std::filesystem::path& path : source_->neighbours(".ptd")) {
    try {
      for (const auto& [key, _] : read_weights_file(map_file(path), path))
        (*holders_)[key].push_back(path);
    } catch (const Error& fault) {
      const std::string message = fmt::format("{}: {}", path.filename().string(), fault.what());
      // Another model's weights must not stand in for this one's.
      if (path.stem() == path_.stem()) fail<Refusal>("its weights are in {}", message);
      weights_faults_ += ". " + message;
    }
  }
}

std::filesystem::path File::weights_file_with(const std::string& key) {
  if (!holders_) survey_weights_files();
  const std::vector<std::filesystem::path>& paths = (*holders_)[key];
  if (paths.empty()) {
    fail<Refusal>(
        "it needs the weight {:?} from a .ptd file, and none beside it has that. Put the .ptd "
        "that was exported with it in the same folder{}",
        key, weights_faults_);
  }
  for (const std::filesystem::path& path : paths) {
    if (path.stem() == path_.stem()) return path;
  }
  const auto value_in = [&](const std::filesystem::path& path) {
    return read_weights_file(map_file(path), path)[key].bytes;
  };
  for (const std::filesystem::path& other : std::span(paths).subspan(1)) {
    if (value_in(other).text() == value_in(paths[0]).text()) continue;
    fail<Refusal>("{} and {} have different values for the weight {:?}. Rename the right one to {}",
                  paths[0].filename().string(), other.filename().string(), key,
                  path_.stem().string() + ".ptd");
  }
  return paths[0];
}

Located File::named(const std::string& key) {
  if (named_.contains(key)) return named_.at(key);
  const std::filesystem::path path = weights_file_with(key);
  if (!weights_files_.contains(path))
    weights_files_[path] = read_weights_file(source_->add(path), path);
  const Index& index = weights_files_.at(path);
  if (!index.contains(key)) fail("{} was replaced while it was being read", path.string());
  return index.at(key);
}

std::vector<const schema::Instruction*> instructions_of(const schema::Method& method) {
  if (count_of(method.chains()) > 1) fail("it has several chains of instructions, not one");
  return items_of(item_of(method.chains(), 0, "chain of instructions")->instructions());
}

Payload::Payload(const Bytes& whole, std::string_view magic) : graph(whole) {
  enum Field : uint8_t { kGraph = 10, kGraphSize = 14, kConstants = 18, kConstantsSize = 22 };
  if (has_mark(whole, 4, magic)) {
    graph = part_of(whole, read_at<uint32_t>(whole, kGraph), read_at<uint32_t>(whole, kGraphSize),
                    "a delegate's graph");
    if (const auto size = read_at<uint64_t>(whole, kConstantsSize); size != 0) {
      constants = part_of(whole, read_at<uint32_t>(whole, kConstants), size, "a delegate's data");
    }
  }
  graph = aligned(graph, kTableAlignment);
}

}  // namespace pumice::pte
