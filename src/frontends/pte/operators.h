// How ExecuTorch's operators differ from those that torch.export saves.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "ir/dtype.h"

namespace pumice::pte {

/// The dtype with this number, in a tensor or as an argument. Nothing, if Pumice lacks it.
std::optional<DType> dtype_of(int64_t code);

/// The target of an ordinary kernel, without its out-variant or its in-place mark:
/// "aten.add.Tensor" for "aten::add" and "out".
std::string kernel_target(const std::string& name, const std::string& overload);
/// The target of a call in a Vulkan payload.
std::string vulkan_target(const std::string& name);

/// For an op whose `dtype` a .pte leaves out or garbles, how many arguments come before that.
std::optional<size_t> arguments_before_dtype(const std::string& target);

/// An argument of a quantised op that is a dtype. A kernel has its number, and a payload nothing.
struct DtypeArgument {
  size_t position;
  std::optional<size_t> result;  // which has that dtype
};
std::vector<DtypeArgument> dtype_arguments(const std::string& target);

/// The arguments that an op writes. Its lowering gives their new values after its own results.
std::vector<size_t> written_arguments(const std::string& target);

std::string refusal_of_delegate(const std::string& backend);

}  // namespace pumice::pte
