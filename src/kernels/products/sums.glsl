// What a product adds up, and the sum of products of 16 bytes of each operand.

#if INTEGER_OPERANDS
#define Sum int
#define Four ivec4
#define AS_FOUR ivec4
#define AS_BITS uvec4

#if INTEGER_DOT
spirv_instruction(extensions = ["SPV_KHR_integer_dot_product"], capabilities = [6018, 6019], id = 4450)
int packed_dot(int a, int b, spirv_literal int format);  // OpSDot
#define dot_bytes(a, b) packed_dot(a, b, 0)
#else
int dot_bytes(int a, int b) {
  int sum = 0;
  [[unroll]] for (int i = 0; i < 32; i += 8) sum += bitfieldExtract(a, i, 8) * bitfieldExtract(b, i, 8);
  return sum;
}
#endif

int add_products(ivec4 a, ivec4 b, int sum) {
  return sum + dot_bytes(a.x, b.x) + dot_bytes(a.y, b.y) + dot_bytes(a.z, b.z) + dot_bytes(a.w, b.w);
}

#else
#define Sum float
#define Four vec4
#define AS_FOUR uintBitsToFloat
#define AS_BITS floatBitsToUint
#define add_products(a, b, sum) fma(a.w, b.w, fma(a.z, b.z, fma(a.y, b.y, fma(a.x, b.x, sum))))
#endif
