/* Draws a 1 and has the digits model read it: classify_in_c examples/digits.pt2 [DEVICE] */
#include <pumice/c_api.h>
#include <stdio.h>
#include <stdlib.h>

static void check(pumice_error* error) {
  if (!error) return;
  fprintf(stderr, "%s\n", pumice_error_message(error));
  pumice_error_free(error);
  exit(1);
}

int main(int argc, char** argv) {
  if (argc < 2) return 2;
  pumice_options* options;
  check(pumice_options_new(&options));
  if (argc > 2) check(pumice_options_set(options, "device", argv[2]));
  const pumice_source source = {.size = sizeof source, .path = argv[1]};
  pumice_model* model;
  check(pumice_model_load(NULL, &source, options, &model));
  pumice_options_free(options);

  float image[8][8] = {{0}};
  for (int row = 0; row < 8; ++row) image[row][3] = image[row][4] = 1;
  const int64_t shape[] = {1, 1, 8, 8};
  const pumice_memory memory = {
      .size = sizeof memory, .dtype = PUMICE_FLOAT32, .rank = 4, .shape = shape, .data = image};
  pumice_tensor* input;
  check(pumice_tensor_wrap(&memory, &input));

  pumice_tensor* output = NULL;
  const pumice_call call = {.size = sizeof call,
                            .inputs = &input,
                            .input_count = 1,
                            .outputs = &output,
                            .output_count = 1};
  check(pumice_model_run(model, &call));

  const float* scores = pumice_tensor_data(output);
  int digit = 0;
  for (int i = 1; i < pumice_tensor_shape(output)[1]; ++i)
    digit = scores[i] > scores[digit] ? i : digit;
  printf("a %d, says %s\n", digit, pumice_model_device(model));

  pumice_tensor_free(output);
  pumice_tensor_free(input);
  pumice_model_free(model);
  return 0;
}
