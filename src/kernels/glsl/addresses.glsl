// The address of an item of a tensor. A driver may index an array with 32 bits of offset, which
// reach only 4 GiB, so the offset is computed here.
uvec2 address_of(uint low, uint high, int index, int bytes) {
  uint carry, above = bytes == 1 ? 0u : uint(index) >> 32 - findMSB(bytes);
  low = uaddCarry(low, uint(index) * uint(bytes), carry);
  return uvec2(low, high + above + carry);
}
