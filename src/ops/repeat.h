#pragma once

#include "ir/value.h"

namespace pumice::ops {

/// The carried values once `step` has been repeated for as long as a condition holds, which is
/// `condition` at first. It gets the carried values and then the others, in a graph of their own,
/// and gives the next condition and the next carried values.
Values repeat_while(Value condition, const Values& carried, const Values& others,
                    const std::function<Values(const Values&)>& step);

/// Whether any element is true, with rank 0.
inline Value any_of(Value x) {
  return reshape(reduce(ReduceOp::Max, x, axis_range(0, x.rank())), {});
}

/// `condition`, but false in a branch that is not taken and after an assertion that has failed.
Value if_call_goes_on(Value condition);

}  // namespace pumice::ops
