// Which way up an image is, by its metadata.
#pragma once

#include <string>

namespace pumice::cli {

/// Each is empty if the file has none.
struct ImageMetadata {
  std::string exif;
  std::string xmp;
};

/// EXIF's number, from 1 (upright) to 8, as Pillow's `ImageOps.exif_transpose` finds it.
int orientation_of(const ImageMetadata& metadata);

}  // namespace pumice::cli
