#include "frontends/npy.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cstring>

#include "base/fail.h"

namespace pumice {
namespace {

constexpr std::string_view kMagic = "\x93NUMPY";

using Code = std::pair<std::string_view, DType>;
constexpr auto kCodes = std::to_array<Code>({{"b1", DType::Bool},
                                             {"u1", DType::UInt8},
                                             {"i1", DType::Int8},
                                             {"i2", DType::Int16},
                                             {"i4", DType::Int32},
                                             {"i8", DType::Int64},
                                             {"f2", DType::Float16},
                                             {"f4", DType::Float32},
                                             {"f8", DType::Float64},
                                             {"c8", DType::Complex64},
                                             {"c16", DType::Complex128}});

// The text after `key`'s colon in the header, which is a Python dict.
std::string_view field(std::string_view header, std::string_view key) {
  const size_t start = header.find_first_not_of(": ", header.find(':', header.find(key)));
  if (start == std::string_view::npos) fail("its header has no {}", key);
  return header.substr(start);
}

Extents read_shape(std::string_view text) {
  Extents shape;
  text = text.substr(0, text.find(')'));
  for (size_t at = 0; (at = text.find_first_not_of("(, ", at)) != std::string_view::npos;) {
    const auto [end, error] =
        std::from_chars(&text[at], text.data() + text.size(), shape.emplace_back());
    if (error != std::errc()) fail("its shape is damaged");
    at = end - text.data();
  }
  return shape;
}

}  // namespace

bool is_npy(const Bytes& file) { return file.text().starts_with(kMagic); }

Array read_npy(const Bytes& file) {
  constexpr size_t kLengthAt = 8;
  const std::string_view text = file.text();
  if (!is_npy(file) || text.size() < kLengthAt + 4) fail("it is not a whole .npy file");
  const size_t length_bytes = text[kMagic.size()] == 1 ? 2 : 4;
  uint32_t length = 0;
  std::memcpy(&length, &text[kLengthAt], length_bytes);
  const size_t start = kLengthAt + length_bytes + length;
  if (start > text.size()) fail("it is truncated inside its header");
  const std::string_view header = text.substr(kLengthAt + length_bytes, length);

  std::string_view descriptor = field(header, "descr").substr(1);
  descriptor = descriptor.substr(0, descriptor.find_first_of("'\""));
  // Token ids are often kept as uint16 or uint32, which become int64.
  const bool is_unsigned = descriptor.ends_with("u2") || descriptor.ends_with("u4");
  const auto code = std::ranges::find_if(kCodes, [&](const Code& known) {
    return descriptor.size() >= 3 && descriptor.substr(2) == known.first.substr(1) &&
           (is_unsigned ? 'i' : descriptor[1]) == known.first[0];
  });
  if (code == kCodes.end()) {
    fail(
        "its dtype is '{}'; accepted are bool, floats, complex numbers, and integers other than "
        "uint64",
        descriptor);
  }
  const Extents shape = read_shape(field(header, "shape"));
  const size_t width = size_of(code->second);
  const size_t bytes = static_cast<size_t>(element_count(shape)) * width;
  if (bytes > text.size() - start) {
    fail("it is truncated: shape {} needs {} bytes and it has {}", shape, bytes,
         text.size() - start);
  }

  Array array = Array::allocate(code->second, shape);
  std::copy_n(file.data.data() + start, bytes, array.data);
  if (descriptor.starts_with('>')) {
    const size_t number = size_of(part_of(array.dtype));
    for (size_t at = 0; at < bytes; at += number)
      std::reverse(array.data + at, array.data + at + number);
  }
  if (is_unsigned) {
    const Array wide = Array::allocate(DType::Int64, shape);
    for (size_t i = 0; i < bytes / width; ++i)
      wide.as<int64_t>()[i] = width == 2 ? array.as<uint16_t>()[i] : array.as<uint32_t>()[i];
    array = wide;
  }
  if (field(header, "fortran_order").starts_with("True")) {
    array.strides = row_major_strides({shape.rbegin(), shape.rend()});
    std::ranges::reverse(array.strides);
  }
  return array;
}

void write_npy(os::OutputFile& file, const Tensor& tensor) {
  constexpr size_t kPreamble = 10;
  constexpr size_t kAlignment = 64;
  const auto code = std::ranges::find(kCodes, tensor.dtype(), &Code::second);
  if (code == kCodes.end()) fail("a .npy file cannot hold {}", name_of(tensor.dtype()));
  std::string header =
      fmt::format("{{'descr': '{}{}', 'fortran_order': False, 'shape': ({}{}), }}",
                  size_of(tensor.dtype()) == 1 ? '|' : '<', code->first,
                  fmt::join(tensor.shape(), ", "), tensor.shape().size() == 1 ? "," : "");
  header.append(kAlignment - 1 - (kPreamble + header.size()) % kAlignment, ' ') += '\n';
  const std::string version_and_length{1, 0, static_cast<char>(header.size() & 0xff),
                                       static_cast<char>(header.size() >> 8)};
  file.write({kMagic, version_and_length, header, {tensor.data<char>(), tensor.nbytes()}});
}

}  // namespace pumice
