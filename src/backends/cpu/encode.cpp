// prim::Encode. Weights are read a few rows at a time, so that the host never holds them whole.
#include "ir/encode.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

#include "backends/cpu/ggml_blocks.h"
#include "backends/cpu/kernels.h"
#include "backends/cpu/simd.h"
#include "base/threads.h"
#include "ir/decode.h"

namespace pumice::cpu {
namespace {

int64_t count_rows(const StoredArray& array) { return array.size() / array.shape.back(); }

// Calls `work` with pieces of `array` as [rows, length], each with the number of its first row.
void for_each_piece(const StoredArray& array, int64_t first,
                    const std::function<void(const Array&, int64_t)>& work) {
  constexpr int64_t kMostElements = int64_t{1} << 22;
  const auto from = [&](int64_t position, const Extents& shape) {
    const Extents strides(array.strides.end() - std::ssize(shape), array.strides.end());
    return StoredArray(array.dtype, shape, strides,
                       array.bytes.part(position * array.strides[0] * size_of(array.dtype), 0));
  };
  const int64_t count = array.shape[0];
  if (array.rank() == 1)
    return work(StoredArray(array.dtype, {1, count}, {0, array.strides[0]}, array.bytes).read(),
                first);
  if (array.rank() > 2) {
    for (int64_t i = 0; i < count; ++i) {
      for_each_piece(from(i, part(array.shape, 1, array.rank())),
                     first + i * count_rows(array) / count, work);
    }
    return;
  }
  // Any row of a transposed matrix spans all of it.
  const int64_t step = array.strides[0] < array.strides[1]
                           ? count
                           : std::max<int64_t>(kMostElements / array.shape[1], 1);
  for (int64_t row = 0; row < count; row += step)
    work(from(row, {std::min(step, count - row), array.shape[1]}).read(), first + row);
}

// The bytes that an Encode gives, while its rows are written.
class EncodedRows {
 public:
  EncodedRows(const WeightFormat& format, int64_t rows, int64_t length, bool has_scales)
      : format_(format), padded_length(round_up(length, format.group_size)) {
    std::vector<TensorType> types = coded_types(format, {rows, length});
    if (!has_scales) types.resize(format.code_planes());
    offsets_ = plane_offsets(types);
    for (const TensorType& type : types) row_bytes_.push_back(type.nbytes().offset() / rows);
    bytes = Array::allocate(DType::UInt8, {offsets_.back()});
  }

  /// Null if the format has no such plane.
  uint8_t* scales(int plane, int64_t row) const {
    return start(format_.code_planes() + plane, row);
  }

  /// From a byte for each code, up to `padded_length`.
  void store_codes(int64_t row, const uint8_t* codes) const {
    constexpr uint32_t kLowHalves = 0x0f0f0f0f;
    if (format_.code_bits == 8) return void(std::memcpy(start(0, row), codes, padded_length));
    auto* low = reinterpret_cast<uint32_t*>(start(0, row));
    const auto four_from = [&](int64_t i) {
      uint32_t four = 0;
      std::memcpy(&four, codes + i, sizeof(four));
      return four;
    };
    for (int64_t i = 0; i < padded_length; i += kCodesInRun)
      low[i / kCodesInRun] = (four_from(i) & kLowHalves) | (four_from(i + 4) & kLowHalves) << 4;
    const int bits = format_.high_bits();
    if (bits == 0) return;
    auto* high = reinterpret_cast<uint32_t*>(start(1, row));
    for (int64_t i = 0; i < padded_length;) {
      uint32_t word = 0;
      for (int shift = 0; shift < 4 && i < padded_length; shift += bits, i += kCodesInRun)
        word |= ((four_from(i) >> 4 & kLowHalves) | (four_from(i + 4) & ~kLowHalves)) << shift;
      *high++ = word;
    }
  }

 private:
  uint8_t* start(size_t plane, int64_t row) const {
    if (plane >= row_bytes_.size()) return nullptr;
    return bytes.as<uint8_t>() + offsets_[plane] + row * row_bytes_[plane];
  }

  WeightFormat format_;
  Extents offsets_;
  Extents row_bytes_;

