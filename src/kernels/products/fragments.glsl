// Matrix units used straight from registers, on devices where it is known which element of a
// fragment each thread holds. A unit is 32 threads: 8 quads, each of 4 members.
//
//   A, 16 by 16:   rows quad and quad + 8, at the depths 2 member + {0, 1} and 8 more
//   B, 16 by 8:    column quad, at the same depths
//   Sums, 16 by 8: rows quad and quad + 8, at the columns 2 member + {0, 1}
//
// A sum does not depend on the order of its depth, so any two words of a row of A will do, if the
// same two of a column of B go with them. A 16-byte load thus feeds two multiplications as it is.

#define QUAD (THREAD >> 2 & 7)
#define MEMBER (THREAD & 3)
#define UNIT DIVIDE(THREAD, 32)

#if !EMULATED_FRAGMENTS
#define FRAGMENT(type, columns, use) coopmat<type, gl_ScopeSubgroup, 16, columns, use>
#define UNROLL [[unroll]]
#define PUT(fragment, at, word) fragment[at] = pair_of(word).x, fragment[at + 1] = pair_of(word).y
float from_member(float x, int distance) { return subgroupShuffleXor(x, distance); }
#endif

#if HAS_BFLOAT16_TYPE
// Its only shape has 16 columns, which are two fragments side by side.
#define Sums vec4
spirv_instruction(id = 124) bf16vec2 pair_of(uint word);  // OpBitcast

void multiply_add_two(uvec2 upper_row, uvec2 lower_row, uvec2 left, uvec2 right, inout Sums first, inout Sums second) {
  FRAGMENT(Operand, 16, gl_MatrixUseA) a;
  FRAGMENT(Operand, 16, gl_MatrixUseB) b;
  FRAGMENT(float, 16, gl_MatrixUseAccumulator) sums;
  PUT(a, 0, upper_row.x), PUT(a, 2, upper_row.y), PUT(a, 4, lower_row.x), PUT(a, 6, lower_row.y);
  PUT(b, 0, left.x), PUT(b, 2, left.y), PUT(b, 4, right.x), PUT(b, 6, right.y);
  [[unroll]] for (int n = 0; n < 4; ++n) sums[n / 2 * 4 + n % 2] = first[n], sums[n / 2 * 4 + 2 + n % 2] = second[n];
  sums = coopMatMulAdd(a, b, sums);
  [[unroll]] for (int n = 0; n < 4; ++n) first[n] = sums[n / 2 * 4 + n % 2], second[n] = sums[n / 2 * 4 + 2 + n % 2];
}

#elif !EMULATED_FRAGMENTS
#define Sums FRAGMENT(float, 8, gl_MatrixUseAccumulator)
#define pair_of unpackFloat2x16

Sums multiply_add(uvec2 upper_row, uvec2 lower_row, uvec2 column, Sums sums) {
  FRAGMENT(Operand, 16, gl_MatrixUseA) a = FRAGMENT(Operand, 16, gl_MatrixUseA)(0.0);
  FRAGMENT(Operand, 8, gl_MatrixUseB) b = FRAGMENT(Operand, 8, gl_MatrixUseB)(0.0);
  PUT(a, 0, upper_row.x), PUT(a, 2, upper_row.y), PUT(a, 4, lower_row.x), PUT(a, 6, lower_row.y);
  PUT(b, 0, column.x), PUT(b, 2, column.y);
  return coopMatMulAdd(a, b, sums);
}

#else
// The same through shared memory, so that these kernels can be tested on any device.
#define Sums vec4
#define UNROLL [[dont_unroll]]
shared uvec2 exchanged[THREADS][3];
vec2 pair_of(uint word) {
  return BFLOAT16_OPERANDS != 0 ? uintBitsToFloat(uvec2(word << 16, word & 0xffff0000u)) : unpackHalf2x16(word);
}

Sums multiply_add(uvec2 upper_row, uvec2 lower_row, uvec2 column, Sums sums) {
  exchanged[THREAD] = uvec2[](upper_row, lower_row, column);
  barrier();
  for (int i = 0; i < 4; ++i) {
    for (int word = 0; word < 8; ++word) {
      int first = UNIT * 32 + word / 2;
      sums[i] += dot(pair_of(exchanged[first + QUAD * 4][i / 2][word % 2]),
                     pair_of(exchanged[first + (2 * MEMBER + i % 2) * 4][2][word % 2]));
    }
  }
  barrier();
  return sums;
}

float from_member(float x, int distance) {
  exchanged[THREAD][0].x = floatBitsToUint(x);
  barrier();
  x = uintBitsToFloat(exchanged[THREAD ^ distance][0].x);
  barrier();
  return x;
}
#endif

#if !HAS_BFLOAT16_TYPE
void multiply_add_two(uvec2 upper_row, uvec2 lower_row, uvec2 left, uvec2 right, inout Sums first, inout Sums second) {
  first = multiply_add(upper_row, lower_row, left, first), second = multiply_add(upper_row, lower_row, right, second);
}
#endif

// Adds rows `2 i` and `2 i + 1` of `a` times each of two columns, over 32 of the depth.
#if HAS_BFLOAT16_TYPE
#define MULTIPLY_TWO(a, i, left, right, first, second)                                   \
  multiply_add_two(a[2 * (i)].xy, a[2 * (i) + 1].xy, left.xy, right.xy, first, second), \
  multiply_add_two(a[2 * (i)].zw, a[2 * (i) + 1].zw, left.zw, right.zw, first, second)
#else
#define MULTIPLY_ONE(a, i, b, sums) \
  sums = multiply_add(a[2 * (i)].zw, a[2 * (i) + 1].zw, b.zw, multiply_add(a[2 * (i)].xy, a[2 * (i) + 1].xy, b.xy, sums))
#define MULTIPLY_TWO(a, i, left, right, first, second) MULTIPLY_ONE(a, i, left, first), MULTIPLY_ONE(a, i, right, second)
#endif
