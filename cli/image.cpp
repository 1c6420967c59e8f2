#include "image.h"

#include <png.h>
#include <turbojpeg.h>

#include <algorithm>
#include <cmath>

#include "cpu/blocks.h"
#include "runtime/inputs.h"

namespace pumice::cli {
namespace {

constexpr int64_t kMostPixels = int64_t{1} << 28;
constexpr int kChannels =
    4;  // red, green, blue, and one that is ignored, as PIL's convert("RGB") does

struct Picture {
  Picture(int64_t width, int64_t height) : width(width), height(height) {
    if (width * height > kMostPixels)
      fail("it is {} by {}, above the limit of {} pixels", width, height, kMostPixels);
    pixels.resize(width * height * kChannels);
  }
  int64_t width;
  int64_t height;
  std::vector<unsigned char> pixels;
};

Picture decode_png(const Bytes& file) {
  png_image png{.version = PNG_IMAGE_VERSION};
  const std::unique_ptr<png_image, decltype(&png_image_free)> guard(&png, png_image_free);
  if (png_image_begin_read_from_memory(&png, file.data.data(), file.data.size())) {
    png.format = PNG_FORMAT_RGBA;
    png.flags |= PNG_IMAGE_FLAG_16BIT_sRGB;
    Picture picture(png.width, png.height);
    if (png_image_finish_read(&png, nullptr, picture.pixels.data(), 0, nullptr)) return picture;
  }
  fail("it is a damaged PNG: {}", png.message);
}

Picture decode_jpeg(const Bytes& file) {
  const std::unique_ptr<void, decltype(&tjDestroy)> decoder(tjInitDecompress(), tjDestroy);
  const auto* data = reinterpret_cast<const unsigned char*>(file.data.data());
  int width = 0;
  int height = 0;
  int subsampling = 0;
  int colours = 0;
  if (tjDecompressHeader3(decoder.get(), data, file.data.size(), &width, &height, &subsampling,
                          &colours) == 0 &&
      width > 0) {
    Picture picture(width, height);
    if (tjDecompress2(decoder.get(), data, file.data.size(), picture.pixels.data(), width, 0,
                      height, TJPF_RGBA, 0) == 0) {
      return picture;
    }
  }
  fail("it is a JPEG that cannot be read: {}", tjGetErrorStr2(decoder.get()));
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

// Red, green, blue and grey.
std::array<float, 4> sample(const Picture& picture, const Taps& rows, const Taps& columns) {
  std::array<float, 4> colour{};
  for (size_t y = 0; y < rows.weights.size(); ++y) {
    const unsigned char* pixel =
        &picture.pixels[((rows.first + y) * picture.width + columns.first) * kChannels];
    for (const float weight : columns.weights) {
      for (int channel = 0; channel < 3; ++channel)
        colour[channel] += rows.weights[y] * weight * static_cast<float>(pixel[channel]);
      pixel += kChannels;
    }
  }
  colour[3] = 0.299F * colour[0] + 0.587F * colour[1] + 0.114F * colour[2];
  return colour;
}

std::vector<float> per_channel(const std::vector<float>& given, std::vector<float> imagenet,
                               int64_t channels) {
  if (given.empty())
    return channels == 3 ? imagenet : std::vector{(imagenet[0] + imagenet[1] + imagenet[2]) / 3};
  if (given.size() != 1 && std::ssize(given) != channels)
    fail("--mean and --std take 1 or {} values for this model", channels);
  return given.size() == 1 ? std::vector(channels, given[0]) : given;
}

}  // namespace

bool is_image(const Bytes& file) {
  return file.text().starts_with("\x89PNG") || file.text().starts_with("\xff\xd8\xff");
}

Array read_image(const Bytes& file, const UserInput& input, const Preprocessing& settings) {
  const Shape& shape = input.type.shape;
  const int rank = input.type.rank();
  const auto is_channels = [&](int axis) {
    return (rank == 3 || rank == 4) && (shape[axis] == 1 || shape[axis] == 3);
  };
  const bool channels_first = is_channels(rank - 3);
  const bool is_bytes = input.type.dtype == DType::UInt8;
  if ((!channels_first && !is_channels(rank - 1)) || !(is_bytes || is_floating(input.type.dtype))) {
    fail("it is an image, which does not suit the input {}", describe(input));
  }
  const int first_spatial = rank - (channels_first ? 2 : 3);
  const int64_t channels = shape[channels_first ? rank - 3 : rank - 1].offset();
  const int64_t height = settings.crop > 0 ? settings.crop : shape[first_spatial].hint();
  const int64_t width = settings.crop > 0 ? settings.crop : shape[first_spatial + 1].hint();

  const Picture picture = file.text().starts_with("\x89PNG") ? decode_png(file) : decode_jpeg(file);
  const int64_t shorter =
      settings.resize > 0 ? settings.resize : std::max(height, width) * 256 / 224;
  const int64_t own_shorter = std::min(picture.width, picture.height);
  const int64_t resized_height = picture.height * shorter / own_shorter;
  const int64_t resized_width = picture.width * shorter / own_shorter;
  if (resized_height < height || resized_width < width) {
    fail("resized to {} by {}, it is smaller than the crop of {} by {}", resized_width,
         resized_height, width, height);
  }
  const std::vector<Taps> rows = bilinear_taps(picture.height, resized_height, height);
  const std::vector<Taps> columns = bilinear_taps(picture.width, resized_width, width);
  const std::vector<float> mean = per_channel(settings.mean, {0.485F, 0.456F, 0.406F}, channels);
  const std::vector<float> deviation =
      per_channel(settings.deviation, {0.229F, 0.224F, 0.225F}, channels);

  Array result = Array::allocate(DType::Float32, {1, height, width, channels});
  float* out = result.as<float>();
  for (const Taps& row : rows) {
    for (const Taps& column : columns) {
      const std::array<float, 4> colour = sample(picture, row, column);
      for (int64_t channel = 0; channel < channels; ++channel) {
        const float level = colour.at(channels == 1 ? 3 : channel);
        *out++ = is_bytes ? std::round(level) : (level / 255 - mean[channel]) / deviation[channel];
      }
    }
  }
  if (channels_first) result = cpu::permuted(result, {0, 3, 1, 2});
  result.shape = part(result.shape, 4 - rank, 4);
  result.strides = part(result.strides, 4 - rank, 4);
  return cpu::dense(result, input.type.dtype);
}

}  // namespace pumice::cli
