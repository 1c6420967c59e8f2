// Multiplies two small matrices as fragments.glsl lays them out. Each thread says whether its
// sums are right, and whether subnormal halves survive, as low-bit weights need on this tier.

layout(std430, binding = 0) buffer Verdicts { uint verdicts[]; };

float a_at(int row, int k) { return float((row * 7 + k * k * 3 + row * k) % 17); }
float b_at(int column, int k) { return float((column * column * 5 + k * 11 + column * k) % 13); }
#define WORD(at, line, k) pack_operands(vec2(at(line, 8 * MEMBER + k), at(line, 8 * MEMBER + k + 1)))
#define WORDS(at, line) uvec4(WORD(at, line, 0), WORD(at, line, 2), WORD(at, line, 4), WORD(at, line, 6))

void main() {
  uvec4 a[2] = uvec4[](WORDS(a_at, QUAD), WORDS(a_at, (QUAD + 8)));
  uvec4 left = WORDS(b_at, QUAD), right = WORDS(b_at, (QUAD + 8));
  Sums first = Sums(0.0), second = Sums(0.0);
  MULTIPLY_TWO(a, 0, left, right, first, second);
  bool is_right = unpackHalf2x16(THREAD).x * 16777216.0 == float(THREAD);
  [[unroll]] for (int i = 0; i < 4; ++i) {
    vec2 expected = vec2(0.0);
    int column = 2 * MEMBER + i % 2;
    for (int k = 0; k < 32; ++k) expected += a_at(QUAD + i / 2 * 8, k) * vec2(b_at(column, k), b_at(column + 8, k));
    is_right = is_right && vec2(first[i], second[i]) == expected;
  }
  verdicts[THREAD] = uint(is_right);
}
