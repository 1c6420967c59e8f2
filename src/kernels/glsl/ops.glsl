// Each elementwise op, for each type that it is defined on. Narrow integers are computed as int,
// and both half types as float. Where GLSL leaves a case undefined, PyTorch's result is given.

#define INFINITY uintBitsToFloat(0x7f800000u)
#define NOT_A_NUMBER uintBitsToFloat(0x7fc00000u)
const float PI = 3.14159265358979;

// These look at bits, since a driver may assume that floats are finite.
bool is_nan(float x) { return (floatBitsToUint(x) & 0x7fffffffu) > 0x7f800000u; }
bool is_finite(float x) { return (floatBitsToUint(x) & 0x7fffffffu) < 0x7f800000u; }
bool sign_bit(float x) { return floatBitsToInt(x) < 0; }
float with_sign(float magnitude, bool negative) {
  return uintBitsToFloat(floatBitsToUint(magnitude) | (negative ? 0x80000000u : 0u));
}

// A driver may treat floats as real numbers: to it x - x and x * 0 are 0, and (a + b) - a is b.
// It cannot see through an integer operation with a zero that arrives only with the dispatch.
// `precise` would do as well, but on Metal it becomes a call that is not optimised. The zero must
// not be added: NVIDIA's 580 driver makes a wide multiply of that, and takes two of those for one.
#define LATE_ZERO (uint(first_group) >> 31)
float opaque(float x) { return uintBitsToFloat(floatBitsToUint(x) | LATE_ZERO); }

// The first 12 of the 24 significant bits. The product of two such numbers is exact, so it does not
// matter that a driver may round the product inside an fma.
float leading_bits(float x) { return uintBitsToFloat(floatBitsToUint(x) & 0xfffff000u); }

int floor_div(int a, int b) {
  if (b == 0) return 0;
  uint whole = uint(abs(a)) / uint(abs(b));
  if ((a < 0) == (b < 0)) return int(whole);
  return -int(whole) - int(whole * uint(abs(b)) != uint(abs(a)));
}
int floor_mod(int a, int b) { return b == 0 ? 0 : a - floor_div(a, b) * b; }

// Floats

float op_neg(float x) { return uintBitsToFloat(floatBitsToUint(x) ^ (0x80000000u | LATE_ZERO)); }
float op_abs(float x) { return abs(x); }
float op_floor(float x) { return floor(x); }
float op_round(float x) { return roundEven(x); }
float op_trunc(float x) { return trunc(x); }
// Terms cancel here, so that any earlier or later rounding shows. The operands are hidden in two
// ways, or equal ones would still be seen to be equal.
float op_sub(float a, float b) { return opaque(opaque(a) - uintBitsToFloat(floatBitsToUint(b) ^ LATE_ZERO)); }
float op_min(float a, float b) { return a < b || is_nan(a) ? a : b; }
float op_max(float a, float b) { return a > b || is_nan(a) ? a : b; }
bool op_equal(float a, float b) { return a == b && !is_nan(a); }
bool op_less(float a, float b) { return a < b; }
bool op_less_equal(float a, float b) { return a <= b; }
float op_exp(float x) { return is_nan(x) ? x : exp(x); }
float op_rsqrt(float x) { return x < 0.0 ? NOT_A_NUMBER : inversesqrt(x); }

