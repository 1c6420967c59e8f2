/* Pumice from C99. docs/c-api.md is the manual.
 *
 * A function that can fail returns NULL, or an error for the caller to free, and has then changed
 * nothing. Whatever a function gives through its last argument, the caller frees. Handles may be
 * freed in any order and used from any thread, and every `free` accepts NULL.
 *
 * All text is UTF-8, paths included.
 *
 * A struct begins with its `size`. Set that to its sizeof, and the fields that you do not use to 0,
 * as a designated initialiser does: later releases add fields at the end, where none has padding.
 */
#ifndef PUMICE_C_API_H
#define PUMICE_C_API_H

/* NOLINTBEGIN(performance-enum-size): this is C */
#include <stddef.h>
#include <stdint.h>

#include "pumice/export.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct pumice_error pumice_error;
typedef struct pumice_options pumice_options;
typedef struct pumice_context pumice_context;
typedef struct pumice_tensor pumice_tensor;
typedef struct pumice_model pumice_model;

PUMICE_API const char* pumice_version(void);
/** What `pumice devices --json` prints. */
PUMICE_API pumice_error* pumice_devices_json(char** text);
PUMICE_API void pumice_text_free(char* text);
/** Where the whole process keeps compiled shaders and tuning from now on, or NULL for the default.
 *  An Android app has no default, and gives a folder under its `getCacheDir()`. */
PUMICE_API pumice_error* pumice_set_cache_folder(const char* folder);

/* Errors */

enum {
  PUMICE_ERROR_INPUT =
      2, /**< A bad file, argument or option, an op that cannot run, or no memory. */
  PUMICE_ERROR_DEVICE = 3,    /**< The device failed or is missing. */
  PUMICE_ERROR_CANCELLED = 4, /**< A `should_stop` said so. */
  PUMICE_ERROR_INTERNAL = 5   /**< A fault in Pumice. */
};
PUMICE_API int32_t pumice_error_code(const pumice_error* error);
/** It lasts as long as the error. */
PUMICE_API const char* pumice_error_message(const pumice_error* error);
PUMICE_API void pumice_error_free(pumice_error* error);

/* Options. A load copies them. They are not for several threads to change at once. */

/** Is asked often, on the thread that waits. Anything but 0 cancels the work. */
typedef int (*pumice_should_stop)(void* user);

PUMICE_API pumice_error* pumice_options_new(pumice_options** options);
/** By the names and values that Python has, such as "precision" and "fp16". Commas part a list. */
PUMICE_API pumice_error* pumice_options_set(pumice_options* options, const char* name,
                                            const char* value);
/** For notes and warnings, which otherwise go to standard error. */
PUMICE_API pumice_error* pumice_options_on_note(pumice_options* options,
                                                void (*on_note)(const char* note, void* user),
                                                void* user);
/** For the load, and for all later work of the model. */
PUMICE_API pumice_error* pumice_options_should_stop(pumice_options* options,
                                                    pumice_should_stop should_stop, void* user);
PUMICE_API void pumice_options_free(pumice_options* options);

/* The caller's own Vulkan device. These are Vulkan's types, named without its header. */

struct VkInstance_T;
struct VkPhysicalDevice_T;
struct VkDevice_T;
struct VkQueue_T;
struct VkBuffer_T;
struct VkDeviceCreateInfo;

typedef struct pumice_vulkan {
  size_t size;
  /** vkGetInstanceProcAddr. */
  void (*(*get_instance_proc_addr)(struct VkInstance_T* instance, const char* name))(void);
  struct VkInstance_T* instance;
  /** The `apiVersion` that the instance was made with, which is 1.1 or later. */
  uint32_t api_version;
  struct VkPhysicalDevice_T* physical_device;
  struct VkDevice_T* device;
  /** What the device was made with. Pumice uses only the features that this enabled. */
  const struct VkDeviceCreateInfo* create_info;
  /** A queue that can compute, and its family. */
  struct VkQueue_T* queue;
  uint32_t queue_family;
  /** Both or neither. They are called around each use of the queue, if other threads use it too. */
  void (*lock_queue)(void* user);
  void (*unlock_queue)(void* user);
  void* user;
} pumice_vulkan;

