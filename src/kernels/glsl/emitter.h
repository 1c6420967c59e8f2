#pragma once

#include <map>
#include <set>

#include "kernels/glsl/glsl_types.h"
#include "kernels/kernel.h"

namespace pumice::glsl {

/// The tensors of one shader. All addressing goes through here, so that another kind of binding
/// would change nothing else.
class Memory {
 public:
  Memory(const Kernel& kernel, const std::vector<Buffer>& buffers, const Reach& reach = {})
      : is_wide(reach.is_wide),
        kernel_(kernel),
        buffers_(buffers),
        addressed_(reach.addressed),
        is_unbound_(reach.is_unbound),
        sizes_(reach.sizes) {}

  /// Whether arithmetic on sizes is done in 64 bits.
  const bool is_wide;

  DType stored_type(BufferId buffer) const { return buffers_[buffer].type.dtype; }
  /// Item `index` of `buffer`, seen as an array of items of `bytes` each.
  std::string item(BufferId buffer, int bytes, const std::string& index);
  /// The bindings and push constants, once every item has been asked for.
  std::string declarations() const;
  bool uses_items_of(int bytes) const;
  bool uses_addresses() const { return !addressed_.empty(); }

 private:
  const Kernel& kernel_;
  const std::vector<Buffer>& buffers_;
  std::vector<BufferId> addressed_;
  bool is_unbound_;
  Sizes sizes_;
  std::set<std::pair<int, int>> views_;  // binding and item size
};

/// Writes the statements of one function. Each scalar is written out once for each lane that it
/// differs in, and neighbouring lanes are loaded and stored together.
class Emitter {
 public:
  Emitter(const Kernel& kernel, Memory& memory, int lanes)
      : kernel_(kernel), memory_(memory), lanes_(lanes) {}

  /// The name of the value of a scalar, computing it first if need be.
  std::string value(ScalarId id, int lane);
  Texts all_lanes(ScalarId id);
  /// The lanes of a scalar packed as `stored`. Words that are loaded that way are not unpacked.
  Texts words(ScalarId id, DType stored);
  /// Gives a scalar's names, one for all lanes or one for each.
  void define(ScalarId id, Texts names) { names_[id] = std::move(names); }
  /// Stores the first `count` lanes, which is all of them or one.
  void store(const Store& store, int count);

  /// From now on, loads whose places are known beforehand are left to another function, which
  /// fills a struct called `early`.
  void load_early() { loads_early_ = true; }
  const std::string& early_fields() const { return early_fields_; }
  const std::string& early_code() const { return early_code_; }
  /// What that struct holds, and what is loaded without it.
  int early_bytes() const { return early_bytes_; }
  int late_bytes() const { return late_bytes_; }

  std::string integer(const Expr& expr, int lane = 0);
  std::string condition(const Expr& expr, int lane = 0);

  template <typename... Args>
  void line(fmt::format_string<Args...> format, Args&&... args) {
    code_.append(2 * (scopes_.size() + 1), ' ') +=
        fmt::format(format, std::forward<Args>(args)...) + '\n';
  }
  /// Names defined inside a block are forgotten when it closes.
  void open(const std::string& head);
  void close();
  const std::string& code() const { return code_; }

 private:
  std::string atom(const Atom& atom, int lane);
  std::string wide_atom(const Atom& atom, int lane);
  std::string wide_integer(const Expr& expr, int lane);
  void watch(const char* what, const Texts& values);
  bool varies_by_lane(const Expr& expr) const;
  /// If the lanes at `offset` are neighbours and aligned, the number of the vector that they make.
  /// Each run of `repeats` lanes shares an element, as weights that are packed in one word do.
  std::optional<Expr> vector_index(const Expr& offset, int repeats = 1) const;
  /// The most lanes, short of all, that lie side by side and aligned in each run, under one guard.
  int run_length(const Expr& offset, const Expr& guard) const;
  Texts load_words(const Scalar& load, const Expr& index, int count, int lane);
  Texts compute(ScalarId id);
  std::string compute_lane(ScalarId id, int lane);
  std::string check_index(const Scalar& scalar, const std::string& name, int lane);
  void store_elements(const Store& store, const Expr& index, const Texts& words, int count,
                      int lane);
  void combine_atomically(const Store& store);

  const Kernel& kernel_;
  Memory& memory_;
  int lanes_;
  int temporaries_ = 0;
  std::string code_;
  bool loads_early_ = false;
  int early_bytes_ = 0;
  int late_bytes_ = 0;
  std::string early_fields_;
  std::string early_code_;
  std::map<ScalarId, Texts> names_;
  std::vector<std::map<ScalarId, Texts>> scopes_;
};

}  // namespace pumice::glsl