// Division and roots may be a few units off in the last place, which shows once the result is
// rounded to a whole number. A short estimate leaves an exact remainder, which corrects it, unless
// that is so small that it may be flushed to zero.
const float LEAST_REFINED = 1e-27;
float op_div(float a, float b) {
  // Vulkan divides only by numbers between 2^-126 and 2^126.
  float scale = abs(b) > 1e19 ? 1.0 / 4294967296.0 : abs(b) < 5e-20 ? 18446744073709551616.0 : 1.0;
  a = opaque(a * scale), b *= scale;
  float reciprocal = 1.0 / b, estimate = a * reciprocal;
  float first = leading_bits(estimate), b_first = leading_bits(b);
  float rest = opaque(a - first * b_first) - first * (b - b_first);
  float refined = first + rest * reciprocal;
  return is_finite(refined) && min(abs(a), abs(estimate)) > LEAST_REFINED ? refined : estimate;
}
// For a divisor of 1 + exp(x), which is a few units off itself. It takes a quarter of the instructions.
float logistic_div(float a, float b) {
  float scale = b > 1e19 ? 1.0 / 4294967296.0 : 1.0;
  return opaque(a * scale) * (1.0 / (b * scale));
}
float op_sqrt(float x) {
  x = opaque(x);
  float estimate = sqrt(x), first = leading_bits(estimate);
  float refined = first + opaque(x - first * first) / (first + estimate);
  return x < 0.0 ? NOT_A_NUMBER : is_finite(refined) && x > LEAST_REFINED ? refined : estimate;
}

float op_rem(float a, float b) {
  if (!is_finite(a) || is_nan(b) || b == 0.0) return NOT_A_NUMBER;
  // Long division in binary, in which each subtraction is exact.
  float rest = abs(a);
  float divisor = abs(b);
  for (int i = 0; i < 280 && rest >= divisor; ++i) {
    int rest_exponent, divisor_exponent;
    frexp(rest, rest_exponent);
    float step = ldexp(2.0 * frexp(divisor, divisor_exponent), rest_exponent - 1);
    rest -= step > rest ? 0.5 * step : step;
  }
  return with_sign(rest, sign_bit(a));
}

// log(1 + x) as 2 atanh(x / (2 + x)), where the built-in loses its relative accuracy.
float log_near_one(float x) {
  float s = x / (2.0 + x), z = s * s;
  return 2.0 * s * (1.0 + z * (1.0 / 3.0 + z * (0.2 + z * (1.0 / 7.0 + z / 9.0))));
}
float op_log(float x) {
  if (x <= 0.0) return x == 0.0 ? -INFINITY : NOT_A_NUMBER;
  return !is_finite(x) ? x : abs(x - 1.0) < 0.3 ? log_near_one(opaque(x) - 1.0) : log(x);
}
float op_log1p(float x) { return abs(x) < 0.3 ? log_near_one(x) : op_log(1.0 + x); }
float op_expm1(float x) {
  float series = x * (1.0 + x * (0.5 + x * (1.0 / 6.0 + x * (1.0 / 24.0 + x * (1.0 / 120.0 + x / 720.0)))));
  return abs(x) < 0.25 ? series : exp(x) - 1.0;
}

// The built-in overflows to NaN on some drivers.
float op_tanh(float x) {
  float growth = op_expm1(2.0 * min(abs(x), 15.0));
  return is_nan(x) ? x : with_sign(abs(x) > 9.0 ? 1.0 : growth / (growth + 2.0), sign_bit(x));
}

// Abramowitz and Stegun, 7.1.26, and the Taylor series near 0.
float op_erf(float x) {
  float t = 1.0 / (1.0 + 0.3275911 * abs(x)), z = x * x;
  float tail = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))));
  float series = x * (1.1283791671 + z * (-0.3761263890 + z * (0.1128379167 - z * 0.0268661706)));
  return abs(x) < 0.25 ? series : with_sign(1.0 - tail * exp(-z), sign_bit(x));
}

