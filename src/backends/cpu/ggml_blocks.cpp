// Where ggml's blocks keep their numbers. Eight bytes are worked on at once.
#include "backends/cpu/ggml_blocks.h"

#include <algorithm>
#include <cstring>

namespace pumice::cpu {
namespace {

constexpr uint64_t kLowestBits = 0x0101010101010101;

// `bits` bits of each of eight bytes, from `shift` up.
uint64_t fields_at(const uint8_t* bytes, int shift, int bits) {
  uint64_t eight = 0;
  std::memcpy(&eight, bytes, sizeof(eight));
  return eight >> shift & kLowestBits * ((1 << bits) - 1);
}

// Byte `i` is bit `i` of `bits`.
uint64_t spread_bits(uint8_t bits) {
  constexpr uint64_t kOwnBit = 0x8040201008040201;
  return ((bits * kLowestBits & kOwnBit) + kLowestBits * 0x7f) >> 7 & kLowestBits;
}

// `eight_from(i)` gives the codes from `i` on.
void store_codes(uint8_t* codes, int count, const auto& eight_from) {
  for (int i = 0; i < count; i += 8) {
    const uint64_t eight = eight_from(i);
    std::memcpy(codes + i, &eight, sizeof(eight));
  }
}

// Scales, the fifth bits if there are any, and then the codes.
void split_small(const BlockType& type, const uint8_t* block, uint8_t* codes, uint8_t*& scales) {
  const int bits = type.format.code_bits;
  const int scale_bytes = type.bytes - type.weights * bits / 8;
  scales = std::copy_n(block, scale_bytes, scales);
  const uint8_t* after = block + scale_bytes;
  store_codes(codes, type.weights, [&](int i) {
    if (bits == 8) return fields_at(after + i, 0, 8) ^ kLowestBits << 7;  // They are signed.
    if (bits == 4) return fields_at(after + i % 16, i / 16 * 4, 4);
    return fields_at(after + 4 + i % 16, i / 16 * 4, 4) | spread_bits(after[i / 8]) << 4;
  });
}

// Two halves, 12 bytes of small factors, the fifth bits if there are any, and then the codes.
void split_two_levels(const BlockType& type, const uint8_t* block, uint8_t* codes, uint8_t*& inner,
                      uint8_t*& outer) {
  outer = std::copy_n(block, 4, outer);
  const uint8_t* small = block + 4;
  for (int j = 0; j < 8; ++j) {
    *inner++ = j < 4 ? small[j] & 63 : (small[j + 4] & 15) | small[j - 4] >> 6 << 4;
    *inner++ = j < 4 ? small[j + 4] & 63 : small[j + 4] >> 4 | small[j] >> 6 << 4;
  }
  const bool has_fifth = type.format.code_bits == 5;
  const uint8_t* high = small + 12;
  const uint8_t* low = high + (has_fifth ? 32 : 0);
  store_codes(codes, type.weights, [&](int i) {
    return fields_at(low + i / 64 * 32 + i % 32, i / 32 % 2 * 4, 4) |
           (has_fifth ? fields_at(high + i % 32, i / 32, 1) << 4 : 0);
  });
}

// The low four bits, the high two, 16 small factors and a half.
void split_six_bits(const BlockType& type, const uint8_t* block, uint8_t* codes, uint8_t*& inner,
                    uint8_t*& outer) {
  const uint8_t* high = block + 128;
  inner = std::copy_n(high + 64, 16, inner);
  outer = std::copy_n(high + 80, 2, outer);
  store_codes(codes, type.weights, [&](int i) {
    return fields_at(block + i / 128 * 64 + i % 64, i / 64 % 2 * 4, 4) |
           fields_at(high + i / 128 * 32 + i % 32, i / 32 % 4 * 2, 2) << 4;
  });
}

}  // namespace

void split_blocks(const BlockType& type, const uint8_t* blocks, int64_t count, uint8_t* codes,
                  std::array<uint8_t*, 2> scales) {
  for (int64_t i = 0; i < count; ++i, blocks += type.bytes, codes += type.weights) {
    if (type.weights == type.format.group_size) {
      split_small(type, blocks, codes, scales[0]);
    } else if (type.format.code_bits == 6) {
      split_six_bits(type, blocks, codes, scales[0], scales[1]);
    } else {
      split_two_levels(type, blocks, codes, scales[0], scales[1]);
    }
  }
}

}  // namespace pumice::cpu