/** The device must outlast the context, and every model and tensor that came of it. */
PUMICE_API pumice_error* pumice_context_borrow(const pumice_vulkan* vulkan,
                                               pumice_context** context);
/** What Pumice uses of the device, and why any tier is off, as `pumice_devices_json` has it. */
PUMICE_API pumice_error* pumice_context_json(const pumice_context* context, char** text);
PUMICE_API void pumice_context_free(pumice_context* context);

/* Tensors */

enum {
  PUMICE_BOOL,
  PUMICE_UINT8,
  PUMICE_INT8,
  PUMICE_INT16,
  PUMICE_INT32,
  PUMICE_INT64,
  PUMICE_FLOAT16,
  PUMICE_BFLOAT16,
  PUMICE_FLOAT32,
  PUMICE_FLOAT64,
  PUMICE_COMPLEX64, /* a real and then an imaginary float */
  PUMICE_COMPLEX128
};

/** The caller's memory: on the host, or a range of a VkBuffer. */
typedef struct pumice_memory {
  size_t size;
  int32_t dtype;
  size_t rank;
  const int64_t* shape;

  /** On the host, aligned for the dtype. */
  void* data;
  /** In elements. NULL for row-major, which a buffer always is. */
  const int64_t* strides;

  /** Or else on this context's device. An input needs TRANSFER_SRC among the buffer's usages, and
   *  whatever a call writes needs TRANSFER_DST. */
  pumice_context* context;
  struct VkBuffer_T* buffer;
  /** In bytes. The tensor must fit the range. */
  uint64_t offset;
  uint64_t range;

  /** If given, it is called once nothing uses the memory, on any thread. Not after an error. */
  void (*release)(void* user);
  void* user;
} pumice_memory;

/** Nothing is copied but the description. */
PUMICE_API pumice_error* pumice_tensor_wrap(const pumice_memory* memory, pumice_tensor** tensor);
PUMICE_API int32_t pumice_tensor_dtype(const pumice_tensor* tensor);
PUMICE_API size_t pumice_tensor_rank(const pumice_tensor* tensor);
PUMICE_API const int64_t* pumice_tensor_shape(const pumice_tensor* tensor);
/** NULL if it lies on a device. Those that Pumice makes are row-major. */
PUMICE_API void* pumice_tensor_data(const pumice_tensor* tensor);
/** Copies its elements, row-major, from wherever they lie. `bytes` must be their size. */
PUMICE_API pumice_error* pumice_tensor_read(const pumice_tensor* tensor, void* out, size_t bytes);
PUMICE_API void pumice_tensor_free(pumice_tensor* tensor);

/** Tensors by their names in the module, as in its `state_dict`. */
typedef struct pumice_named_tensors {
  size_t size;
  size_t count;
  const char* const* names;
  pumice_tensor* const* tensors;
  /** For weights. If 0, they are copied. Otherwise their memory must last, with no change, until it
   *  is released or all the model's handles are freed. */
  int64_t borrows;
} pumice_named_tensors;

/* Models. A handle is one method of one instance, and calls of one instance take turns. */

typedef struct pumice_source {
  size_t size;
  /** A file's path, or else its contents, which are copied. */
  const char* path;
  const void* bytes;
  size_t byte_count;
  /** If given, they stand in for those of the file. */
  const pumice_named_tensors* weights;
} pumice_source;

/** With no context, the options choose the device. With no options, all have their defaults. */
PUMICE_API pumice_error* pumice_model_load(pumice_context* context, const pumice_source* source,
                                           const pumice_options* options, pumice_model** model);
