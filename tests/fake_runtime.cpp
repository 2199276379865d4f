// Preloaded, it lets torch believe in two GPUs, so that it allocates from pinhold's `cpu` backend.
// Nothing runs: there are no kernels, and no work is ever queued.

#include <cstdint>
#include <cstdlib>
#include <cstring>

constexpr size_t kDeviceBytes = size_t{16} << 30;
static thread_local int current_device = 0;
static uintptr_t last_stream = 1 << 20;

extern "C" {

// pinhold's own driver finds no device.
int cuInit(unsigned) {
  return 100;
}

int cuDevicePrimaryCtxGetState(int, unsigned*, int* active) {
  return *active = 1, 0;
}

int cudaGetDeviceCount(int* count) {
  return *count = 2, 0;
}

int cudaGetDevice(int* device) {
  return *device = current_device, 0;
}

int cudaSetDevice(int device) {
  return current_device = device, 0;
}

// Its totalGlobalMem follows the name and two ids.
int cudaGetDeviceProperties(char* properties, int) {
  return *reinterpret_cast<size_t*>(properties + 288) = kDeviceBytes, 0;
}

int cudaDriverGetVersion(int* version) {
  return *version = 13000, 0;
}

int cudaMalloc(void** address, size_t size) {
  return posix_memalign(address, 512, size) ? 2 : 0;
}

int cudaFree(void* address) {
  return free(address), 0;
}

int cudaMemGetInfo(size_t* free, size_t* total) {
  return *free = *total = kDeviceBytes, 0;
}

int cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  return *least = 0, *greatest = -1, 0;
}

int cudaStreamCreateWithPriority(uintptr_t* stream, unsigned, int) {
  return *stream = last_stream += 8, 0;
}

int cudaStreamIsCapturing(void*, int* status) {
  return *status = 0, 0;
}

// Its first fields are the kind of memory, and the device.
int cudaPointerGetAttributes(int* attributes, const void*) {
  return attributes[0] = 2, attributes[1] = current_device, 0;
}

int cudaDeviceSynchronize() {
  return 0;
}

int cudaGetLastError() {
  return 0;
}
}
