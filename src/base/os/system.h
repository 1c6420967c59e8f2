// What the operating system knows of the machine and of this process.
#pragma once

#include <cstddef>
#include <cstdio>
#include <filesystem>
#include <string>

namespace pumice::os {

size_t installed_memory();
/// Those that this process may use.
int processor_count();
std::string processor_name();
/// PUMICE_CACHE_DIR, or pumice in the user's cache folder.
std::filesystem::path cache_directory();

/// 0 in the first process, and one more in each fork of it.
int fork_depth();
bool is_main_thread();
bool is_terminal(std::FILE* stream);

/// A library that stays loaded, or null.
void* open_library(const std::string& name);
void* find_symbol(void* library, const char* name);

/// Whether `glob` matches `path` or a folder that it is in, by the shell's rules.
bool matches_glob(const std::string& glob, const std::string& path);

}  // namespace pumice::os
