// Python's division and remainder in 64 bits, for sizes whose arithmetic outgrows 32.

uvec2 floor_div(uvec2 a, uvec2 b) {
  uvec2 whole = op_div(a, b);
  bool rounded_up = b != uvec2(0) && is_negative(a) != is_negative(b) && op_mul(whole, b) != a;
  return rounded_up ? op_sub(whole, uvec2(1, 0)) : whole;
}
uvec2 floor_mod(uvec2 a, uvec2 b) { return b == uvec2(0) ? b : op_sub(a, op_mul(floor_div(a, b), b)); }
