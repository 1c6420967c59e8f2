#include "base/os/system.h"

#include <dlfcn.h>
#include <pthread.h>
#include <sched.h>
#include <unistd.h>
#ifdef __APPLE__
#include <sys/sysctl.h>
#else
#include <sys/syscall.h>
#endif

#include <array>
#include <atomic>
#include <cstdlib>
#include <fstream>

namespace pumice::os {
namespace {

int forks = 0;
std::atomic<int> children = 0;
// From the start, since another thread may fork during the first use of anything.
[[maybe_unused]] const int kWatchesForks =
    pthread_atfork(nullptr, [] { ++children; }, [] { ++forks; });

}  // namespace

size_t installed_memory() { return sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE); }

#ifdef __APPLE__
int processor_count() { return static_cast<int>(sysconf(_SC_NPROCESSORS_ONLN)); }

std::string processor_name() {
  std::array<char, 256> name{};
  size_t size = name.size() - 1;
  const int status = sysctlbyname("machdep.cpu.brand_string", name.data(), &size, nullptr, 0);
  return status == 0 ? name.data() : "CPU";
}

bool is_main_thread() { return pthread_main_np() != 0; }
#else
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

bool is_main_thread() { return syscall(SYS_gettid) == getpid(); }
#endif

std::string environment_variable(const char* name) {
  const char* value = std::getenv(name);
  return value ? value : "";
}

int fork_depth() { return forks; }

int fork_count() { return children; }

bool is_terminal(std::FILE* stream) { return isatty(fileno(stream)) != 0; }

void* open_library(const std::string& name) { return dlopen(name.c_str(), RTLD_NOW | RTLD_LOCAL); }

void* find_symbol(void* library, const char* name) { return dlsym(library, name); }

}  // namespace pumice::os