// The built-ins promise only 11 bits, and only up to pi. Here whole quarter turns are taken off,
// in parts short enough to multiply exactly, and the rest is a Taylor series.
float sine_after(float x, int extra_quarters) {
  if (!is_finite(x)) return NOT_A_NUMBER;
  float quarters = roundEven(x * (2.0 / PI));
  float many = leading_bits(quarters), few = quarters - many;
  float r = opaque(opaque(x) - many * 1.5703125);
  r = opaque(r - few * 1.5703125);
  r = opaque(r - many * 4.837512969970703e-4);
  r = opaque(r - few * 4.837512969970703e-4);
  r -= quarters * 7.549790126404332e-8;
  float z = r * r;
  float sine = r + r * z * (-1.0 / 6.0 + z * (1.0 / 120.0 + z * (-1.0 / 5040.0 + z / 362880.0)));
  float cosine = 1.0 + z * (-0.5 + z * (1.0 / 24.0 + z * (-1.0 / 720.0 + z / 40320.0)));
  int quadrant = int(quarters - 4.0 * floor(quarters * 0.25)) + extra_quarters;
  float value = (quadrant & 1) == 0 ? sine : cosine;
  return clamp((quadrant & 2) == 0 ? value : -value, -1.0, 1.0);
}
float op_sin(float x) { return sine_after(x, 0); }
float op_cos(float x) { return sine_after(x, 1); }

float op_atan2(float y, float x) {
  if (is_nan(x) || is_nan(y)) return NOT_A_NUMBER;
  float small = min(abs(x), abs(y)), large = max(abs(x), abs(y));
  float t = large == 0.0 ? 0.0 : small == large ? 1.0 : op_div(small, large);
  bool shifted = t > 0.41421356;
  t = shifted ? (t - 1.0) / (t + 1.0) : t;
  float z = t * t, series = 0.0;
  [[unroll]] for (int n = 15; n >= 1; n -= 2) series = 1.0 / float(n) - z * series;
  float angle = t * series + (shifted ? 0.25 * PI : 0.0);
  if (abs(y) > abs(x)) angle = 0.5 * PI - angle;
  return with_sign(sign_bit(x) ? PI - angle : angle, sign_bit(y));
}

float op_pow(float x, float y) {
  if (y == 0.0 || x == 1.0) return 1.0;
  if (is_nan(x) || is_nan(y)) return NOT_A_NUMBER;
  bool whole = floor(y) == y;
  if (x < 0.0 && !whole && is_finite(x)) return NOT_A_NUMBER;
  float base = abs(x), magnitude = 1.0;
  if (base == 0.0 || !is_finite(base) || !is_finite(y)) {
    magnitude = base == 1.0 ? 1.0 : (base > 1.0) == (y > 0.0) ? INFINITY : 0.0;
  } else if (whole && abs(y) <= 64.0) {
    for (int bits = int(abs(y)); bits != 0; bits >>= 1, base *= base) {
      if ((bits & 1) != 0) magnitude *= base;
    }
    if (y < 0.0) magnitude = op_div(1.0, magnitude);
  } else {
    magnitude = exp(y * op_log(base));
  }
  return with_sign(magnitude, sign_bit(x) && whole && is_finite(y) && floor(0.5 * y) != 0.5 * y);
}

// The rounding of packHalf2x16 is the driver's choice, and so is what it does on overflow.
#if HALF_ROUNDING
uint pack_halves(vec2 two) { return packHalf2x16(two); }
float round_to_half(float x) { return unpackHalf2x16(packHalf2x16(vec2(x, 0.0)) | LATE_ZERO).x; }
#else
float round_to_half(float x) {
  if (abs(x) >= 65520.0) return with_sign(INFINITY, sign_bit(x));
  if (abs(x) < 6.103515625e-5) return roundEven(x * 16777216.0) / 16777216.0;
  uint bits = floatBitsToUint(x);
  return is_nan(x) ? x : uintBitsToFloat((bits + 0xfffu + (bits >> 13 & 1u)) & 0xffffe000u);
}
uint half_bits(float x) {
  uint size = min(floatBitsToUint(x) & 0x7fffffffu, 0x47800000u);  // 65,536 comes out as infinity.
  uint exponent = max(size & 0x7f800000u, 0x38800000u);
  // Added to this power of two, the size is rounded to a half's last place.
  uint power = exponent + (13u << 23);
  uint steps = floatBitsToUint(uintBitsToFloat(size) + uintBitsToFloat(power)) - power;
  return mix(steps + (exponent - 0x38800000u >> 13) | floatBitsToUint(x) >> 16 & 0x8000u, 0x7e00u, is_nan(x));
}
uint pack_halves(vec2 two) { return half_bits(two.x) | half_bits(two.y) << 16; }
#endif
uint bfloat16_bits(float x) {
  uint bits = floatBitsToUint(x);
  return is_nan(x) ? 0x7fc0u : (bits + 0x7fffu + (bits >> 16 & 1u)) >> 16;
}
// Not the driver's conversion, which some of NVIDIA's round otherwise.
uint pack_bfloat16s(vec2 two) { return bfloat16_bits(two.x) | bfloat16_bits(two.y) << 16; }
// For a product's inner loop, where floats are known to be in range. If the driver truncates them,
// that only doubles the error of rounding.
#if BFLOAT16_OPERANDS
#define pack_operands pack_bfloat16s
#else
uint pack_operands(vec2 two) { return packHalf2x16(two); }
#endif

