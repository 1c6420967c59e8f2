// Image files, decoded to the pixels that Pillow gives.
#pragma once

#include <cstdint>
#include <vector>

#include "base/bytes.h"

namespace pumice::cli {

/// An image, seen upright. Transparency, gamma and colour profiles are ignored.
class Picture {
 public:
  /// Pixels as the file has them, row by row.
  struct Raster {
    int64_t width = 0;
    int64_t height = 0;
    /// Each pixel is two bytes of grey, the high one first, and not three of red, green and blue.
    bool is_deep_grey = false;
    std::vector<unsigned char> bytes;

    int64_t pixel_bytes() const { return is_deep_grey ? 2 : 3; }
  };

  /// For the `channel` of `level`.
  static constexpr int kGrey = -1;

  /// `orientation` is EXIF's, from 1 to 8.
  Picture(Raster raster, int orientation);

  int orientation() const { return orientation_; }
  int64_t width() const { return is_transposed() ? raster_.height : raster_.width; }
  int64_t height() const { return is_transposed() ? raster_.width : raster_.height; }
  /// From 0 to 255.
  float level(int64_t row, int64_t column, int channel) const;

 private:
  bool is_transposed() const { return orientation_ >= 5; }

  Raster raster_;
  int orientation_;
  // In bytes: the top left corner, and the way from a pixel to the one below and to its right.
  int64_t corner_ = 0;
  int64_t down_;
  int64_t right_;
};

/// Of any common format, whether or not it can be decoded.
bool is_image(const Bytes& file);

/// Fails unless it is a whole PNG, or a whole JPEG in colour or grey.
Picture decode_image(const Bytes& file);

}  // namespace pumice::cli
