/* Runs the digits model on a renderer's own device, from one range of its buffer to another, with
 * no barrier and no copy through the host: shared_device examples/digits.pt2 */
#include <pumice/c_api.h>
#include <stdio.h>
#include <stdlib.h>

#include "renderer.h"

static void check(pumice_error* error) {
  if (!error) return;
  fprintf(stderr, "%s\n", pumice_error_message(error));
  pumice_error_free(error);
  exit(1);
}

static pumice_tensor* in_frame(pumice_context* context, const Renderer* renderer, uint64_t offset,
                               size_t rank, const int64_t* shape) {
  const pumice_memory memory = {.size = sizeof memory,
                                .dtype = PUMICE_FLOAT32,
                                .rank = rank,
                                .shape = shape,
                                .context = context,
                                .buffer = renderer->frame,
                                .offset = offset,
                                .range = FRAME_BYTES - offset};
  pumice_tensor* tensor;
  check(pumice_tensor_wrap(&memory, &tensor));
  return tensor;
}

int main(int argc, char** argv) {
  if (argc < 2) return 2;
  Renderer renderer;
  open_renderer(&renderer);

  const pumice_vulkan vulkan = {.size = sizeof vulkan,
                                .get_instance_proc_addr = vkGetInstanceProcAddr,
                                .instance = renderer.instance,
                                .api_version = renderer.api_version,
                                .physical_device = renderer.physical_device,
                                .device = renderer.device,
                                .create_info = &renderer.device_info,
                                .queue = renderer.queue,
                                .queue_family = renderer.queue_info.queueFamilyIndex};
  pumice_context* context;
  check(pumice_context_borrow(&vulkan, &context));
  const pumice_source source = {.size = sizeof source, .path = argv[1]};
  pumice_model* model;
  check(pumice_model_load(context, &source, NULL, &model));
  pumice_tensor* image = in_frame(context, &renderer, 0, 4, (const int64_t[]){1, 1, 8, 8});
  pumice_tensor* result = in_frame(context, &renderer, SCORES_OFFSET, 2, (const int64_t[]){1, 10});

  draw(&renderer);
  const pumice_call call = {.size = sizeof call,
                            .inputs = &image,
                            .input_count = 1,
                            .outputs = &result,
                            .output_count = 1};
  check(pumice_model_run(model, &call));
  const float* scores = (const float*)((const char*)present(&renderer) + SCORES_OFFSET);

  int digit = 0;
  for (int i = 1; i < 10; ++i) digit = scores[i] > scores[digit] ? i : digit;
  printf("a %d, says %s\n", digit, pumice_model_device(model));

  pumice_tensor_free(result);
  pumice_tensor_free(image);
  pumice_model_free(model);
  pumice_context_free(context);
  close_renderer(&renderer);
  return 0;
}
