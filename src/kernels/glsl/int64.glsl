// int64 as a pair of words, the low one first, which every device can compute on.

bool is_negative(uvec2 x) { return int(x.y) < 0; }
uvec2 to_int64(int x) { return uvec2(x, x >> 31); }

uvec2 op_not(uvec2 x) { return ~x; }
uvec2 op_and(uvec2 a, uvec2 b) { return a & b; }
uvec2 op_or(uvec2 a, uvec2 b) { return a | b; }
uvec2 op_xor(uvec2 a, uvec2 b) { return a ^ b; }
uvec2 op_add(uvec2 a, uvec2 b) { return uvec2(a.x + b.x, a.y + b.y + uint(a.x + b.x < a.x)); }
uvec2 op_sub(uvec2 a, uvec2 b) { return uvec2(a.x - b.x, a.y - b.y - uint(a.x < b.x)); }
uvec2 op_neg(uvec2 x) { return op_sub(uvec2(0), x); }
uvec2 op_abs(uvec2 x) { return is_negative(x) ? op_neg(x) : x; }
uvec2 op_mul(uvec2 a, uvec2 b) {
  uint high, low;
  umulExtended(a.x, b.x, high, low);
  return uvec2(low, high + a.x * b.y + a.y * b.x);
}

bool op_equal(uvec2 a, uvec2 b) { return a == b; }
bool op_less(uvec2 a, uvec2 b) { return int(a.y) < int(b.y) || (a.y == b.y && a.x < b.x); }
bool op_less_equal(uvec2 a, uvec2 b) { return !op_less(b, a); }
uvec2 op_min(uvec2 a, uvec2 b) { return op_less(a, b) ? a : b; }
uvec2 op_max(uvec2 a, uvec2 b) { return op_less(a, b) ? b : a; }

uvec2 op_shift_left(uvec2 a, uvec2 b) {
  if (b.y != 0u || b.x >= 64u) return uvec2(0);
  if (b.x >= 32u) return uvec2(0, a.x << (b.x - 32u));
  return b.x == 0u ? a : uvec2(a.x << b.x, a.y << b.x | a.x >> (32u - b.x));
}
uvec2 op_shift_right(uvec2 a, uvec2 b) {
  uint count = b.y != 0u ? 63u : min(b.x, 63u);
  if (count >= 32u) return to_int64(int(a.y) >> (count - 32u));
  return count == 0u ? a : uvec2(a.x >> count | a.y << (32u - count), int(a.y) >> count);
}

uvec2 op_div(uvec2 a, uvec2 b) {
  if (b == uvec2(0)) return b;
  uvec2 quotient = op_abs(a), divisor = op_abs(b), rest = uvec2(0);
  if (quotient.y == 0u && divisor.y == 0u) {
    quotient.x /= divisor.x;
  } else {
    // The dividend shifts out at the top as the quotient shifts in at the bottom.
    for (int bit = 0; bit < 64; ++bit) {
      rest = uvec2(rest.x << 1 | quotient.y >> 31, rest.y << 1 | rest.x >> 31);
      bool fits = rest.y > divisor.y || (rest.y == divisor.y && rest.x >= divisor.x);
      quotient = uvec2(quotient.x << 1 | uint(fits), quotient.y << 1 | quotient.x >> 31);
      if (fits) rest = op_sub(rest, divisor);
    }
  }
  return is_negative(a) == is_negative(b) ? quotient : op_neg(quotient);
}
uvec2 op_rem(uvec2 a, uvec2 b) { return b == uvec2(0) ? b : op_sub(a, op_mul(op_div(a, b), b)); }

uvec2 op_pow(uvec2 x, uvec2 y) {
  uvec2 result = uvec2(1, 0);
  if (is_negative(y) && op_abs(x) != result) return uvec2(0);
  for (; y != uvec2(0); y = uvec2(y.x >> 1 | y.y << 31, y.y >> 1), x = op_mul(x, x)) {
    if ((y.x & 1u) != 0u) result = op_mul(result, x);
  }
  return result;
}

uvec2 op_philox(uvec2 key, uvec2 counter) {
  uvec4 x = uvec4(counter, 0, 0);
  [[unroll]] for (int round = 0; round < 10; ++round, key += uvec2(0x9e3779b9u, 0xbb67ae85u)) {
    uvec2 high, low;
    umulExtended(uvec2(0xd2511f53u, 0xcd9e8d57u), x.xz, high, low);
    x = uvec4(high.y ^ x.y ^ key.x, low.y, high.x ^ x.w ^ key.y, low.x);
  }
  return x.xy;
}

float to_float(uvec2 x) {
  uvec2 magnitude = op_abs(x);
  return with_sign(float(magnitude.y) * 4294967296.0 + float(magnitude.x), is_negative(x));
}
uvec2 to_int64(float x) {
  if (!is_finite(x) || abs(x) >= 9223372036854775808.0) return uvec2(0, 0x80000000u);
  float high = floor(abs(x) / 4294967296.0);
  uvec2 magnitude = uvec2(uint(abs(x) - high * 4294967296.0), uint(high));
  return x < 0.0 ? op_neg(magnitude) : magnitude;
}

// An index within [0, extent), or -1.
int checked_index(uvec2 index, int extent, bool wraps_negative) {
  int position = int(index.x) + (wraps_negative && is_negative(index) ? extent : 0);
  return index == to_int64(int(index.x)) && position >= 0 && position < extent ? position : -1;
}
