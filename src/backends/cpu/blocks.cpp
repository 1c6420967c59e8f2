#include "backends/cpu/blocks.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>

#include "backends/cpu/simd.h"
#include "base/fail.h"
#include "base/os/processor.h"
#include "base/threads.h"
#include "ir/tensor_type.h"

namespace pumice::cpu {

extern const SimdLoops kBaselineLoops, kAvx2Loops, kAvx512Loops;

const SimdLoops& simd() {
#if defined(__x86_64__) || defined(_M_X64)
  static const os::VectorInstructions widest = os::vector_instructions();
  if (widest == os::VectorInstructions::Avx512) return kAvx512Loops;
  if (widest == os::VectorInstructions::Avx2) return kAvx2Loops;
#endif
  return kBaselineLoops;
}

namespace {

// Calls `work(start, count)` for long runs of [0, bytes).
void for_each_stretch(int64_t bytes, const std::function<void(int64_t, int64_t)>& work) {
  constexpr int64_t kLargestSerialCopy = 3 << 18;
  constexpr int64_t kStretch = 1 << 16;
  if (bytes <= kLargestSerialCopy) return work(0, bytes);
  parallel_for(bytes, kStretch, [&](int64_t begin, int64_t end) {
    for (; begin < end; begin += kStretch) work(begin, std::min(kStretch, end - begin));
  });
}

template <typename To, typename From>
To narrow(From value) {
  if constexpr (std::is_floating_point_v<From> && std::is_integral_v<To>) {
    // Out of range, the conversion would be undefined.
    return static_cast<To>(std::abs(value) < 0x1p63 ? static_cast<int64_t>(value)
                                                    : std::numeric_limits<int64_t>::min());
  } else {
    return static_cast<To>(value);
  }
}

template <typename From, typename To>
void convert_run(const void* source, int64_t stride, int64_t count, void* target) {
  const auto* in = static_cast<const From*>(source);
  auto* out = static_cast<To*>(target);
  if (stride == 0) {
    std::fill_n(out, count, narrow<To>(*in));
  } else if (stride == 1) {
    for (int64_t i = 0; i < count; ++i) out[i] = narrow<To>(in[i]);
  } else {
    for (int64_t i = 0; i < count; ++i) out[i] = narrow<To>(in[i * stride]);
  }
}

// Booleans are read as bytes, and the half types are dealt with before this.
template <typename Function>
void with_element_type(DType dtype, const Function& function) {
  switch (dtype) {
    case DType::Int8: return function(int8_t{});
    case DType::Int16: return function(int16_t{});
    case DType::Int32: return function(int32_t{});
    case DType::Int64: return function(int64_t{});
    case DType::Float32: return function(float{});
    case DType::Float64: return function(double{});
    default: return function(uint8_t{});
  }
}

uint16_t to_bfloat16(float value) {
  constexpr uint16_t kNaN = 0x7fc0;
  const auto bits = std::bit_cast<uint32_t>(value);
  return std::isnan(value) ? kNaN : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

template <typename Work>
void with_word_of(DType dtype, const Work& work) {
  switch (size_of(dtype)) {
    case 1: return work(uint8_t{});
    case 2: return work(uint16_t{});
    case 4: return work(uint32_t{});
    default: return work(uint64_t{});
  }
}

}  // namespace

void for_each_block(int64_t size, const std::function<void(int64_t, int)>& work) {
  parallel_for(size, kWorthAThread, [&](int64_t begin, int64_t end) {
    for (int64_t start = begin; start < end; start += kBlock) {
      work(start, static_cast<int>(std::min<int64_t>(kBlock, end - start)));
    }
  });
}

BlockReader::BlockReader(const Array& array)
    : array_{array.dtype, {}, {}, array.data, array.owner} {
  for (int axis = 0; axis < array.rank(); ++axis) {
    if (array.shape[axis] == 1) continue;
    if (array_.rank() > 0 && array_.strides.back() == array.strides[axis] * array.shape[axis]) {
      array_.shape.back() *= array.shape[axis];
      array_.strides.back() = array.strides[axis];
    } else {
      array_.shape.push_back(array.shape[axis]);
      array_.strides.push_back(array.strides[axis]);
    }
  }
  if (array_.rank() == 0) array_.shape = array_.strides = {1};
}

template <typename Visit>
void BlockReader::for_each_run(int64_t start, int64_t count, const Visit& visit) const {
  const int last = array_.rank() - 1;
  std::array<int64_t, kMaxRank> position;
  int64_t offset = 0;
  for (int axis = last; axis >= 0; --axis) {
    position[axis] = axis == 0 ? start : start % array_.shape[axis];
    start = axis == 0 ? 0 : start / array_.shape[axis];
    offset += position[axis] * array_.strides[axis];
  }
  for (int64_t done = 0; done < count;) {
    const int64_t length = std::min(count - done, array_.shape[last] - position[last]);
    visit(offset, array_.strides[last], length, done);
    done += length;
    offset -= position[last] * array_.strides[last];
    position[last] = 0;
    for (int axis = last - 1; axis >= 0; --axis) {
      offset += array_.strides[axis];
      if (++position[axis] < array_.shape[axis]) break;
      offset -= position[axis] * array_.strides[axis];
      position[axis] = 0;
    }
  }
}

void BlockReader::copy(int64_t start, int64_t count, std::byte* out) const {
  with_word_of(array_.dtype, [&]<typename Word>(Word) {
    for_each_run(start, count, [&](int64_t offset, int64_t stride, int64_t length, int64_t done) {
      convert_run<Word, Word>(array_.as<Word>() + offset, stride, length,
                              out + done * sizeof(Word));
    });
  });
}

void BlockReader::overwrite(int64_t start, int64_t count, const std::byte* in) const {
  with_word_of(array_.dtype, [&]<typename Word>(Word) {
    for_each_run(start, count, [&](int64_t offset, int64_t stride, int64_t length, int64_t done) {
      const std::byte* from = in + done * sizeof(Word);
      Word* to = array_.as<Word>() + offset;
      if (stride == 1) {
        std::memcpy(to, from, length * sizeof(Word));
        return;
      }
      for (int64_t i = 0; i < length; ++i)
        std::memcpy(to + i * stride, from + i * sizeof(Word), sizeof(Word));
    });
  });
}

template <typename T>
const T* BlockReader::read(int64_t start, int count, T* scratch) const {
  if (is_half(array_.dtype)) {
    std::array<uint16_t, kBlock> halves;
    std::array<float, kBlock> floats;
    copy(start, count, reinterpret_cast<std::byte*>(halves.data()));
    if (array_.dtype == DType::Float16) {
      simd().from_half(halves.data(), floats.data(), count);
    } else {
      for (int i = 0; i < count; ++i) floats[i] = std::bit_cast<float>(uint32_t{halves[i]} << 16);
    }
    convert_run<float, T>(floats.data(), 1, count, scratch);
    return scratch;
  }
  const T* values = scratch;
  with_element_type(array_.dtype, [&]<typename Element>(Element) {
    for_each_run(start, count, [&](int64_t offset, int64_t stride, int64_t length, int64_t done) {
      if (std::is_same_v<Element, T> && stride == 1 && length == count) {
        values = array_.as<T>() + offset;
      } else {
        convert_run<Element, T>(array_.as<Element>() + offset, stride, length, scratch + done);
      }
    });
  });
  return values;
}

template <typename T>
void write_block(const T* values, int count, DType dtype, std::byte* out) {
  if (dtype == DType::Bool) {
    for (int i = 0; i < count; ++i) out[i] = static_cast<std::byte>(values[i] != 0);
  } else if (!is_half(dtype)) {
    with_element_type(
        dtype, [&]<typename Element>(Element) { convert_run<T, Element>(values, 1, count, out); });
  } else {
    std::array<float, kBlock> floats;
    convert_run<T, float>(values, 1, count, floats.data());
    auto* halves = reinterpret_cast<uint16_t*>(out);
    if (dtype == DType::Float16) return simd().to_half(floats.data(), halves, count);
    std::transform(floats.data(), floats.data() + count, halves, to_bfloat16);
  }
}

template const float* BlockReader::read(int64_t, int, float*) const;
template const double* BlockReader::read(int64_t, int, double*) const;
template const int64_t* BlockReader::read(int64_t, int, int64_t*) const;
template void write_block(const float*, int, DType, std::byte*);
template void write_block(const double*, int, DType, std::byte*);
template void write_block(const int64_t*, int, DType, std::byte*);

void copy_bytes(const std::byte* from, int64_t bytes, std::byte* to) {
  for_each_stretch(
      bytes, [&](int64_t start, int64_t count) { std::memcpy(to + start, from + start, count); });
}

void convert_into(const Array& source, DType dtype, std::byte* out, std::optional<Part> part) {
  const Part own = part.value_or(Part{0, source.size()});
  if (is_complex(source.dtype) != is_complex(dtype))
    fail("{} cannot be converted to {}", name_of(source.dtype), name_of(dtype));
  if (is_complex(dtype))
    return convert_into(as_real(source), part_of(dtype), out, Part{2 * own.first, 2 * own.count});
  if (own.count == 0) return;
  const auto width = static_cast<int64_t>(size_of(dtype));
  if (dtype == source.dtype && source.is_contiguous())
    return copy_bytes(source.element(own.first), own.count * width, out);
  const BlockReader reader(source);
  with_compute_type(source.dtype, [&]<typename T>(T) {
    for_each_block(own.count, [&](int64_t start, int count) {
      if (dtype == source.dtype) return reader.copy(own.first + start, count, out + start * width);
      std::array<T, kBlock> scratch;
      write_block(reader.read(own.first + start, count, scratch.data()), count, dtype,
                  out + start * width);
    });
  });
}

bool round_to_half(const Array& source, std::byte* out, std::optional<Part> part) {
  const Part own = part.value_or(Part{0, source.size()});
  std::atomic<bool> all_fit = true;
  const auto convert = [&](const float* values, int64_t start, int64_t count) {
    if (!simd().to_half_in_range(values, reinterpret_cast<uint16_t*>(out) + start,
                                 static_cast<int>(count)))
      all_fit = false;
  };
  if (source.is_contiguous()) {
    constexpr int64_t kWidth = sizeof(float);
    for_each_stretch(own.count * kWidth, [&](int64_t start, int64_t bytes) {
      convert(source.as<float>() + own.first + start / kWidth, start / kWidth, bytes / kWidth);
    });
    return all_fit;
  }
  const BlockReader reader(source);
  for_each_block(own.count, [&](int64_t start, int count) {
    std::array<float, kBlock> scratch;
    convert(reader.read(own.first + start, count, scratch.data()), start, count);
  });
  return all_fit;
}

Array dense(const Array& source, DType dtype) {
  if (dtype == source.dtype && source.is_contiguous()) {
    return {dtype, source.shape, row_major_strides(source.shape), source.data, source.owner};
  }
  Array result = Array::allocate(dtype, source.shape);
  convert_into(source, dtype, result.data);
  return result;
}

Tensor copy_of(const Array& array) {
  Tensor tensor(array.dtype, array.shape);
  convert_into(array, array.dtype, tensor.data<std::byte>());
  return tensor;
}

Array filled(DType dtype, const Extents& shape, Number value) {
  Array array = Array::allocate(dtype, {});
  std::visit([&](auto number) { write_block(&number, 1, dtype, array.data); }, value);
  array.shape = shape;
  array.strides.assign(shape.size(), 0);
  return array;
}

Array permuted(Array array, const std::vector<int>& order) {
  const Array original = array;
  for (int axis = 0; axis < array.rank(); ++axis) {
    array.shape[axis] = original.shape[order[axis]];
    array.strides[axis] = original.strides[order[axis]];
  }
  return array;
}

}  // namespace pumice::cpu
