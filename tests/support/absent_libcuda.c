// Stands in for NVIDIA's driver. It hands each launch to Python. The functions that are not here do nothing.
#include <string.h>

void (*on_launch)(const void *config, void *function, void **parameters);

int cuLaunchKernelEx(const void *config, void *function, void **parameters, void **extra) {
  on_launch(config, function, parameters);
  return 0;
}

// An address is its own address on the device.
int cuPointerGetAttribute(void **result, int attribute, void *address) {
  *result = address;
  return 0;
}

int cuCtxGetCurrent(void **context) {
  *context = context;
  return 0;
}

int cuTensorMapEncodeTiled(void **map, int dtype, unsigned rank, void *address) {
  memset(map, 0, 128);
  *map = address;
  return 0;
}
