#pragma once

#include <cstdint>
#include <string>
#include <utility>

namespace pumice::os {

/// An open file, which is closed with it.
class Descriptor {
 public:
  /// A descriptor's number, or on Windows a handle. Either is -1 for none.
#ifdef _WIN32
  using Number = intptr_t;
#else
  using Number = int;
#endif

  explicit Descriptor(Number number = -1) : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(other.release()) {}
  Descriptor& operator=(Descriptor other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Descriptor();
  /// One that no other program inherits, or none.
  static Descriptor duplicate(Number number);

  explicit operator bool() const { return number_ != -1; }
  Number operator*() const { return number_; }
  /// The caller must close it.
  Number release() { return std::exchange(number_, -1); }

 private:
  Number number_;
};

/// Why the last call of the system failed, in words.
std::string last_error();

}  // namespace pumice::os
