#include "frontends/packed_file.h"

#include <algorithm>
#include <cstring>
#include <nlohmann/json.hpp>

#include "base/os/paths.h"
#include "base/progress.h"
#include "frontends/description.h"
#include "ir/decode.h"
#include "ir/limits.h"
#include "ir/weight_formats.h"

namespace pumice {
namespace {

constexpr std::string_view kPackedMark = "\x89PUMICE\n";
constexpr uint64_t kPackedVersion = 1;
constexpr uint64_t kPackedAlignment = 64;
/// The header is the mark and the version. The trailer is the size of the index, and the mark.
constexpr uint64_t kPackedEnds = 16;
/// In the order of `Weights`.
constexpr std::array<std::string_view, 3> kWeightKinds{"model", "int8", "int4"};

uint64_t aligned(uint64_t offset) {
  return (offset + kPackedAlignment - 1) & ~(kPackedAlignment - 1);
}

std::string as_bytes(uint64_t number) {
  return {reinterpret_cast<const char*>(&number), sizeof(number)};
}

uint64_t number_at(const Blob& file, uint64_t offset) {
  uint64_t number = 0;
  std::memcpy(&number, file.part(offset, sizeof(number)).read().data.data(), sizeof(number));
  return number;
}

[[noreturn]] void refuse_packed(std::string_view fault) {
  fail("this packed model is damaged: {:.300}. Pack it again", fault);
}

uint64_t count_in(const nlohmann::json& value, uint64_t most) {
  if (!value.is_number_unsigned() || value.get<uint64_t>() > most)
    refuse_packed("a size or a place in its index is out of range");
  return value.get<uint64_t>();
}

Blob stored_part(const Blob& data, const nlohmann::json& offset, uint64_t size) {
  if (size > data.size()) refuse_packed("a part of it is larger than the whole");
  return data.part(count_in(offset, data.size() - size), size);
}

// By the names that the file has for their scales.
std::map<std::string, WeightFormat> packed_formats(int code_bits, int group_size) {
  return {{"fitted", fitted_format(code_bits, group_size)},
          {"min_max", step_and_base_format(code_bits, group_size, DType::BFloat16)}};
}

CodedWeight read_coded_weight(const nlohmann::json& entry, const StoredArray& payload,
                              const Blob& data) {
  constexpr uint64_t kLargestGroup = 1 << 20;
  const auto formats =
      packed_formats(static_cast<int>(count_in(entry.at("code_bits"), 8)),
                     static_cast<int>(count_in(entry.at("group_size"), kLargestGroup)));
  const auto found = formats.find(entry.at("scales").get<std::string>());
  if (found == formats.end() || !is_possible(found->second))
    refuse_packed("a weight has a format that does not exist");
  if (payload.rank() < 2 || payload.size() == 0 || !is_floating(payload.dtype))
    refuse_packed("a tensor that is no matrix of floats is said to be packed");

  const bool is_transposed = entry.at("transposed").get<bool>();
  CodedWeight weight{.format = found->second,
                     .type = {payload.dtype, {payload.shape.begin(), payload.shape.end()}},
                     .is_transposed = is_transposed};
  Shape& shape = weight.type.shape;
  if (weight.is_transposed) std::swap(shape.end()[-1], shape.end()[-2]);
  const auto array_at = [&](const nlohmann::json& offset, const TensorType& type) {
    const Extents extents = evaluate(type.shape, {});
    return StoredArray(type.dtype, extents, row_major_strides(extents),
                       stored_part(data, offset, type.nbytes().offset()));
  };
  for (const TensorType& type : coded_types(weight.format, shape))
    weight.planes.push_back(array_at(entry.at("planes").at(weight.planes.size()), type));
  if (const nlohmann::json& offset = entry.at("column_scales"); !offset.is_null())
    weight.column_scales = array_at(offset, {DType::BFloat16, {shape.back()}});
  return weight;
}

}  // namespace

bool is_packed_file(const Blob& file) {
  return file.peek(0, kPackedMark.size()).text() == kPackedMark;
}

PackedFile::PackedFile(const Blob& file) try {
  if (file.size() >= kPackedEnds && number_at(file, kPackedMark.size()) > kPackedVersion) {
    fail("it is a packed model of version {}, and this release reads version {}. Upgrade Pumice",
         number_at(file, kPackedMark.size()), kPackedVersion);
  }
  if (file.size() < 2 * kPackedEnds ||
      file.peek(file.size() - kPackedMark.size(), kPackedMark.size()).text() != kPackedMark)
    fail("this packed model is truncated, or has more after its end. Copy it again");
  const uint64_t index_size = number_at(file, file.size() - kPackedEnds);
  if (index_size > std::min<uint64_t>(file.size() - 2 * kPackedEnds, limits::kDescriptionBytes))
    refuse_packed("its index has an impossible size");
  data_ = file.part(0, file.size() - kPackedEnds - index_size);
  index_ = std::make_shared<nlohmann::json>(
      parse_description(file.peek(data_.size(), index_size).text()));

  // The files are parts of one whole, so that each has the same places whenever it is read.
  const uint64_t room = limits::kInflatedBytes + limits::kUnpackedRatio * file.size();
  std::map<uint64_t, Blob> pieces;
  std::vector<std::pair<uint64_t, uint64_t>> spans;
  uint64_t start = 0;
  for (const nlohmann::json& entry : index_->at("files")) {
    const uint64_t size = count_in(entry.at("size"), room - std::min(start, room));
    uint64_t end = 0;
    for (const nlohmann::json& piece : entry.at("pieces")) {
      const uint64_t at = count_in(piece.at(0), size);
      if (at < end) refuse_packed("its pieces overlap");
      end = at + count_in(piece.at(2), size - at);
      pieces[start + at] = stored_part(data_, piece.at(1), end - at);
    }
    files_.push_back({utf8_path(entry.at("name").get<std::string>())});
    spans.emplace_back(start, size);
    start = aligned(start + size);
  }
  if (files_.empty()) refuse_packed("it holds no model");
  const Blob whole = Blob::sparse(file, start, std::move(pieces));
  for (size_t i = 0; i < files_.size(); ++i)
    files_[i].bytes = whole.part(spans[i].first, spans[i].second);
} catch (const nlohmann::json::exception& error) {
  refuse_packed(error.what());
}

SourceProgram PackedFile::with_weights(SourceProgram program) const try {
  const nlohmann::json& options = index_->at("options");
  const auto kind = std::ranges::find(kWeightKinds, options.at("weights").get<std::string>());
  if (kind == kWeightKinds.end()) refuse_packed("it was packed with options that do not exist");
  program.packed_with = {static_cast<Weights>(kind - kWeightKinds.begin()),
                         static_cast<int>(count_in(options.at("weight_group_size"), INT32_MAX)),
                         options.at("weights_exempt_paths").get<std::vector<std::string>>()};
  const nlohmann::json own = index_->at("weights").value(program.name, nlohmann::json::object());
  for (const auto& [input, entry] : own.items()) {
    if (!program.payloads.contains(input)) refuse_packed("it has a weight that its graph lacks");
    CodedWeight& weight = program.coded_weights[input] =
        read_coded_weight(entry, program.payloads.at(input), data_);
    program.payloads.erase(input);
    if (auto name = program.payload_names.extract(input)) weight.name = name.mapped();
  }
  return program;
} catch (const nlohmann::json::exception& error) {
  refuse_packed(error.what());
}

PackedFileWriter::PackedFileWriter(const std::filesystem::path& path, os::Purpose purpose,
                                   const PackedWith& options)
    : file_(path, purpose), index_(std::make_shared<nlohmann::json>()) {
  (*index_)["options"] = {{"weights", kWeightKinds.at(static_cast<size_t>(options.weights))},
                          {"weight_group_size", options.group_size},
                          {"weights_exempt_paths", options.exempt_paths}};
  (*index_)["weights"] = nlohmann::json::object();
  write(std::string(kPackedMark) + as_bytes(kPackedVersion));
}

void PackedFileWriter::write(std::string_view bytes) {
  checkpoint();
  file_.write({bytes});
  size_ += bytes.size();
}

void PackedFileWriter::write_zeros(uint64_t count) {
  const std::string zeros(std::min<uint64_t>(count, 1 << 20), '\0');
  for (const uint64_t end = size_ + count; size_ < end;)
    write(std::string_view(zeros).substr(0, end - size_));
}

uint64_t PackedFileWriter::add_array(const StoredArray& array) {
  const Bytes bytes = array.bytes.read();
  const auto [known, is_new] =
      offsets_.try_emplace({checksum_of(bytes.text()), bytes.data.size()}, aligned(size_));
  if (is_new) {
    write_zeros(known->second - size_);
    write(bytes.text());
  }
  return known->second;
}

void PackedFileWriter::add_weight(const std::string& method, const std::string& input,
                                  const CodedWeight& weight) {
  nlohmann::json& entry =
      (*index_)["weights"][method][input] = {{"name", weight.name},
                                             {"code_bits", weight.format.code_bits},
                                             {"group_size", weight.format.group_size},
                                             {"transposed", weight.is_transposed},
                                             {"column_scales", nullptr}};
  for (const auto& [name, format] :
       packed_formats(weight.format.code_bits, weight.format.group_size)) {
    if (format == weight.format) entry["scales"] = name;
  }
  for (const StoredArray& plane : weight.planes) entry["planes"].push_back(add_array(plane));
  if (weight.column_scales) entry["column_scales"] = add_array(*weight.column_scales);
}

// Long runs of zeros, as of an empty cache, are left out.
void PackedFileWriter::add_stretch(const Blob& bytes, uint64_t start, nlohmann::json& pieces) {
  constexpr uint64_t kRun = 64 << 10;
  bool continues = false;
  for (uint64_t done = 0; done < bytes.size(); done += kRun) {
    const Bytes run = bytes.peek(done, kRun);
    const bool is_kept = run.text().find_first_not_of('\0') != std::string_view::npos;
    if (is_kept && !continues) {
      write_zeros((start + done - size_) % kPackedAlignment);  // Tensors stay aligned.
      pieces.push_back({start + done, size_, 0});
    }
    continues = is_kept;
    if (!is_kept) continue;
    write(run.text());
    pieces.back()[2] = pieces.back()[2].get<uint64_t>() + run.data.size();
  }
}

void PackedFileWriter::add_file(const Source::File& file, std::vector<Blob> unneeded) {
  nlohmann::json pieces = nlohmann::json::array();
  unneeded.push_back(file.bytes.part(file.bytes.size(), 0));
  std::ranges::sort(unneeded, {}, &Blob::offset);
  uint64_t done = 0;
  for (const Blob& gap : unneeded) {
    const uint64_t start = gap.offset() - file.bytes.offset();
    if (start > done) add_stretch(file.bytes.part(done, start - done), done, pieces);
    done = std::max(done, start + gap.size());
  }
  (*index_)["files"].push_back(
      {{"name", utf8(file.path.filename())}, {"size", file.bytes.size()}, {"pieces", pieces}});
  unpacked_size_ += aligned(file.bytes.size());
}

uint64_t PackedFileWriter::commit() {
  // A model that is nearly all zeros must still be within the limit.
  const uint64_t beyond =
      unpacked_size_ - std::min<uint64_t>(unpacked_size_, limits::kInflatedBytes);
  write_zeros(std::max(beyond / limits::kUnpackedRatio, size_) - size_);
  const std::string index = index_->dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
  write(index + as_bytes(index.size()) + std::string(kPackedMark));
  file_.commit();
  return size_;
}

}  // namespace pumice
