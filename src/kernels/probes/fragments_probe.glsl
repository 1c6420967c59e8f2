// Multiplies two small matrices as fragments.glsl lays them out. Each thread says whether its four
// sums are right, and whether subnormal halves survive, as low-bit weights need on this tier.

layout(std430, binding = 0) buffer Verdicts { uint verdicts[]; };

float a_at(int row, int k) { return float((row * 7 + k * k * 3 + row * k) % 17); }
float b_at(int column, int k) { return float((column * column * 5 + k * 11 + column * k) % 13); }
#define WORDS(at, line) \
  uvec2(packHalf2x16(vec2(at(line, 4 * MEMBER), at(line, 4 * MEMBER + 1))), \
        packHalf2x16(vec2(at(line, 4 * MEMBER + 2), at(line, 4 * MEMBER + 3))))

void main() {
  Sums sums = multiply_add(WORDS(a_at, QUAD), WORDS(a_at, (QUAD + 8)), WORDS(b_at, QUAD), Sums(0.0));
  bool is_right = unpackHalf2x16(THREAD).x * 16777216.0 == float(THREAD);
  [[unroll]] for (int i = 0; i < 4; ++i) {
    float expected = 0.0;
    for (int k = 0; k < 16; ++k) expected += a_at(QUAD + i / 2 * 8, k) * b_at(2 * MEMBER + i % 2, k);
    is_right = is_right && sums[i] == expected;
  }
  verdicts[THREAD] = uint(is_right);
}
