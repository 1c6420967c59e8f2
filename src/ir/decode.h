// What prim::Decode means. Every format is `weight = code * step + base`, with an unsigned code for
// each weight and a step and base for each group of them along the last axis.
//
// All formats store codes alike, in int32 words, and pad each row to whole groups. Codes of 8 bits
// are bytes in order. Otherwise a word has the low four bits of eight: code `i` in byte `i % 4`,
// and in its half `i / 4`. With `n` more bits, one word of a second plane serves `4 / n` of those
// words: for word `j`, the bits lie `j * n` up in the same half of the same byte. So a few
// operations on whole words give four codes as bytes.
#pragma once

#include "ir/value.h"

namespace pumice {

constexpr int kWordBits = 32;
/// The low plane has so many codes in a word, or in two. It divides every group.
constexpr int kCodesInRun = 8;

/// How a family of formats stores its scales. A new one is a class in weight_formats.cpp, and every
/// back end and template follows from that. Its functions may use only views and maps.
class Packing {
 public:
  /// Of float32 and of shape [leading..., groups].
  struct Lines {
    Value step;
    Value base;
  };

  virtual ~Packing() = default;
  /// The types of the planes of scales for one row.
  virtual std::vector<TensorType> row_types(const WeightFormat& format,
                                            const Expr& groups) const = 0;
  virtual Lines lines(const WeightFormat& format, const Values& scales) const = 0;
};

bool is_possible(const WeightFormat& format);

/// The types of the inputs of a Decode that gives `shape`.
std::vector<TensorType> coded_types(const WeightFormat& format, const Shape& shape);

Value decode(const prim::Decode& how, const Values& planes, const TensorType& type);

/// Where in its word the field of 4 or 8 bits lies that has the code at `position` of a row.
inline Expr shift_of_field(const Expr& position, int field_bits) {
  return position % 4 * 8 + (field_bits == 4 ? position % kCodesInRun / 4 * 4 : 0);
}

/// A Decode in plain primitives. All the nodes that are named here have its shape.
struct Decoding {
  Graph graph;  // Its inputs are those of the Decode.
  std::vector<NodeId> inputs;
  /// A code is `field_bits` of `word`, from bit `shift` up.
  NodeId word;
  Expr shift;
  int field_bits;
  /// These are float32.
  NodeId code;
  NodeId step;
  NodeId base;
  NodeId weight;
};

Decoding define_decoding(const WeightFormat& format, const Shape& shape);

}  // namespace pumice
