// Notices a finite float that is too large for a half, in two integer instructions. Without their
// sign, the bits of such floats form one range, which is moved to start at 0.

const uint FIRST_BEYOND_HALF = 0x477ff000u;  // 65520
uint least_for_store = ~0u, least_for_operand = ~0u;

void watch(inout uint least, float x) { least = min(least, floatBitsToUint(x) * 2u - FIRST_BEYOND_HALF * 2u); }
bool overflowed(uint least) { return least < (0x7f800000u - FIRST_BEYOND_HALF) * 2u; }
