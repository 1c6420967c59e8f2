// Turns low-bit weights into halves, two at a time.
//
// Generated: decode gives the word that has each lane's code of CODE_BITS, and their step and base.

// Bytes 0 and 2 of a word lie where its halves do, so lanes come in the order 0, 2, 1, 3.
uvec4 in_order_of_codes(uvec4 x) {
  return uvec4(x.x & 0xffffu | x.y << 16, x.x >> 16 | x.y & 0xffff0000u, x.z & 0xffffu | x.w << 16, x.z >> 16 | x.w & 0xffff0000u);
}

// The eight from lane `first`. Codes count from the one that is nearest to a weight of 0, so nothing
// cancels and each weight is within a few roundings of itself. They are divided by what the step is
// multiplied by, which keeps a small step's bits.
uvec4 decode_halves(int batch, int column, int vector, Weights fetched, int first) {
  const float GAIN = float((LARGEST_CODE + 1) / 4);
  int words[WEIGHT_LANES];
  float step, base;
  decode(batch, column, vector, fetched, words, step, base);
  // Halves from 1024 up are the integers, with a code as their fraction.
  float nearest = step == 0.0 ? 0.0 : clamp(-base / step, 0.0, float(LARGEST_CODE));
  uint zero = packHalf2x16(vec2(1024.0 + nearest)) | LATE_ZERO;
  precise float zero_code = unpackHalf2x16(zero).x - 1024.0;
  f16vec2 rest = unpackFloat2x16(packHalf2x16(vec2(fma(zero_code, step, base))));
  f16vec2 own_step = unpackFloat2x16(packHalf2x16(vec2(step * GAIN)));
  uvec4 halves;
  [[unroll]] for (int n = 0; n < 4; ++n) {
    int lane = first + n / 2 * 4 + n % 2, shift = lane / 4 * CODE_BITS % 8;
    uint raised = uint(words[lane]) >> n % 2 * 8 & ((1u << CODE_BITS) - 1u) * 0x10001u << shift | (0x64006400u | LATE_ZERO);
    float unit = 1.0 / (GAIN * float(1 << shift));
    precise f16vec2 offset = fma(unpackFloat2x16(zero), f16vec2(-1.0 / GAIN), f16vec2(1024.0 / GAIN - 1024.0 * unit));
    precise f16vec2 codes = fma(unpackFloat2x16(raised), f16vec2(unit), offset);
    halves[n] = packFloat2x16(fma(codes, own_step, rest));
  }
  return halves;
}