// float(word >> shift & mask), for a mask of up to 8 bits. The field is left where it is, as the
// fraction of a power of two, which saves a shift and a conversion.
float field_as_float(int word, int shift, uint mask) {
  uint power = uint(150 - (shift & 15)) << 23;
  float raised = uintBitsToFloat(uint(word) >> (shift & 16) & mask << (shift & 15) | power);
#if MATRIX_UNITS
  // This is in a product's inner loop, and costs nothing. Metal has no such kernels.
  precise float field = raised - uintBitsToFloat(power);
  return field;
#else
  return opaque(raised - uintBitsToFloat(power));
#endif
}

// Kahan's summation: `lost` is what rounding has left out of `total` so far.
void add_compensated(inout float total, inout float lost, float term) {
  float before = total;
  term = opaque(term + lost);
  total = opaque(before + term);
  lost = is_finite(total) ? op_sub(term, op_sub(total, before)) : 0.0;
}

// Integers

int op_neg(int x) { return -x; }
int op_abs(int x) { return abs(x); }
int op_not(int x) { return ~x; }
int op_add(int a, int b) { return a + b; }
int op_sub(int a, int b) { return a - b; }
int op_mul(int a, int b) { return a * b; }
int op_div(int a, int b) {
  int magnitude = b == 0 ? 0 : int(uint(abs(a)) / uint(abs(b)));
  return (a < 0) == (b < 0) ? magnitude : -magnitude;
}
int op_rem(int a, int b) { return b == 0 ? 0 : a - op_div(a, b) * b; }
int op_pow(int x, int y) {
  if (y < 0 && x != 1 && x != -1) return 0;
  int result = 1;
  for (uint bits = uint(y); bits != 0u; bits >>= 1, x *= x) {
    if ((bits & 1u) != 0u) result *= x;
  }
  return result;
}
int op_min(int a, int b) { return min(a, b); }
int op_max(int a, int b) { return max(a, b); }
int op_and(int a, int b) { return a & b; }
int op_or(int a, int b) { return a | b; }
int op_xor(int a, int b) { return a ^ b; }
int op_shift_left(int a, int b) { return uint(b) < 32u ? a << b : 0; }
int op_shift_right(int a, int b) { return a >> min(uint(b), 31u); }
bool op_equal(int a, int b) { return a == b; }
bool op_less(int a, int b) { return a < b; }
bool op_less_equal(int a, int b) { return a <= b; }

// Booleans

bool op_abs(bool x) { return x; }
bool op_not(bool x) { return !x; }
bool op_add(bool a, bool b) { return a || b; }
bool op_mul(bool a, bool b) { return a && b; }
bool op_min(bool a, bool b) { return a && b; }
bool op_max(bool a, bool b) { return a || b; }
bool op_and(bool a, bool b) { return a && b; }
bool op_or(bool a, bool b) { return a || b; }
bool op_xor(bool a, bool b) { return a != b; }
bool op_equal(bool a, bool b) { return a == b; }
bool op_less(bool a, bool b) { return !a && b; }
bool op_less_equal(bool a, bool b) { return !a || b; }
