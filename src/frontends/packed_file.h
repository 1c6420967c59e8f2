// The file that `pumice pack` writes, as docs/quantisation.md lays it out: a model's own files, but
// for their zeros and the weights that were rounded, and the planes of those.
#pragma once

#include <memory>
#include <nlohmann/json_fwd.hpp>

#include "base/os/output_file.h"
#include "frontends/source.h"
#include "ir/source.h"

namespace pumice {

bool is_packed_file(const Blob& file);

class PackedFile {
 public:
  /// Fails unless it is whole, and of a version that this release reads.
  explicit PackedFile(const Blob& file);

  /// The files that were packed. What was left out of them reads as zeros.
  Source source() const { return Source(files_); }
  /// A method that was read from `source`, with the weights that were packed for it.
  SourceProgram with_weights(SourceProgram program) const;

 private:
  Blob data_;
  std::shared_ptr<const nlohmann::json> index_;
  std::vector<Source::File> files_;
};

/// Writes one from start to end, and keeps no weight.
class PackedFileWriter {
 public:
  PackedFileWriter(const std::filesystem::path& path, os::Purpose purpose,
                   const PackedWith& options);

  /// `input` is the graph's name for it.
  void add_weight(const std::string& method, const std::string& input, const CodedWeight& weight);
  /// `unneeded` are parts of `file`. The model's file comes first.
  void add_file(const Source::File& file, std::vector<Blob> unneeded);
  /// Gives its size.
  uint64_t commit();

 private:
  void write(std::string_view bytes);
  void write_zeros(uint64_t count);
  uint64_t add_array(const StoredArray& array);
  void add_stretch(const Blob& bytes, uint64_t start, nlohmann::json& pieces);

  os::OutputFile file_;
  uint64_t size_ = 0;
  uint64_t unpacked_size_ = 0;
  std::shared_ptr<nlohmann::json> index_;
  /// By checksum and size, since methods and layers may share a plane.
  std::map<std::pair<uint64_t, uint64_t>, uint64_t> offsets_;
};

}  // namespace pumice
