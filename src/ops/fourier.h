#pragma once

#include "ir/value.h"

namespace pumice::ops {

/// A discrete Fourier transform, with no scaling.
struct Transform {
  /// The input is cut to this, or padded with zeros.
  Expr length;
  /// Of the exponent: -1 forwards, 1 backwards.
  int sign;
  /// The result has only the first so many elements.
  Expr kept;
  bool gives_real = false;
};

/// `x` is [..., N, 1] if real, and [..., N, 2] if complex. The result is of the same form.
Value fourier_transform(Value x, const Transform& how);
/// From reals to their spectrum up to the middle.
Value half_spectrum(Value x, const Expr& length, int sign = -1);
/// From such a half to `length` reals.
Value from_half_spectrum(Value x, const Expr& length, int sign = 1);

}  // namespace pumice::ops
