#include "tools/images/picture.h"

#include <png.h>

#include <algorithm>
#include <charconv>
#include <csetjmp>
#include <cstdio>
#include <cstring>
#include <sstream>

// These need <cstdio> first, and the second needs the first.
// clang-format off
#include <jpeglib.h>
#include <jerror.h>
// clang-format on

#include "base/fail.h"
#include "tools/images/orientation.h"

namespace pumice::cli {
namespace {

using namespace std::string_view_literals;

constexpr std::string_view kRemedy =
    "Convert it to an RGB PNG or JPEG, as `magick IN out.png` does";

std::string_view format_of(const Bytes& file) {
  struct Signature {
    std::string_view format;
    size_t position;
    std::string_view bytes;
  };
  static constexpr Signature kSignatures[] = {{"PNG", 0, "\x89PNG"},   {"JPEG", 0, "\xff\xd8\xff"},
                                              {"WebP", 8, "WEBPVP8"},  {"GIF", 0, "GIF8"},
                                              {"BMP", 0, "BM"},        {"TIFF", 0, "II*\0"sv},
                                              {"TIFF", 0, "MM\0*"sv},  {"TIFF", 0, "II+\0"sv},
                                              {"TIFF", 0, "MM\0+"sv},  {"AVIF", 4, "ftypavi"},
                                              {"HEIC", 4, "ftyphei"},  {"HEIC", 4, "ftyphev"},
                                              {"HEIF", 4, "ftypmif1"}, {"JPEG XL", 0, "\xff\x0a"},
                                              {"JPEG XL", 4, "JXL "},  {"JPEG 2000", 4, "jP  "},
                                              {"PGM", 0, "P5\n"},      {"PPM", 0, "P6\n"}};
  const std::string_view text = file.text();
  for (const auto& [format, position, bytes] : kSignatures) {
    if (text.size() >= position && text.substr(position).starts_with(bytes)) return format;
  }
  return {};
}

void allocate(Picture::Raster& raster, int64_t width, int64_t height) {
  constexpr int64_t kMostPixels = int64_t{1} << 28;
  if (width * height > kMostPixels)
    fail("it is {} by {}, above the limit of {} pixels", width, height, kMostPixels);
  raster.width = width;
  raster.height = height;
  raster.bytes.resize(width * height * raster.pixel_bytes());
}

unsigned char* row_of(Picture::Raster& raster, int64_t row) {
  return &raster.bytes[row * raster.width * raster.pixel_bytes()];
}

// Both libraries report an error with `longjmp`, which runs no destructors. So what owns memory is
// a member of its reader, and never a local of `read_raster`.
class PngReader {
 public:
  explicit PngReader(const Bytes& file) : unread_(file.text()) {}
  PngReader(const PngReader&) = delete;
  ~PngReader() { png_destroy_read_struct(&png_, &info_, nullptr); }

  Picture read() {
    if (!info_) throw std::bad_alloc();
    if (!read_raster()) fail("it is a damaged PNG: {}", failure_);
    return {std::move(raster_), orientation_of(metadata())};
  }

 private:
  bool read_raster() {
    if (setjmp(png_jmpbuf(png_))) return false;
    png_set_read_fn(png_, &unread_, take_bytes);
    png_read_info(png_, info_);
    // Pillow narrows 16-bit colour. It would clip 16-bit grey, which torchvision scales.
    raster_.is_deep_grey = png_get_color_type(png_, info_) == PNG_COLOR_TYPE_GRAY &&
                           png_get_bit_depth(png_, info_) == 16;
    if (!raster_.is_deep_grey) {
      png_set_expand(png_);
      png_set_strip_16(png_);
      png_set_strip_alpha(png_);
      png_set_gray_to_rgb(png_);
    }
    const int passes = png_set_interlace_handling(png_);
    allocate(raster_, png_get_image_width(png_, info_), png_get_image_height(png_, info_));
    png_read_update_info(png_, info_);
    for (int64_t row = 0; row < passes * raster_.height; ++row)
      png_read_row(png_, row_of(raster_, row % raster_.height), nullptr);
    png_read_end(png_, info_);  // Metadata may follow the pixels.
    return true;
  }

  ImageMetadata metadata() const {
    ImageMetadata found;
    png_text* texts = nullptr;
    const int count = png_get_text(png_, info_, &texts, nullptr);
    for (const png_text& text : std::span(texts, count)) {
      if (text.key == "XML:com.adobe.xmp"sv) found.xmp = text.text;
      if (text.key == "Raw profile type exif"sv) found.exif = raw_profile(text.text);
    }
    png_uint_32 size = 0;
    png_byte* exif = nullptr;
    if (png_get_eXIf_1(png_, info_, &size, &exif)) found.exif.assign(exif, exif + size);
    return found;
  }

  // As ImageMagick writes it: a name, a length, and lines of hexadecimal digits.
  static std::string raw_profile(const char* text) {
    std::istringstream words(text);
    std::string bytes;
    std::string word;
    for (words >> word >> word; words >> word;) {
      for (size_t i = 0; i + 1 < word.size(); i += 2) {
        uint8_t byte = 0;
        std::from_chars(word.data() + i, word.data() + i + 2, byte, 16);
        bytes += static_cast<char>(byte);
      }
    }
    return bytes;
  }

