#include "tools/images/orientation.h"

#include <cstdint>
#include <optional>
#include <string_view>

namespace pumice::cli {
namespace {

// EXIF is a TIFF file: a byte order, and the position of a table of tags.
std::optional<uint64_t> exif_orientation(std::string_view exif) {
  constexpr std::string_view kPrefix("Exif\0\0", 6);
  constexpr uint64_t kOrientationTag = 0x112;
  constexpr uint64_t kLongType = 4;
  constexpr uint64_t kEntryBytes = 12;
  while (exif.starts_with(kPrefix)) exif.remove_prefix(kPrefix.size());
  const bool is_big_endian = exif.starts_with("MM");
  if (!is_big_endian && !exif.starts_with("II")) return std::nullopt;
  const auto number = [&](uint64_t at, uint64_t bytes) {
    uint64_t value = 0;
    for (uint64_t i = 0; i < bytes && at + bytes <= exif.size(); ++i)
      value = value << 8 | static_cast<uint8_t>(exif[at + (is_big_endian ? i : bytes - 1 - i)]);
    return value;
  };
  const uint64_t table = number(4, 4);
  for (uint64_t i = 0; i < number(table, 2); ++i) {
    const uint64_t entry = table + 2 + i * kEntryBytes;
    if (number(entry, 2) == kOrientationTag)
      return number(entry + 8, number(entry + 2, 2) == kLongType ? 4 : 2);
  }
  return std::nullopt;
}

uint64_t xmp_orientation(std::string_view xmp) {
  for (const std::string_view before : {"tiff:Orientation=\"", "tiff:Orientation>"}) {
    const size_t at = xmp.find(before);
    if (at != std::string_view::npos && at + before.size() < xmp.size())
      return xmp[at + before.size()] - '0';
  }
  return 1;
}

}  // namespace

int orientation_of(const ImageMetadata& metadata) {
  const uint64_t stated = exif_orientation(metadata.exif).value_or(xmp_orientation(metadata.xmp));
  return stated >= 1 && stated <= 8 ? static_cast<int>(stated) : 1;
}

}  // namespace pumice::cli
