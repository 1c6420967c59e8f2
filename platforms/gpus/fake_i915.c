// Stands in for Intel's kernel driver, as Mesa's drm-shim does for the others: Debian packages none
// for Intel. It is preloaded, and presents one device, whose PCI id is FAKE_I915_PCI_ID. Requests
// that ANV only needs to succeed, such as submissions, do nothing.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <libdrm/i915_drm.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>
#include <xf86drm.h>

static char node_path[] = "/dev/dri/renderD128";
static const uint64_t kRegionBytes = 16ULL << 30;
// The device is a sparse file, in which each buffer has a slot. Its handle is the slot's number.
static const int kSlotBits = 34;
static const off_t kFileBytes = 1LL << 62;

static int setting(const char* name) { return (int)strtol(getenv(name), NULL, 0); }

// Finding the device

static drmDevicePtr the_device(void) {
  static char* nodes[DRM_NODE_MAX] = {[DRM_NODE_PRIMARY] = "", [DRM_NODE_RENDER] = node_path};
  static drmPciBusInfo address;
  static drmPciDeviceInfo identity = {.vendor_id = 0x8086, .revision_id = 8};
  static drmDevice device = {.nodes = nodes,
                             .available_nodes = 1 << DRM_NODE_RENDER,
                             .bustype = DRM_BUS_PCI,
                             .businfo.pci = &address,
                             .deviceinfo.pci = &identity};
  identity.device_id = setting("FAKE_I915_PCI_ID");
  return &device;
}

int drmGetDevices2(uint32_t flags, drmDevicePtr devices[], int max_devices) {
  if (max_devices > 0) devices[0] = the_device();
  return 1;
}

int drmGetDevice2(int fd, uint32_t flags, drmDevicePtr* device) {
  *device = the_device();
  return 0;
}

void drmFreeDevice(drmDevicePtr* device) {}
void drmFreeDevices(drmDevicePtr devices[], int count) {}

int open64(const char* path, int flags, ...) {
  if (strcmp(path, node_path) == 0) {
    const int file = memfd_create("fake i915", MFD_CLOEXEC);
    return ftruncate(file, kFileBytes) == 0 ? file : -1;
  }
  va_list rest;
  va_start(rest, flags);
  const mode_t mode = va_arg(rest, mode_t);
  va_end(rest);
  return openat(AT_FDCWD, path, flags, mode);
}

// What a fortified build calls.
int __open64_2(const char* path, int flags) { return open64(path, flags, 0); }

static bool is_the_device(int file) {
  struct stat status;
  return fstat(file, &status) == 0 && status.st_size == kFileBytes;
}

// Queries. Each fills a zeroed answer, and gives its length.

static int describe_engines(struct drm_i915_query_engine_info* answer) {
  answer->num_engines = 1;
  answer->engines[0].engine.engine_class = I915_ENGINE_CLASS_RENDER;
  return sizeof *answer + sizeof answer->engines[0];
}

static int describe_memory(struct drm_i915_query_memory_regions* answer) {
  const uint16_t classes[] = {I915_MEMORY_CLASS_SYSTEM, I915_MEMORY_CLASS_DEVICE};
  answer->num_regions = setting("FAKE_I915_DISCRETE") ? 2 : 1;
  for (uint32_t i = 0; i < answer->num_regions; ++i) {
    answer->regions[i] =
        (struct drm_i915_memory_region_info){.region.memory_class = classes[i],
                                             .probed_size = kRegionBytes,
                                             .unallocated_size = kRegionBytes,
                                             .probed_cpu_visible_size = kRegionBytes,
                                             .unallocated_cpu_visible_size = kRegionBytes};
  }
  return (int)(sizeof *answer + answer->num_regions * sizeof answer->regions[0]);
}

// Three bit masks: one slice, its cores (subslices), and each core's execution units.
static int describe_topology(struct drm_i915_query_topology_info* answer) {
  answer->max_slices = 1;
  answer->max_subslices = setting("FAKE_I915_CORES");
  answer->max_eus_per_subslice = setting("FAKE_I915_UNITS_PER_CORE");
  const uint64_t cores = (1ULL << answer->max_subslices) - 1;
  answer->subslice_offset = 1;
  answer->subslice_stride = (answer->max_subslices + 7) / 8;
  answer->eu_offset = answer->subslice_offset + sizeof cores;
  answer->eu_stride = answer->max_eus_per_subslice / 8;
  const int unit_bytes = answer->max_subslices * answer->eu_stride;
  answer->data[0] = 1;
  memcpy(answer->data + answer->subslice_offset, &cores, sizeof cores);
  memset(answer->data + answer->eu_offset, 0xff, unit_bytes);
  return (int)sizeof *answer + answer->eu_offset + unit_bytes;
}