  static void take_bytes(png_struct* png, png_byte* to, size_t count) {
    auto& unread = *static_cast<std::string_view*>(png_get_io_ptr(png));
    if (count > unread.size()) png_error(png, "it is truncated");
    std::memcpy(to, unread.data(), count);
    unread.remove_prefix(count);
  }

  static void on_error(png_struct* png, const char* message) {
    *static_cast<std::string*>(png_get_error_ptr(png)) = message;
    png_longjmp(png, 1);
  }

  // Warnings are of chunks that do not change the pixels.
  static void on_warning(png_struct* /*png*/, const char* /*message*/) {}

  std::string_view unread_;
  std::string failure_;
  Picture::Raster raster_;
  png_struct* png_ = png_create_read_struct(PNG_LIBPNG_VER_STRING, &failure_, on_error, on_warning);
  png_info* info_ = png_create_info_struct(png_);
};

class JpegReader {
 public:
  explicit JpegReader(const Bytes& file) : file_(file.text()) {
    jpeg_.client_data = this;
    jpeg_.err = jpeg_std_error(&errors_);
    errors_.error_exit = on_error;
    errors_.emit_message = on_message;
  }
  JpegReader(const JpegReader&) = delete;
  ~JpegReader() { jpeg_destroy_decompress(&jpeg_); }

  Picture read() {
    if (!read_raster()) fail("it is a JPEG that cannot be read: {}", failure_);
    const ImageMetadata metadata{segment("Exif\0\0"sv), segment("http://ns.adobe.com/xap/1.0/")};
    return {std::move(raster_), orientation_of(metadata)};
  }

 private:
  bool read_raster() {
    if (setjmp(escape_)) return false;
    jpeg_create_decompress(&jpeg_);
    jpeg_mem_src(&jpeg_, reinterpret_cast<const unsigned char*>(file_.data()), file_.size());
    jpeg_save_markers(&jpeg_, JPEG_APP0 + 1, UINT16_MAX);
    jpeg_read_header(&jpeg_, TRUE);
    if (jpeg_.out_color_space == JCS_CMYK)
      fail("it is a CMYK JPEG, which is for print. {}", kRemedy);
    jpeg_.out_color_space = JCS_RGB;
    allocate(raster_, jpeg_.image_width, jpeg_.image_height);
    jpeg_start_decompress(&jpeg_);
    while (jpeg_.output_scanline < jpeg_.output_height) {
      unsigned char* row = row_of(raster_, jpeg_.output_scanline);
      jpeg_read_scanlines(&jpeg_, &row, 1);
    }
    return true;
  }

  std::string segment(std::string_view prefix) const {
    for (const jpeg_marker_struct* marker = jpeg_.marker_list; marker; marker = marker->next) {
      std::string bytes(marker->data, marker->data + marker->data_length);
      if (bytes.starts_with(prefix)) return bytes;
    }
    return {};
  }

  static void on_error(jpeg_common_struct* jpeg) {
    auto& reader = *static_cast<JpegReader*>(jpeg->client_data);
    jpeg->err->format_message(jpeg, reader.failure_);
    std::longjmp(reader.escape_, 1);
  }

  // After any warning but these, libjpeg makes up the pixels that it lacks.
  static void on_message(jpeg_common_struct* jpeg, int level) {
    constexpr int kHarmless[] = {JWRN_EXTRANEOUS_DATA, JWRN_JFIF_MAJOR, JWRN_ADOBE_XFORM,
                                 JWRN_NOT_SEQUENTIAL};
    if (level < 0 && std::ranges::count(kHarmless, jpeg->err->msg_code) == 0) on_error(jpeg);
  }

  std::string_view file_;
  jpeg_decompress_struct jpeg_{};
  jpeg_error_mgr errors_{};
  std::jmp_buf escape_{};
  char failure_[JMSG_LENGTH_MAX]{};
  Picture::Raster raster_;
};

}  // namespace

Picture::Picture(Raster raster, int orientation)
    : raster_(std::move(raster)),
      orientation_(orientation),
      down_(raster_.width * raster_.pixel_bytes()),
      right_(raster_.pixel_bytes()) {
  if (is_transposed()) std::swap(down_, right_);
  // After that, the four of each half are: as it is, mirrored, both, and upside down.
  const int flip = (orientation - 1) % 4;
  if (flip == 1 || flip == 2) corner_ += (width() - 1) * std::exchange(right_, -right_);
  if (flip == 2 || flip == 3) corner_ += (height() - 1) * std::exchange(down_, -down_);
}

float Picture::level(int64_t row, int64_t column, int channel) const {
  const unsigned char* pixel = &raster_.bytes[corner_ + row * down_ + column * right_];
  if (raster_.is_deep_grey) return static_cast<float>(pixel[0] << 8 | pixel[1]) / 257;
  if (channel != kGrey) return pixel[channel];
  // ITU-R 601 luma, rounded as Pillow's convert("L") does.
  return static_cast<float>((19595 * pixel[0] + 38470 * pixel[1] + 7471 * pixel[2] + 32768) >> 16);
}

bool is_image(const Bytes& file) { return !format_of(file).empty(); }

Picture decode_image(const Bytes& file) {
  const std::string_view format = format_of(file);
  if (format == "PNG") return PngReader(file).read();
  if (format == "JPEG") return JpegReader(file).read();
  fail("it is an image in the {} format, which is not read. {}", format, kRemedy);
}

}  // namespace pumice::cli
