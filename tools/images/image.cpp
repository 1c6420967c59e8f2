#include "tools/images/image.h"

#include <algorithm>
#include <cmath>

#include "backends/cpu/blocks.h"
#include "runtime/inputs.h"

namespace pumice::cli {
namespace {

struct Size {
  int64_t width;
  int64_t height;
  bool operator==(const Size&) const = default;
};

Size size_of(const Picture& picture) { return {picture.width(), picture.height()}; }
std::string text_of(const Size& size) { return fmt::format("{} by {}", size.width, size.height); }

// How an input holds an image.
struct Layout {
  explicit Layout(const UserInput& input) : rank(input.type.rank()) {
    const Shape& shape = input.type.shape;
    const auto is_channels = [&](int axis) {
      return (rank == 3 || rank == 4) && (shape[axis] == 1 || shape[axis] == 3);
    };
    channels_first = is_channels(rank - 3);
    if ((!channels_first && !is_channels(rank - 1)) ||
        !(input.type.dtype == DType::UInt8 || is_floating(input.type.dtype))) {
      fail("it is an image, which does not suit the input {}", describe(input));
    }
    const int first_spatial = rank - (channels_first ? 2 : 3);
    channels = shape[channels_first ? rank - 3 : rank - 1].offset();
    example = {shape[first_spatial + 1].hint(), shape[first_spatial].hint()};
  }

  Extents shape_for(const Size& size) const {
    return part(channels_first ? Extents{1, channels, size.height, size.width}
                               : Extents{1, size.height, size.width, channels},
                4 - rank, 4);
  }

