#pragma once

#include <array>

#include "ir/weight_formats.h"

namespace pumice::cpu {

/// Takes a row of `count` blocks apart, into a byte for each code and the planes of its scales.
void split_blocks(const BlockType& type, const uint8_t* blocks, int64_t count, uint8_t* codes,
                  std::array<uint8_t*, 2> scales);

}  // namespace pumice::cpu
