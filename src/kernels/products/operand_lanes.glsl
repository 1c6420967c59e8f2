// One element of 16 bytes of an operand.
float lane_of(uvec4 words, int n) {
  if (OPERAND_LANES == 4) return uintBitsToFloat(words[n % 4]);
  uint word = words[n / 2];
  return BFLOAT16_OPERANDS != 0 ? uintBitsToFloat(n % 2 == 0 ? word << 16 : word & 0xffff0000u) : unpackHalf2x16(word)[n % 2];
}
