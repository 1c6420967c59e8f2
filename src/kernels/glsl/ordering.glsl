// Ties go by position, which makes a sort stable. NaN, which is unequal to itself, is largest.
bool comes_before(ELEMENT first, int first_position, ELEMENT second, int second_position) {
  ELEMENT a = DESCENDING ? second : first, b = DESCENDING ? first : second;
  bool a_is_number = op_equal(a, a), b_is_number = op_equal(b, b);
  if (a_is_number != b_is_number) return a_is_number;
  return a_is_number && !op_equal(a, b) ? op_less(a, b) : first_position < second_position;
}
