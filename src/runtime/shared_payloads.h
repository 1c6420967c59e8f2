// How the methods of a file come to share parameters and buffers, which it may hold once for each.
#pragma once

#include "compiler/replace_weights.h"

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

/// Fails if two rivals, which may be unrelated modules, would both get one of `replacements`.
void require_one_module(const std::vector<Rivals>& rivals,
                        const std::vector<SourceProgram>& methods,
                        const Replacements& replacements);

/// Fails if any is written to, since the other method would not see it.
void require_unwritten(const std::vector<Rivals>& rivals, const std::vector<StoredArray>& written);

/// Fails if a buffer that `writer` writes to may be one that `other` has, and no name says whether
/// it is.
void require_told_apart(const SourceProgram& writer, const SourceProgram& other,
                        const std::vector<StoredArray>& written);

}  // namespace pumice
