// What the operating system knows of the machine and of this process.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <string>

namespace pumice::os {

enum class System : uint8_t { Linux, Android, MacOs, Windows };

#if defined(_WIN32)
constexpr System kSystem = System::Windows;
#elif defined(__APPLE__)
constexpr System kSystem = System::MacOs;
#elif defined(__ANDROID__)
constexpr System kSystem = System::Android;
#else
constexpr System kSystem = System::Linux;
#endif

size_t installed_memory();
/// Those that this process may use.
int processor_count();
std::string processor_name();
/// Empty if it is not set.
std::string environment_variable(const char* name);

/// 0 in the first process, and one more in each fork of it.
int fork_depth();
/// How often this process has forked.
int fork_count();
bool is_main_thread();
/// Whether it shows text to a person, and obeys escape sequences.
bool is_terminal(std::FILE* stream);

/// A library that stays loaded, or null.
void* open_library(const std::string& name);
void* find_symbol(void* library, const char* name);

}  // namespace pumice::os