static int describe(uint64_t query, void* answer) {
  switch (query) {
    case DRM_I915_QUERY_ENGINE_INFO: return describe_engines(answer);
    case DRM_I915_QUERY_MEMORY_REGIONS: return describe_memory(answer);
    case DRM_I915_QUERY_TOPOLOGY_INFO:
    case DRM_I915_QUERY_GEOMETRY_SUBSLICES: return describe_topology(answer);
    default: return -EINVAL;
  }
}

// An item with no length asks only for the length.
static void answer_queries(const struct drm_i915_query* query) {
  struct drm_i915_query_item* items = (void*)query->items_ptr;
  for (uint32_t i = 0; i < query->num_items; ++i) {
    uint64_t answer[64] = {0};
    const int length = describe(items[i].query_id, answer);
    if (length > 0 && items[i].length >= length) memcpy((void*)items[i].data_ptr, answer, length);
    items[i].length = length;
  }
}

static int parameter(int which) {
  switch (which) {
    case I915_PARAM_CHIPSET_ID: return the_device()->deviceinfo.pci->device_id;
    case I915_PARAM_REVISION: return the_device()->deviceinfo.pci->revision_id;
    case I915_PARAM_CS_TIMESTAMP_FREQUENCY: return 12000000;
    case I915_PARAM_MMAP_GTT_VERSION: return 4;  // the first with DRM_IOCTL_I915_GEM_MMAP_OFFSET
    default: return 1;                           // The rest ask whether the kernel has a feature.
  }
}

static void give_text(char* buffer, __kernel_size_t* length, const char* text) {
  if (buffer != NULL) strncpy(buffer, text, *length);
  *length = strlen(text);
}

// Requests

union Argument {
  struct drm_version version;
  struct drm_get_cap capability;
  struct drm_syncobj_create fence;
  struct drm_i915_getparam parameter;
  struct drm_i915_query query;
  struct drm_i915_gem_get_aperture aperture;
  struct drm_i915_gem_context_create context;
  struct drm_i915_gem_context_param context_parameter;
  struct drm_i915_gem_vm_control address_space;
  struct drm_i915_gem_create buffer;
  struct drm_i915_gem_userptr host_buffer;
  struct drm_i915_gem_mmap_offset mapping;
};

static void serve(unsigned long request, union Argument* it) {
  static atomic_uint handles;
  switch (request) {
    case DRM_IOCTL_VERSION:
      give_text(it->version.name, &it->version.name_len, "i915");
      give_text(it->version.date, &it->version.date_len, "none");
      give_text(it->version.desc, &it->version.desc_len, "fake");
      break;
    case DRM_IOCTL_GET_CAP: it->capability.value = 1; break;
    case DRM_IOCTL_I915_GETPARAM: *it->parameter.value = parameter(it->parameter.param); break;
    case DRM_IOCTL_I915_QUERY: answer_queries(&it->query); break;
    case DRM_IOCTL_I915_GEM_GET_APERTURE: it->aperture.aper_size = 1ULL << 32; break;
    case DRM_IOCTL_I915_GEM_CONTEXT_GETPARAM:
      if (it->context_parameter.param == I915_CONTEXT_PARAM_GTT_SIZE)
        it->context_parameter.value = 1ULL << 48;
      break;
    case DRM_IOCTL_SYNCOBJ_CREATE: it->fence.handle = ++handles; break;
    case DRM_IOCTL_I915_GEM_CONTEXT_CREATE:
    case DRM_IOCTL_I915_GEM_CONTEXT_CREATE_EXT: it->context.ctx_id = ++handles; break;
    case DRM_IOCTL_I915_GEM_VM_CREATE: it->address_space.vm_id = ++handles; break;
    case DRM_IOCTL_I915_GEM_USERPTR: it->host_buffer.handle = ++handles; break;
    case DRM_IOCTL_I915_GEM_CREATE:
    case DRM_IOCTL_I915_GEM_CREATE_EXT:
      it->buffer.size = (it->buffer.size + getpagesize() - 1) / getpagesize() * getpagesize();
      it->buffer.handle = ++handles;
      break;
    case DRM_IOCTL_I915_GEM_MMAP_OFFSET:
      it->mapping.offset = (uint64_t)it->mapping.handle << kSlotBits;
      break;
    default: break;
  }
}

int ioctl(int file, unsigned long request, ...) {
  va_list rest;
  va_start(rest, request);
  void* argument = va_arg(rest, void*);
  va_end(rest);
  if (!is_the_device(file)) {
    int (*real)(int, unsigned long, ...) = dlsym(RTLD_NEXT, "ioctl");
    return real(file, request, argument);
  }
  serve(request, argument);
  return 0;
}
