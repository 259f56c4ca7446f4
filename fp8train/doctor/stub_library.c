// A stand-in for libcuda.so.1. It computes nothing, and refuses what the real driver is documented
// to refuse: bad descriptors, grids and blocks, a thread without a context, another device's kernel.

#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "cuda.h"

// Set from Python.
int stub_shared_bytes[64];
void (*stub_watcher)(CUfunction, unsigned, unsigned, unsigned, void **);

// A context is its device's index plus 1.
static __thread intptr_t context;
static __thread const char *refusal = "no error";

struct CUfunc_st {
  intptr_t context;
  unsigned shared_limit;
};

#define REQUIRE(condition, message)             \
  if (!(condition)) {                           \
    refusal = "the stub driver says: " message; \
    return CUDA_ERROR_INVALID_VALUE;            \
  }

CUresult cuGetErrorString(CUresult error, const char **text) {
  *text = refusal;
  return CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int *version) {
  *version = 13000;
  return CUDA_SUCCESS;
}

// Devices and contexts

CUresult cuDeviceGet(CUdevice *device, int index) {
  *device = index;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN:
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR:
      *value = stub_shared_bytes[device];
      break;
    case CU_DEVICE_ATTRIBUTE_WARP_SIZE:
      *value = 32;
      break;
    default:
      *value = 1;
  }
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *primary, CUdevice device) {
  *primary = (CUcontext)(intptr_t)(device + 1);
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *current) {
  *current = (CUcontext)context;
  return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext current) {
  context = (intptr_t)current;
  return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice *device) {
  REQUIRE(context, "this thread has no context");
  *device = context - 1;
  return CUDA_SUCCESS;
}

// Modules and functions. A module holds one function, and serves as its handle.

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
  REQUIRE(context, "this thread has no context");
  CUfunction function = malloc(sizeof *function);
  *function = (struct CUfunc_st){context, 48 * 1024};
  *module = (CUmodule)function;
  return CUDA_SUCCESS;
}

CUresult cuModuleUnload(CUmodule module) {
  free(module);
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
  *function = (CUfunction)module;
  return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction function) {
  *value = attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0;
  return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  REQUIRE(attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, "unknown attribute");
  function->shared_limit = value;
  return CUDA_SUCCESS;
}

// Launches

CUresult cuPointerGetAttribute(void *value, CUpointer_attribute attribute, CUdeviceptr pointer) {
  *(CUdeviceptr *)value = pointer;
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **parameters,
                          void **extra) {
  REQUIRE(function->context == context, "the kernel was loaded on another device");
  REQUIRE(config->gridDimX >= 1 && config->gridDimX <= INT32_MAX, "bad grid width");
  REQUIRE(config->gridDimY >= 1 && config->gridDimY <= 65535, "bad grid height");
  REQUIRE(config->gridDimZ >= 1 && config->gridDimZ <= 65535, "bad grid depth");
  REQUIRE(config->blockDimX * config->blockDimY * config->blockDimZ <= 1024, "too many threads");
  REQUIRE(config->sharedMemBytes <= function->shared_limit, "too much shared memory");
  if (stub_watcher)
    stub_watcher(function, config->gridDimX, config->gridDimY, config->gridDimZ, parameters);
  return CUDA_SUCCESS;
}

CUresult cuTensorMapEncodeTiled(CUtensorMap *map, CUtensorMapDataType type, cuuint32_t rank,
                                void *address, const cuuint64_t *sizes, const cuuint64_t *strides,
                                const cuuint32_t *box, const cuuint32_t *element_strides,
                                CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  int element = 4;
  if (type == CU_TENSOR_MAP_DATA_TYPE_UINT8) element = 1;
  if (type == CU_TENSOR_MAP_DATA_TYPE_UINT16 || type == CU_TENSOR_MAP_DATA_TYPE_FLOAT16 ||
      type == CU_TENSOR_MAP_DATA_TYPE_BFLOAT16)
    element = 2;
  REQUIRE(context, "this thread has no context");
  REQUIRE((uintptr_t)map % 64 == 0, "the descriptor is not aligned to 64 bytes");
  REQUIRE(address && (uintptr_t)address % 16 == 0, "the address is not aligned to 16 bytes");
  REQUIRE(rank >= 1 && rank <= 5, "the rank is not from 1 to 5");
  uint64_t extent = element;
  for (unsigned dim = 0; dim < rank; dim++) {
    REQUIRE(sizes[dim] >= 1 && sizes[dim] <= 1ull << 32, "a size is not from 1 to 2^32");
    REQUIRE(box[dim] >= 1 && box[dim] <= 256, "a side of the box is not from 1 to 256");
    if (dim + 1 < rank) {
      REQUIRE(strides[dim] % 16 == 0, "a stride is not a multiple of 16 bytes");
      REQUIRE(strides[dim] < 1ull << 40, "a stride is too long");
      REQUIRE(strides[dim] >= extent * sizes[dim], "a stride is shorter than what it spans");
      extent = strides[dim];
    }
  }
  REQUIRE(box[0] * element % 16 == 0, "a row of the box is not a multiple of 16 bytes");
  REQUIRE(swizzle == CU_TENSOR_MAP_SWIZZLE_NONE || box[0] * element <= 16u << swizzle,
          "a row of the box is wider than its swizzle");
  // The real encoding is opaque. This one differs whenever an argument does.
  uint64_t *words = memset(map, 0, sizeof *map);
  words[0] = (uintptr_t)address;
  words[1] = type | rank << 8 | swizzle << 12 | fill << 16;
  for (unsigned dim = 0; dim < rank; dim++) {
    words[2 + dim] = sizes[dim] << 16 | box[dim];
    words[8 + dim] = dim + 1 < rank ? strides[dim] : 0;
  }
  return CUDA_SUCCESS;
}

// Triton links against these too. Nothing here depends on them.

CUresult cuFuncSetCacheConfig(CUfunction function, CUfunc_cache config) { return CUDA_SUCCESS; }
CUresult cuCtxGetLimit(size_t *value, CUlimit limit) { return CUDA_ERROR_NOT_SUPPORTED; }
CUresult cuCtxSetLimit(CUlimit limit, size_t value) { return CUDA_ERROR_NOT_SUPPORTED; }
CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) {
  return CUDA_ERROR_NOT_SUPPORTED;
}
