// What the caller lends: a device, and the memory of tensors.
#include "api/c/handles.h"

namespace pumice::c {
namespace {

static_assert(PUMICE_COMPLEX128 == static_cast<int>(DType::Complex128));

std::shared_ptr<vulkan::Device> borrow_device(const pumice_vulkan& given) {
  if (!given.get_instance_proc_addr || !given.instance || !given.physical_device || !given.device ||
      !given.queue || !given.create_info)
    fail("pumice_vulkan needs all its handles, get_instance_proc_addr and create_info");
  if (!given.lock_queue != !given.unlock_queue)
    fail("pumice_vulkan has only one of lock_queue and unlock_queue");
  if (given.api_version < VK_API_VERSION_1_1)
    fail<DeviceError>("the instance's api_version must be Vulkan 1.1 or later");
  const std::span queues(given.create_info->pQueueCreateInfos,
                         given.create_info->queueCreateInfoCount);
  if (std::ranges::count(queues, given.queue_family, &VkDeviceQueueCreateInfo::queueFamilyIndex) ==
      0)
    fail("the device was made with no queue of family {}", given.queue_family);
  vulkan::Device::Loan loan{given.device, given.queue};
  if (given.lock_queue) {
    loan.lock_queue = [given](bool is_taking) {
      (is_taking ? given.lock_queue : given.unlock_queue)(given.user);
    };
  }
  return std::make_shared<vulkan::Device>(
      vulkan::adapter_within(vulkan::borrow_api(given.get_instance_proc_addr, given.instance),
                             given.physical_device,
                             {given.api_version, given.queue_family, *given.create_info}),
      std::move(loan));
}

struct Release {
  Release() = default;
  Release(const Release&) = delete;
  Release& operator=(const Release&) = delete;
  ~Release() {
    if (call) call(user);
  }
  void (*call)(void*) = nullptr;
  void* user = nullptr;
};

Array outline_of(const pumice_memory& given) {
  if (given.dtype < 0 || given.dtype > PUMICE_COMPLEX128) fail("there is no dtype {}", given.dtype);
  if (given.rank > kMaxRank) fail("rank {} is above the limit of {}", given.rank, kMaxRank);
  const std::span sizes = list_at(given.shape, given.rank, "shape");
  Array array{static_cast<DType>(given.dtype), {sizes.begin(), sizes.end()}};
  element_count(array.shape);
  array.strides = given.strides ? Extents(given.strides, given.strides + given.rank)
                                : row_major_strides(array.shape);
  return array;
}

std::shared_ptr<const DeviceArray> wrap_memory(const pumice_memory& given,
                                               const std::shared_ptr<Release>& owner) {
  Array array = outline_of(given);
  if (!given.buffer && !given.context) {
    if (!given.data && array.size() > 0) fail("the memory has neither data nor a buffer");
    if (reinterpret_cast<uintptr_t>(given.data) % size_of(array.dtype) != 0)
      fail("the data is not aligned for {}", name_of(array.dtype));
    array.data = static_cast<std::byte*>(given.data);
    array.owner = owner;
    return std::make_shared<DeviceArray>(std::move(array));
  }
  if (!given.buffer || !given.context || given.data)
    fail("memory on a device needs a context and a buffer, and has no data");
  if (!array.is_contiguous()) fail("a tensor in a buffer must be row-major");
  constexpr uint64_t kLargestOffset = uint64_t{1} << 60;
  if (array.nbytes() > given.range || given.offset > kLargestOffset) {
    fail("{}{} needs {} bytes, but the buffer's range has {} from offset {}", name_of(array.dtype),
         array.shape, array.nbytes(), given.range, given.offset);
  }
  return std::make_shared<DeviceArray>(array.dtype, array.shape, given.context->pool, given.buffer,
                                       static_cast<int64_t>(given.offset), owner);
}

}  // namespace

NamedArrays read_named_tensors(const pumice_named_tensors& given) {
  const std::span names = list_at(given.names, given.count, "names");
  const std::span tensors = list_at(given.tensors, given.count, "tensors");
  NamedArrays arrays;
  for (size_t i = 0; i < given.count; ++i) {
    const char* name = &required(names[i], "a name");
    if (!arrays.emplace(name, required(tensors[i], name).array->on_host()).second)
      fail("{} is given twice", name);
  }
  return arrays;
}

}  // namespace pumice::c

using namespace pumice;
using namespace pumice::c;

pumice_error* pumice_context_borrow(const pumice_vulkan* vulkan, pumice_context** context) {
  return give(context, [&] {
    return std::make_shared<ResultPool>(borrow_device(read_struct(vulkan, "pumice_vulkan")), 0);
  });
}

pumice_error* pumice_context_json(const pumice_context* context, char** text) {
  return give_text(text, [&] {
    return devices_json({required(context, "context").pool->device()->adapter().profile});
  });
}

void pumice_context_free(pumice_context* context) { delete context; }

pumice_error* pumice_tensor_wrap(const pumice_memory* memory, pumice_tensor** tensor) {
  std::shared_ptr<Release> owner;
  pumice_error* error = give(tensor, [&] {
    owner = std::make_shared<Release>();
    return wrap_memory(read_struct(memory, "pumice_memory"), owner);
  });
  if (error) return error;
  owner->call = memory->release;
  owner->user = memory->user;
  return nullptr;
}

int32_t pumice_tensor_dtype(const pumice_tensor* tensor) {
  return static_cast<int32_t>(tensor->array->outline().dtype);
}

size_t pumice_tensor_rank(const pumice_tensor* tensor) {
  return tensor->array->outline().shape.size();
}

const int64_t* pumice_tensor_shape(const pumice_tensor* tensor) {
  return tensor->array->outline().shape.data();
}

void* pumice_tensor_data(const pumice_tensor* tensor) { return tensor->array->outline().data; }

pumice_error* pumice_tensor_read(const pumice_tensor* tensor, void* out, size_t bytes) {
  return guarded([&] {
    const DeviceArray& array = *required(tensor, "tensor").array;
    if (bytes != array.outline().nbytes())
      fail("the tensor has {} bytes, but room for {} was given", array.outline().nbytes(), bytes);
    if (reinterpret_cast<uintptr_t>(out) % size_of(array.outline().dtype) != 0)
      fail("out is not aligned for {}", name_of(array.outline().dtype));
    if (bytes > 0) array.read_into(&required(static_cast<std::byte*>(out), "out"));
  });
}

void pumice_tensor_free(pumice_tensor* tensor) { delete tensor; }
