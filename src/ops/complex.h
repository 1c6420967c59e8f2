// A complex tensor is floats with a last axis of 2, which are called pairs.
#pragma once

#include "ops/call.h"

namespace pumice::ops {

struct Parts {
  Value real;
  Value imaginary;
};

Parts parts_of(Value pairs);
/// The parts are broadcast together.
Value pairs_of(const Parts& parts);
Value conjugate(Value pairs);

inline Parts operator*(const Parts& a, const Parts& b) {
  return {a.real * b.real - a.imaginary * b.imaginary, a.real * b.imaginary + a.imaginary * b.real};
}

Parts operator/(const Parts& a, const Parts& b);
Value magnitude(const Parts& z);
Parts polar(Value length, Value angle);

/// That of the parts of the call's complex arguments and results.
DType part_dtype(const Call& call);
/// A tensor or a number, real or complex, with parts of `dtype`.
Parts parts_of(const Call& call, std::string_view name, DType dtype);
/// A tensor of either kind in at least float32, with a last axis of 1 if it is real.
Value with_parts_axis(const Call& call, std::string_view name);

}  // namespace pumice::ops