 public:
  int64_t padded_length;
  Array bytes;
};

// Calls `work` on several threads with up to a panel of dense rows, and the number of the first.
void for_each_panel(const StoredArray& array, DType dtype,
                    const std::function<void(const Array&, int64_t)>& work) {
  for_each_piece(array, 0, [&](const Array& piece, int64_t first) {
    parallel_for(piece.shape[0], Panel::kRows, [&](int64_t begin, int64_t end) {
      for (; begin < end; begin += Panel::kRows)
        work(dense(rows_of(piece, begin, std::min<int64_t>(Panel::kRows, end - begin)), dtype),
             first + begin);
    });
  });
}

// The same group of each row of a panel is rounded at once.
void round_panel(const Array& rows, int64_t first, const WeightFormat& format,
                 const std::vector<float>& multipliers, const EncodedRows& out) {
  constexpr int64_t kRows = Panel::kRows;
  const int64_t count = rows.shape[0];
  const int64_t length = rows.shape[1];
  const int64_t size = format.group_size;
  const bool is_fitted = format == fitted_format(format.code_bits, format.group_size);
  const int64_t scale_bytes = is_fitted ? 2 : 4;
  std::vector<float> weights(size * kRows);
  std::vector<uint8_t> group_codes(size * kRows);
  std::vector<uint8_t> codes(count * out.padded_length);
  std::array<uint32_t, kRows> scales{};
  const Groups groups{weights.data(), size, format.code_bits, group_codes.data(), scales.data()};
  for (int64_t start = 0; start < length; start += size) {
    for (int64_t i = 0; i < size; ++i) {
      const int64_t at = std::min(start + i, length - 1);  // A short group repeats its last.
      const float* column = rows.as<float>() + at;
      for (int64_t row = 0; row < count; ++row)
        weights[i * kRows + row] = column[row * length] * multipliers[at];
    }
    if (!is_fitted) {
      simd().weights->round_min_max(groups);
    } else if (!simd().weights->round_fitted(groups)) {
      fail(
          "int4 cannot hold a weight that is not finite, or is above 2^24. Name its module in "
          "weights_exempt_paths");
    }
    for (int64_t row = 0; row < count; ++row) {
      uint8_t* own = &codes[row * out.padded_length + start];
      const uint8_t* column = &group_codes[row];
      for (int64_t i = 0; i < size; ++i) own[i] = column[i * kRows];
      std::memcpy(out.scales(0, first + row) + start / size * scale_bytes, &scales[row],
                  scale_bytes);
    }
  }
  for (int64_t row = 0; row < count; ++row)
    out.store_codes(first + row, &codes[row * out.padded_length]);
}

std::vector<float> floats_of(const StoredArray& vector) {
  const Array values = dense(vector.read(), DType::Float32);
  return {values.as<float>(), values.as<float>() + values.size()};
}

Array round_rows(const WeightFormat& format, std::span<const StoredArray> inputs) {
  const int64_t length = inputs[0].shape.back();
  std::vector<float> multipliers =
      inputs.size() > 1 ? floats_of(inputs[1]) : std::vector(length, 1.F);
  for (float& each : multipliers) each = 1 / each;
  const EncodedRows out(format, count_rows(inputs[0]), length, true);
  for_each_panel(inputs[0], DType::Float32, [&](const Array& rows, int64_t first) {
    round_panel(rows, first, format, multipliers, out);
  });
  return out.bytes;
}

Array pack_rows(const WeightFormat& format, int64_t least, const StoredArray& integers) {
  const int64_t length = integers.shape.back();
  const EncodedRows out(format, count_rows(integers), length, false);
  for_each_panel(integers, integers.dtype, [&](const Array& rows, int64_t first) {
    std::vector<uint8_t> codes(out.padded_length);
    for (int64_t row = 0; row < rows.shape[0]; ++row) {
      const uint8_t* given = rows.as<uint8_t>() + row * length;
      std::transform(given, given + length, codes.begin(), [&](uint8_t x) { return x - least; });
      if (std::reduce(codes.begin(), codes.end(), 0, std::bit_or()) > format.largest_code())
        fail("a quantised weight lies outside the quant_min and quant_max that are given for it");
      out.store_codes(first + row, codes.data());
    }
  });
  return out.bytes;
}

Array unblock_rows(const BlockType& type, const StoredArray& blocks) {
  const int64_t count = blocks.shape.back() / type.bytes;
  const EncodedRows out(type.format, count_rows(blocks), count * type.weights, true);
  for_each_panel(blocks, DType::UInt8, [&](const Array& rows, int64_t first) {
    std::vector<uint8_t> codes(out.padded_length);
    for (int64_t row = 0; row < rows.shape[0]; ++row) {
      split_blocks(type, rows.as<uint8_t>() + row * rows.shape[1], count, codes.data(),
                   {out.scales(0, first + row), out.scales(1, first + row)});
      out.store_codes(first + row, codes.data());
    }
  });
  return out.bytes;
}

// Appends rows from all over `matrix`, as the squares of their distances from their mean.
void sample_deviations(const StoredArray& matrix, int64_t every, std::vector<float>& squares) {
  const int64_t length = matrix.shape.back();
  const size_t start = squares.size();
  for_each_piece(matrix, 0, [&](const Array& piece, int64_t first) {
    for (int64_t row = round_up(first, every) - first; row < piece.shape[0]; row += every) {
      squares.resize(squares.size() + length);
      convert_into(row_of(piece, row), DType::Float32,
                   reinterpret_cast<std::byte*>(&squares[squares.size() - length]));
    }
  });
  std::vector<float> mean(length);
  const float share = 1.F / static_cast<float>(ceil_div(count_rows(matrix), every));
  for (size_t at = start; at < squares.size(); at += length)
    simd().add_scaled(&squares[at], 1, share, mean.data(), length);
  for (size_t at = start; at < squares.size(); at += length) {
    float* row = &squares[at];
    simd().subtract(row, mean.data(), row, static_cast<int>(length));
    simd().multiply(row, row, row, static_cast<int>(length));
  }
}

// Each over the median, kept within bounds, and to a power. One that is no number counts as usual.
std::vector<float> tempered(std::vector<float> values, float least, float most, float power) {
  std::vector<float> finite = values;
  std::erase_if(finite, [](float x) { return !std::isfinite(x); });
  std::ranges::sort(finite);
  const float median = finite.empty() ? 0 : finite[finite.size() / 2];
  for (float& x : values)
    x = median > 0 && std::isfinite(x) ? std::pow(std::clamp(x / median, least, most), power) : 1;
  return values;
}

// A column that varies little tends to meet large inputs, and gets a finer grid, as in SINQ (Muller
// et al., 2025). So does one whose input a norm enlarges. The powers gave the least error in the
// results of the layers of two small language models.
Array find_column_scales(std::span<const StoredArray> inputs) {
  constexpr int64_t kSampledRows = 1024;
  constexpr int kRounds = 3;
  constexpr float kLeastScale = 1.F / 128;
  const int64_t length = inputs[0].shape[0];
  const int count = static_cast<int>(length);
  int64_t rows = 0;
  for (const StoredArray& matrix : inputs.subspan(1)) rows += count_rows(matrix);
  std::vector<float> squares;
  squares.reserve((std::min(rows, kSampledRows) + inputs.size()) * length);
  // An odd distance does not keep to one place in each head.
  for (const StoredArray& matrix : inputs.subspan(1))
    sample_deviations(matrix, ceil_div(rows, kSampledRows) | 1, squares);

  // Rows and columns are evened out in turn, so that no large row speaks for a column.
  std::vector<float> variances(length, 1);
  const Array evened =
      Array::allocate(DType::Float32, {length});  // The order of a sum goes by its address.
  for (int round = 0; round < kRounds; ++round) {
    std::vector<float> next(length, std::numeric_limits<float>::min());
    for (size_t at = 0; at < squares.size(); at += length) {
      simd().divide(&squares[at], variances.data(), evened.as<float>(), count);
      if (const float total = simd().sum(evened.as<float>(), count); std::isnormal(total))
        simd().add_scaled(&squares[at], 1, 1 / total, next.data(), length);
    }
    variances = std::move(next);
  }
  std::vector<float> scales = tempered(variances, 1.F / 16, 64, 0.375F);
  const std::vector<float> sizes = tempered(floats_of(inputs[0]), 0.25F, 64, 0.4F);
  simd().divide(scales.data(), sizes.data(), scales.data(), count);
  // None above 1, so that no input outgrows half precision.
  const float largest = std::ranges::max(scales);
  for (float& scale : scales) scale = std::max(scale / largest, kLeastScale);
  return dense({DType::Float32, {length}, {1}, reinterpret_cast<std::byte*>(scales.data())},
               DType::BFloat16);
}

}  // namespace

Array run_encode(const prim::Encode& how, std::span<const StoredArray> inputs) {
  using enum prim::Encode::Kind;
  switch (how.kind) {
    case ColumnScales: return find_column_scales(inputs);
    case Round: return round_rows(how.format, inputs);
    case Pack: return pack_rows(how.format, how.start, inputs[0]);
    default: return unblock_rows(*block_type_of(how.format), inputs[0]);
  }
}

}  // namespace pumice::cpu
