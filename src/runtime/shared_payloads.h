// How the methods of a file come to share parameters and buffers, which it may hold once for each.
#pragma once

#include "ir/source.h"

namespace pumice {

/// A name under which two methods have tensors that cannot be made one.
struct Rivals {
  std::string name;
  std::array<std::string, 2> methods;
  std::array<StoredArray, 2> arrays;
};

/// Where `earlier` has a payload of the same name, type and values, `program` takes that one. Gives
/// the names for which it could not.
std::vector<Rivals> share_payloads(SourceProgram& program, const SourceProgram& earlier);

/// Fails if any is written to, since the other method would not see it.
void require_unwritten(const std::vector<Rivals>& rivals, const std::vector<StoredArray>& written);

}  // namespace pumice
