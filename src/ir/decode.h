// What prim::Decode means. Every format is `weight = code * step + base`, with an unsigned code for
// each weight and a step and base for each group of them along the last axis.
#pragma once

#include <array>

#include "ir/value.h"

namespace pumice {

constexpr int kWordBits = 32;

/// How a family of formats stores its numbers. A new one is a class in weight_formats.cpp, and
/// every back end and template follows from that. Its functions may use only views and maps.
class Packing {
 public:
  /// Each weight's code is `code_bits` of its int32 `word`, from bit `shift` up.
  struct Field {
    Value word;
    Expr shift;  // in terms of the weights' axes
  };
  /// Floating, and of shape [leading..., groups].
  struct Lines {
    Value step;
    Value base;
  };

  virtual ~Packing() = default;
  virtual std::string_view name() const = 0;
  /// The types of the codes and of the scales of one row, which has `length` weights.
  virtual std::array<TensorType, 2> row_types(const WeightFormat& format,
                                              const Expr& length) const = 0;
  virtual Field field(const WeightFormat& format, Value codes, const Shape& shape) const = 0;
  virtual Lines lines(const WeightFormat& format, Value scales) const = 0;
};

/// The types of the inputs of a Decode that gives `shape`.
std::array<TensorType, 2> coded_types(const WeightFormat& format, const Shape& shape);

Value decode(const prim::Decode& how, Value codes, Value scales, const Shape& shape);

/// A Decode in plain primitives. All the nodes that are named here have its shape.
struct Decoding {
  Graph graph;  // Its inputs are those of the Decode.
  std::array<NodeId, 2> inputs;
  NodeId word;
  Expr shift;
  /// These are float32.
  NodeId code;
  NodeId step;
  NodeId base;
  NodeId weight;
};

Decoding define_decoding(const WeightFormat& format, const Shape& shape);

}  // namespace pumice
