#include "frontends/archive.h"

#include <zip.h>

#include <algorithm>
#include <exception>

#include "base/fail.h"
#include "ir/limits.h"

namespace pumice {

// libzip does not say where an entry's data lies. It reads through this source, which watches.
struct Archive::Reader {
  Blob file;
  size_t position = 0;
  size_t last_read = 0;
  Bytes window;  // since libzip reads a few bytes at a time
  size_t window_start = 0;
  std::exception_ptr failure;  // which cannot pass through libzip
  zip_error_t error = {};
  std::unique_ptr<zip_t, decltype(&zip_discard)> zip{nullptr, zip_discard};

  zip_int64_t read(void* out, size_t length) try {
    constexpr size_t kWindow = 16 << 10;
    const size_t count = std::min<size_t>(length, file.size() - position);
    if (position < window_start || position + count > window_start + window.data.size()) {
      const size_t start = position / kWindow * kWindow;
      window = file.peek(start, std::max(position - start + count, kWindow));
      window_start = start;
    }
    std::copy_n(window.data.data() + (position - window_start), count,
                static_cast<std::byte*>(out));
    last_read = std::exchange(position, position + count);
    return static_cast<zip_int64_t>(count);
  } catch (...) {
    failure = std::current_exception();
    return -1;
  }

  [[noreturn]] void refuse(const std::string& damage) const {
    if (failure) std::rethrow_exception(failure);
    throw Error(damage);
  }

  static zip_int64_t serve(void* self, void* data, zip_uint64_t length, zip_source_cmd_t command) {
    Reader& reader = *static_cast<Reader*>(self);
    const size_t size = reader.file.size();
    switch (command) {
      case ZIP_SOURCE_SUPPORTS: return ZIP_SOURCE_SUPPORTS_SEEKABLE;
      case ZIP_SOURCE_ERROR: return zip_error_to_data(&reader.error, data, length);
      case ZIP_SOURCE_TELL: return static_cast<zip_int64_t>(reader.position);
      case ZIP_SOURCE_STAT: {
        auto* status = static_cast<zip_stat_t*>(data);
        status->size = size;
        status->valid |= ZIP_STAT_SIZE;
        return sizeof(zip_stat_t);
      }
      case ZIP_SOURCE_SEEK: {
        const zip_int64_t target =
            zip_source_seek_compute_offset(reader.position, size, data, length, &reader.error);
        if (target < 0) return -1;
        reader.position = static_cast<size_t>(target);
        return 0;
      }
      case ZIP_SOURCE_READ: return reader.read(data, length);
      default: return 0;
    }
  }
};

Archive::Archive(Blob file) : reader_(std::make_unique<Reader>(Reader{std::move(file)})) {
  zip_source_t* source = zip_source_function_create(Reader::serve, reader_.get(), &reader_->error);
  reader_->zip.reset(zip_open_from_source(source, ZIP_RDONLY, &reader_->error));
  if (!reader_->zip) zip_source_free(source);
  if (!reader_->zip || reader_->failure)
    reader_->refuse("the archive is truncated or damaged: its list of entries cannot be read");
  uint64_t room = limits::kInflatedBytes + limits::kInflationRatio * reader_->file.size();
  for (zip_int64_t i = 0; i < zip_get_num_entries(reader_->zip.get(), 0); ++i) {
    zip_stat_t status;
    if (zip_stat_index(reader_->zip.get(), i, 0, &status) != 0) continue;
    if (status.size > room) {
      fail(
          "it would inflate beyond the limit of {} MiB plus {} times its size. If you trust it, "
          "zip it again without compression",
          limits::kInflatedBytes >> 20, limits::kInflationRatio);
    }
    room -= status.size;
  }
}

Archive::~Archive() = default;

std::vector<std::string> Archive::names() const {
  std::vector<std::string> names;
  for (zip_int64_t i = 0; i < zip_get_num_entries(reader_->zip.get(), 0); ++i) {
    if (const char* name = zip_get_name(reader_->zip.get(), i, 0)) names.emplace_back(name);
  }
  return names;
}

size_t Archive::size_of(const std::string& name) const {
  zip_stat_t status;
  return zip_stat(reader_->zip.get(), name.c_str(), 0, &status) == 0 ? status.size : 0;
}

Blob Archive::entry(const std::string& name) const {
  constexpr size_t kLargestElement = 8;
  zip_t* zip = reader_->zip.get();
  zip_stat_t status;
  if (zip_stat(zip, name.c_str(), 0, &status) != 0) fail("the archive has no entry {}", name);
  if (status.size == 0) return {};
  const std::unique_ptr<zip_file_t, decltype(&zip_fclose)> entry(zip_fopen(zip, name.c_str(), 0),
                                                                 zip_fclose);
  if (!entry) reader_->refuse(fmt::format("cannot read the entry {}: {}", name, zip_strerror(zip)));

  const Blob& file = reader_->file;
  const auto damaged = [&] { reader_->refuse(fmt::format("the entry {} is damaged", name)); };
  std::byte first{};
  if (zip_fread(entry.get(), &first, 1) != 1) damaged();
  const size_t start = reader_->last_read;
  if (status.comp_method == ZIP_CM_STORE && start % kLargestElement == 0) {
    if (status.size > file.size() - start) fail("the entry {} is truncated", name);
    return file.part(start, status.size);
  }

  const Bytes copy = Bytes::allocate(status.size);
  copy.data[0] = first;
  const zip_int64_t rest = zip_fread(entry.get(), copy.data.data() + 1, status.size - 1);
  // The checksum is compared only by a read that reaches the end.
  if (rest != std::ssize(copy.data) - 1 || zip_fread(entry.get(), &first, 1) != 0) damaged();
  return Blob(copy);
}

}  // namespace pumice
