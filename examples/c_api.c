// usmm from C: a capped pool, stream-ordered blocks, and errors with their figures.
#include <stdio.h>
#include <stdlib.h>

#include "usmm/usmm_c.h"

enum { kCount = 1000, kCap = 64 << 20 };

static void Check(usmm_result_t result) {
  if (result == USMM_SUCCESS) return;
  fprintf(stderr, "%s\n", usmm_last_error()->message);
  exit(EXIT_FAILURE);
}

int main(void) {
  usmm_device_t* device;
  usmm_stream_t* stream;
  usmm_pool_t* pool;
  usmm_pool_options_t options = USMM_POOL_OPTIONS_INIT;
  options.max_size = kCap;
  Check(usmm_device_open(NULL, NULL, &device));
  Check(usmm_stream_create(device, &stream));
  Check(usmm_pool_create(device, USMM_KIND_DEVICE, &options, &pool));

  const int pattern = 7;
  int host[kCount];
  void* block;
  Check(usmm_alloc_async(pool, sizeof host, 0, stream, &block));
  Check(usmm_fill(block, sizeof host, &pattern, sizeof pattern, stream));
  Check(usmm_copy(host, block, sizeof host, stream));
  Check(usmm_free_async(block, stream));
  Check(usmm_stream_synchronize(stream));
  bool right = host[0] == pattern && host[kCount - 1] == pattern;

  right &= usmm_alloc(pool, kCap + 1, 0, &block) == USMM_ERROR_OUT_OF_MEMORY;
  right &= usmm_last_error()->shortage == USMM_SHORTAGE_CAP;
  printf("%s\n", usmm_last_error()->message);
  right &= usmm_alloc(pool, SIZE_MAX, 0, &block) == USMM_ERROR_INVALID_SIZE;
  printf("%s\n", usmm_last_error()->message);

  usmm_pool_release(pool);
  usmm_stream_release(stream);
  usmm_device_release(device);
  return right ? EXIT_SUCCESS : EXIT_FAILURE;
}
