#include "base/os/system.h"

#include <dlfcn.h>
#include <fnmatch.h>
#include <pthread.h>
#include <sched.h>
#include <unistd.h>

#include <fstream>

namespace pumice::os {
namespace {

int forks = 0;
// From the start, since another thread may fork during the first use of anything.
[[maybe_unused]] const int kWatchesForks = pthread_atfork(nullptr, nullptr, [] { ++forks; });

}  // namespace

size_t installed_memory() { return sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE); }

int processor_count() {
  cpu_set_t allowed;
  return sched_getaffinity(0, sizeof(allowed), &allowed) == 0 ? CPU_COUNT(&allowed) : 1;
}

std::string processor_name() {
  std::ifstream facts("/proc/cpuinfo");
  for (std::string line; std::getline(facts, line);) {
    const size_t colon = line.find(": ");
    if (line.starts_with("model name") && colon != std::string::npos) return line.substr(colon + 2);
  }
  return "CPU";
}

std::filesystem::path cache_directory() {
  for (const auto& [variable, below] : {std::pair{"PUMICE_CACHE_DIR", ""},
                                        {"XDG_CACHE_HOME", "pumice"},
                                        {"HOME", ".cache/pumice"}}) {
    const char* folder = std::getenv(variable);
    if (folder && *folder) return std::filesystem::path(folder) / below;
  }
  return "/nonexistent";
}

int fork_depth() { return forks; }

bool is_main_thread() { return gettid() == getpid(); }

bool is_terminal(std::FILE* stream) { return isatty(fileno(stream)) != 0; }

void* open_library(const std::string& name) { return dlopen(name.c_str(), RTLD_NOW | RTLD_LOCAL); }

void* find_symbol(void* library, const char* name) { return dlsym(library, name); }

bool matches_glob(const std::string& glob, const std::string& path) {
  return fnmatch(glob.c_str(), path.c_str(), FNM_PATHNAME | FNM_LEADING_DIR) == 0;
}

}  // namespace pumice::os