/** It has the same weights and pipelines, and state of its own, from the saved values. */
PUMICE_API pumice_error* pumice_model_instance(const pumice_model* model, pumice_model** other);
/** Another method of the file, which shares the weights and this instance's state. */
PUMICE_API pumice_error* pumice_model_method(const pumice_model* model, const char* name,
                                             pumice_model** method);
PUMICE_API void pumice_model_free(pumice_model* model);

/* What a model has. Names and shapes last as long as its handle. */

/** The name of the GPU, or "cpu". */
PUMICE_API const char* pumice_model_device(const pumice_model* model);
/** The name of each method in the file, and NULL past the last. */
PUMICE_API const char* pumice_model_method_name(const pumice_model* model, size_t index);

enum { PUMICE_INPUTS, PUMICE_OUTPUTS, PUMICE_WEIGHTS, PUMICE_STATES };

typedef struct pumice_tensor_info {
  size_t size;
  const char* name;
  int32_t dtype;
  size_t rank;
  /** -1 where a size is dynamic. */
  const int64_t* shape;
  /** Whether it is an input that the model writes in place. */
  int64_t is_written;
} pumice_tensor_info;

PUMICE_API size_t pumice_model_count(const pumice_model* model, int32_t kind);
/** Set `info->size` first. */
PUMICE_API pumice_error* pumice_model_describe(const pumice_model* model, int32_t kind,
                                               size_t index, pumice_tensor_info* info);
/** JSON: how the inputs and outputs nest in Python, and the values that were frozen among them. */
PUMICE_API const char* pumice_model_signature(const pumice_model* model);

/* Plans: where each op runs, and why. */

enum {
  PUMICE_PLAN_JSON,
  PUMICE_PLAN_SUMMARY,
  PUMICE_PLAN_FALLBACKS, /**< The summary, and what is off the GPU. */
  PUMICE_PLAN_OPS,       /**< That, and every op. */
  PUMICE_PLAN_HTML
};
PUMICE_API pumice_error* pumice_model_plan(const pumice_model* model, int32_t format, char** text);
/** Without loading it, even if it cannot run. With a target, it needs no GPU. */
PUMICE_API pumice_error* pumice_plan(const pumice_source* source, const pumice_options* options,
                                     int32_t format, char** text);

/* Calls */

typedef struct pumice_call {
  size_t size;
  /** Those that the model writes in place are updated, wherever they lie. */
  pumice_tensor* const* inputs;
  size_t input_count;
  /** One for each output: a tensor of its dtype and shape to write it to, or NULL, which is
   *  replaced by a new tensor. */
  pumice_tensor** outputs;
  size_t output_count;
  /** Whether the new tensors stay on the GPU, for later calls. */
  int keeps_on_device;
  /** If given, in place of that in the options. */
  pumice_should_stop should_stop;
  void* user;
} pumice_call;

/** Comes after all that was submitted to a borrowed queue, and returns when it is done. */
PUMICE_API pumice_error* pumice_model_run(pumice_model* model, const pumice_call* call);
/** A copy on the model's device. */
PUMICE_API pumice_error* pumice_model_to_device(pumice_model* model, const pumice_tensor* tensor,
                                                pumice_tensor** copy);

/* Weights and state */

/** For all instances, and the methods that share them, from their next calls on. */
PUMICE_API pumice_error* pumice_model_set_weights(pumice_model* model,
                                                  const pumice_named_tensors* weights);
/** A copy, on the host, of a buffer that calls change. */
PUMICE_API pumice_error* pumice_model_get_state(const pumice_model* model, const char* name,
                                                pumice_tensor** value);
PUMICE_API pumice_error* pumice_model_set_state(pumice_model* model,
                                                const pumice_named_tensors* state);
/** Puts the state back to its saved values, for all methods. */
PUMICE_API pumice_error* pumice_model_reset(pumice_model* model);

#ifdef __cplusplus
}
#endif
/* NOLINTEND(performance-enum-size) */
#endif