  int rank;
  bool channels_first;
  int64_t channels;
  Size example;
};

struct Framing {
  Size resized;
  Size cropped;
};

Framing framing_of(const Size& own, const Size& example, const Preprocessing& settings,
                   bool takes_own_size) {
  const Size cropped = settings.crop > 0 ? Size{settings.crop, settings.crop} : example;
  if (settings.resize == 0 && (own == cropped || (takes_own_size && settings.crop == 0)))
    return {own, own};

  const int64_t own_shorter = std::min(own.width, own.height);
  // The least that covers the crop, and then ImageNet's margin.
  const int64_t covering = std::max((cropped.width * own_shorter + own.width - 1) / own.width,
                                    (cropped.height * own_shorter + own.height - 1) / own.height);
  const int64_t shorter = settings.resize > 0 ? settings.resize : covering * 256 / 224;
  const Size resized{own.width * shorter / own_shorter, own.height * shorter / own_shorter};
  if (resized.height < cropped.height || resized.width < cropped.width)
    fail("resized to {}, it is smaller than the crop of {}", text_of(resized), text_of(cropped));
  return {resized, cropped};
}

struct Taps {
  int64_t first;
  std::vector<float> weights;
};

// For the central `kept` of `resized` positions: a triangle filter, widened when shrinking so
// that it averages, which is torchvision's bilinear resize with antialiasing.
std::vector<Taps> bilinear_taps(int64_t length, int64_t resized, int64_t kept) {
  const double scale = static_cast<double>(length) / static_cast<double>(resized);
  const double reach = std::max(scale, 1.0);
  const double start = std::nearbyint(static_cast<double>(resized - kept) / 2);
  std::vector<Taps> all;
  for (int64_t i = 0; i < kept; ++i) {
    const double centre = (start + static_cast<double>(i) + 0.5) * scale;
    Taps taps{std::max<int64_t>(std::llround(centre - reach), 0)};
    float total = 0;
    for (int64_t at = taps.first; at < std::min<int64_t>(std::llround(centre + reach), length);
         ++at) {
      taps.weights.push_back(static_cast<float>(
          std::max(0.0, 1 - std::abs(static_cast<double>(at) + 0.5 - centre) / reach)));
      total += taps.weights.back();
    }
    for (float& weight : taps.weights) weight /= total;
    all.push_back(std::move(taps));
  }
  return all;
}

float sample(const Picture& picture, const Taps& rows, const Taps& columns, int channel) {
  float total = 0;
  for (int64_t y = 0; y < std::ssize(rows.weights); ++y) {
    for (int64_t x = 0; x < std::ssize(columns.weights); ++x) {
      total += rows.weights[y] * columns.weights[x] *
               picture.level(rows.first + y, columns.first + x, channel);
    }
  }
  return total;
}

// ImageNet's figures are for red, green and blue. Nothing is usual for grey.
std::vector<float> per_channel(const char* flag, const std::vector<float>& given, int64_t channels,
                               const std::vector<float>& imagenet, float neutral) {
  if (given.empty()) return channels == 3 ? imagenet : std::vector{neutral};
  if (!std::ranges::all_of(given, [](float value) { return std::isfinite(value); }))
    fail("{} takes finite numbers; it got {}", flag, fmt::join(given, ","));
  if (given.size() != 1 && std::ssize(given) != channels) {
    fail("{} takes {} for this model; it got {}", flag, channels == 1 ? "1 value" : "1 or 3 values",
         given.size());
  }
  return given.size() == 1 ? std::vector(channels, given[0]) : given;
}

std::string describe_geometry(const Picture& picture, const Framing& framing) {
  const auto& [resized, cropped] = framing;
  std::string text;
  if (picture.orientation() != 1)
    text += fmt::format("turned upright from EXIF orientation {}, ", picture.orientation());
  if (resized == size_of(picture) && cropped == resized)
    return text + fmt::format("kept at {}", text_of(cropped));
  text += resized == size_of(picture)
              ? text_of(resized)
              : fmt::format("resized from {} to {}", text_of(size_of(picture)), text_of(resized));
  return cropped == resized ? text : text + fmt::format(", cropped to {}", text_of(cropped));
}

}  // namespace

Extents own_shape(const Picture& picture, const UserInput& input) {
  return Layout(input).shape_for(size_of(picture));
}

PreparedImage prepare_image(const Picture& picture, const UserInput& input,
                            const Preprocessing& settings, bool takes_own_size) {
  const Layout layout(input);
  const Framing framing = framing_of(size_of(picture), layout.example, settings, takes_own_size);
  const auto& [resized, cropped] = framing;
  const std::vector<Taps> rows = bilinear_taps(picture.height(), resized.height, cropped.height);
  const std::vector<Taps> columns = bilinear_taps(picture.width(), resized.width, cropped.width);
  const bool is_bytes = input.type.dtype == DType::UInt8;
  const std::vector<float> mean =
      per_channel("--mean", settings.mean, layout.channels, {0.485F, 0.456F, 0.406F}, 0);
  const std::vector<float> deviation =
      per_channel("--std", settings.deviation, layout.channels, {0.229F, 0.224F, 0.225F}, 1);

  Array result =
      Array::allocate(DType::Float32, {1, cropped.height, cropped.width, layout.channels});
  float* out = result.as<float>();
  for (const Taps& row : rows) {
    for (const Taps& column : columns) {
      for (int channel = 0; channel < layout.channels; ++channel) {
        const float level =
            sample(picture, row, column, layout.channels == 1 ? Picture::kGrey : channel);
        *out++ = is_bytes ? std::round(level) : (level / 255 - mean[channel]) / deviation[channel];
      }
    }
  }
  if (layout.channels_first) result = cpu::permuted(result, {0, 3, 1, 2});
  result.shape = layout.shape_for(cropped);
  result.strides = part(result.strides, 4 - layout.rank, 4);

  std::string description =
      fmt::format("{}, as {} from 0 to {}", describe_geometry(picture, framing),
                  layout.channels == 1 ? "grey" : "RGB", is_bytes ? 255 : 1);
  if (!is_bytes && (mean != std::vector{0.0F} || deviation != std::vector{1.0F})) {
    description += fmt::format(", then normalised by mean {} and std {}", fmt::join(mean, ","),
                               fmt::join(deviation, ","));
  }
  return {cpu::dense(result, input.type.dtype), description};
}

}  // namespace pumice::cli
