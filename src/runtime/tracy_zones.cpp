#include "runtime/tracy_zones.h"

#ifdef TRACY_ENABLE

#include <tracy/TracyC.h>

#include <mutex>
#include <tracy/Tracy.hpp>

namespace pumice {
namespace {

std::string name_of_ops(const Executable& executable, const std::vector<int>& ops) {
  return ops.empty() ? "copy" : describe(executable.program->ops[ops[0]]);
}

int64_t nanoseconds(CallLog::Clock::time_point time) {
  return std::chrono::nanoseconds(time.time_since_epoch()).count();
}

// The device's times are moved onto the host's clock, so one context serves every device.
class GpuContext {
 public:
  GpuContext() {
    constexpr std::string_view kName = "Pumice";
    ___tracy_emit_gpu_new_context_serial({nanoseconds(CallLog::Clock::now()), 1, id_, 0,
                                          static_cast<uint8_t>(tracy::GpuContextType::Vulkan)});
    ___tracy_emit_gpu_context_name_serial({id_, kName.data(), kName.size()});
  }

  void add(const CallLog& call) {
    const std::scoped_lock lock(mutex_);
    for (const auto& [entry, whole, kernels] : call.submissions()) {
      const auto on_host = [end = nanoseconds(entry.end), last = whole.end](double microseconds) {
        return end - static_cast<int64_t>(1e3 * (last - microseconds));
      };
      begin(fmt::format("partition {}", entry.id), on_host(whole.start));
      for (const auto& [kernel, start, stop] : kernels) {
        const std::vector<int>& ops = call.executable.schedule.kernels[kernel].ops;
        begin(name_of_ops(call.executable, ops), on_host(start));
        end(on_host(stop));
      }
      end(on_host(whole.end));
    }
  }

 private:
  void begin(const std::string& name, int64_t time) {
    const uint64_t location =
        ___tracy_alloc_srcloc_name(0, "", 0, "", 0, name.data(), name.size(), 0);
    ___tracy_emit_gpu_zone_begin_alloc_serial({location, query_, id_});
    ___tracy_emit_gpu_time_serial({time, query_++, id_});
  }
  void end(int64_t time) {
    ___tracy_emit_gpu_zone_end_serial({query_, id_});
    ___tracy_emit_gpu_time_serial({time, query_++, id_});
  }

  std::mutex mutex_;
  uint8_t id_ = tracy::GetGpuCtxCounter()++;
  uint16_t query_ = 0;
};

}  // namespace

bool has_tracy() { return true; }

void tracy_zone(const char* name, const std::function<void()>& job) {
  ZoneTransientN(zone, name, true);
  job();
}

void tracy_zone(const Executable& executable, CallLog::Work work, int id,
                const std::function<void()>& job) {
  const std::string name = work == CallLog::Work::Stage
                               ? fmt::format("partition {}", id)
                               : name_of_ops(executable, executable.graph[id].origin.ops);
  tracy_zone(name.c_str(), job);
}

Observer tracy_observer(const vulkan::Adapter* adapter) {
  static GpuContext context;
  return {adapter && adapter->timestamp_bits > 0 ? vulkan::Timing::Kernels : vulkan::Timing::None,
          [](const CallLog& call) { context.add(call); }};
}

}  // namespace pumice

#else

namespace pumice {

bool has_tracy() { return false; }
void tracy_zone(const char*, const std::function<void()>& job) { job(); }
void tracy_zone(const Executable&, CallLog::Work, int, const std::function<void()>& job) { job(); }
Observer tracy_observer(const vulkan::Adapter*) { return {}; }

}  // namespace pumice

#endif
