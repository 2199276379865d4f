// The CUDA runtime, on top of the driver. A function that is missing here reaches NVIDIA's runtime,
// which finds no driver that it can use, and fails.

#include <cuda_runtime_api.h>
#include <dlfcn.h>

#include <algorithm>
#include <string>
#include <utility>

#include "machine.h"

extern "C" CUresult cuStreamGetCaptureInfo_v2(
    CUstream, CUstreamCaptureStatus*, cuuint64_t*, CUgraph*, const CUgraphNode**, size_t*);

using namespace standin;

namespace {

thread_local cudaError_t last_error = cudaSuccess;
thread_local cudaStream_t launch_stream = nullptr;

// The two have the same numbers for their errors.
cudaError_t noted(CUresult result) {
  const auto error = static_cast<cudaError_t>(result);
  last_error = error == cudaSuccess || error == cudaErrorNotReady ? last_error : error;
  return error;
}

// Calls a driver function, on the first device if the thread has no context.
template <typename... Parameters>
cudaError_t drive(CUresult (*function)(Parameters...), auto... arguments) {
  CUcontext context = nullptr;
  if (cuCtxGetCurrent(&context) == CUDA_SUCCESS && !context) {
    cudaSetDevice(0);
  }
  return noted(function((Parameters)arguments...));
}

cudaError_t run(const std::function<void()>& body) {
  return drive(call, body);
}

cudaError_t copy_async(void* to, const void* from, size_t len, cudaStream_t stream, bool of_peers) {
  return run([&] { copy(Address(to), Address(from), len, stream, of_peers); });
}

cudaError_t launch(cudaStream_t stream) {
  return run([&] { submit(stream, [] { return true; }); });
}

} // namespace

extern "C" {

cudaError_t cudaGetLastError() {
  return std::exchange(last_error, cudaSuccess);
}

cudaError_t cudaPeekAtLastError() {
  return last_error;
}

cudaError_t cudaDriverGetVersion(int* version) {
  return noted(cuDriverGetVersion(version));
}

cudaError_t cudaGetDriverEntryPointByVersion(
    const char* name,
    void** function,
    unsigned,
    unsigned long long,
    cudaDriverEntryPointQueryResult* result) {
  void* driver = dlopen("libcuda.so.1", RTLD_NOW);
  *function = dlsym(driver, (std::string(name) + "_v2").c_str());
  *function = *function ? *function : dlsym(driver, name);
  // torch asks for all that it might call at once, and wants each to exist.
  const auto unsupported = +[] { return CUDA_ERROR_NOT_SUPPORTED; };
  *function = *function ? *function : reinterpret_cast<void*>(unsupported);
  if (result) {
    *result = cudaDriverEntryPointSuccess;
  }
  return cudaSuccess;
}

// Devices

cudaError_t cudaGetDeviceCount(int* count) {
  return noted(cuDeviceGetCount(count));
}

cudaError_t cudaGetDevice(int* device) {
  *device = 0;
  const CUresult result = cuCtxGetDevice(device);
  return result == CUDA_ERROR_INVALID_CONTEXT ? cudaSuccess : noted(result);
}

cudaError_t cudaSetDevice(int device) {
  CUcontext context = nullptr;
  const CUresult result = cuDevicePrimaryCtxRetain(&context, device);
  return noted(result == CUDA_SUCCESS ? cuCtxSetCurrent(context) : result);
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  *properties = {};
  properties->major = 9;
  properties->warpSize = 32;
  properties->multiProcessorCount = 8;
  properties->maxThreadsPerBlock = properties->maxThreadsPerMultiProcessor = 1024;
  std::fill_n(properties->maxThreadsDim, 3, 1024);
  std::fill_n(properties->maxGridSize, 3, 65535);
  properties->totalGlobalMem = device_bytes();
  return noted(cuDeviceGetName(properties->name, sizeof properties->name, device));
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  return noted(cuDeviceGetAttribute(value, CUdevice_attribute(attribute), device));
}

cudaError_t cudaDeviceCanAccessPeer(int* can, int device, int peer) {
  return noted(cuDeviceCanAccessPeer(can, device, peer));
}

cudaError_t cudaDeviceEnablePeerAccess(int owner, unsigned) {
  return run([&] { connect_peers(owner, current_context().device); });
}

cudaError_t cudaDeviceSynchronize() {
  return drive(cuCtxSynchronize);
}

// Memory

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  return drive(cuMemGetInfo, free, total);
}

cudaError_t cudaMalloc(void** address, size_t len) {
  *address = nullptr;
  return len ? drive(cuMemAlloc, address, len) : cudaSuccess;
}

cudaError_t cudaFree(void* address) {
  return address ? drive(cuMemFree, address) : run([] {});
}

cudaError_t cudaIpcGetMemHandle(cudaIpcMemHandle_t* handle, void* address) {
  return drive(cuIpcGetMemHandle, handle, address);
}

cudaError_t cudaIpcOpenMemHandle(void** address, cudaIpcMemHandle_t handle, unsigned flags) {
  return drive(cuIpcOpenMemHandle, address, std::bit_cast<CUipcMemHandle>(handle), flags);
}

cudaError_t cudaIpcCloseMemHandle(void* address) {
  return drive(cuIpcCloseMemHandle, address);
}

cudaError_t cudaHostAlloc(void** address, size_t len, unsigned flags) {
  return drive(cuMemHostAlloc, address, len, flags);
}

cudaError_t cudaFreeHost(void* address) {
  return drive(cuMemFreeHost, address);
}

cudaError_t cudaHostRegister(void* address, size_t len, unsigned flags) {
  return drive(cuMemHostRegister, address, len, flags);
}

cudaError_t cudaHostUnregister(void* address) {
  return drive(cuMemHostUnregister, address);
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* out, const void* pointer) {
  *out = {};
  // An unknown address is of the type 0, and is no error.
  cuPointerGetAttribute(&out->type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, Address(pointer));
  cuPointerGetAttribute(&out->device, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, Address(pointer));
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t len, cudaMemcpyKind, cudaStream_t on) {
  return copy_async(to, from, len, on, false);
}

cudaError_t cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t len, cudaStream_t on) {
  return copy_async(to, from, len, on, true);
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t len, cudaMemcpyKind kind) {
  const cudaError_t error = copy_async(to, from, len, nullptr, false);
  return error || kind == cudaMemcpyDeviceToDevice ? error : cudaStreamSynchronize(nullptr);
}

cudaError_t cudaMemsetAsync(void* address, int value, size_t len, cudaStream_t stream) {
  return drive(cuMemsetD8Async, address, value, len, stream);
}

// Streams and events

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  return drive(cuStreamCreate, stream, flags);
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int) {
  return drive(cuStreamCreate, stream, flags);
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  return drive(cuStreamDestroy, stream);
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  return drive(cuStreamQuery, stream);
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return drive(cuStreamSynchronize, stream);
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
  return drive(cuStreamWaitEvent, stream, event, flags);
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  return drive(cuEventCreate, event, flags);
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  return drive(cuEventDestroy, event);
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return drive(cuEventRecord, event, stream);
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) {
  return flags ? noted(CUDA_ERROR_NOT_SUPPORTED) : cudaEventRecord(event, stream);
}

cudaError_t cudaIpcGetEventHandle(cudaIpcEventHandle_t* handle, cudaEvent_t event) {
  return drive(cuIpcGetEventHandle, handle, event);
}

cudaError_t cudaIpcOpenEventHandle(cudaEvent_t* event, cudaIpcEventHandle_t handle) {
  return drive(cuIpcOpenEventHandle, event, std::bit_cast<CUipcEventHandle>(handle));
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  return drive(cuEventQuery, event);
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  return drive(cuEventSynchronize, event);
}

// Kernels. The compiler's code for `<<<...>>>` calls those with underscores.

unsigned __cudaPushCallConfiguration(dim3, dim3, size_t, cudaStream_t stream) {
  launch_stream = stream;
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3*, dim3*, size_t*, cudaStream_t* stream) {
  *stream = launch_stream;
  return cudaSuccess;
}

cudaError_t __cudaGetKernel(cudaKernel_t*, const void*) {
  return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(cudaKernel_t, dim3, dim3, void**, size_t, cudaStream_t stream) {
  return launch(stream);
}

cudaError_t cudaLaunchKernel(const void*, dim3, dim3, void**, size_t, cudaStream_t stream) {
  return launch(stream);
}

// Graphs. CUDA 13 has added the data of edges to several of these.

#if CUDART_VERSION >= 13000
#define EDGES(...) __VA_ARGS__,
#else
#define EDGES(...)
#endif

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  return noted(cuThreadExchangeStreamCaptureMode(reinterpret_cast<CUstreamCaptureMode*>(mode)));
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  return drive(cuStreamBeginCapture, stream, mode);
}

cudaError_t cudaStreamBeginCaptureToGraph(
    cudaStream_t stream,
    cudaGraph_t graph,
    const cudaGraphNode_t*,
    const cudaGraphEdgeData*,
    size_t,
    cudaStreamCaptureMode mode) {
  return run([&] { begin_capture(stream, CUstreamCaptureMode(mode), graph); });
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  return drive(cuStreamEndCapture, stream, graph);
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return drive(cuStreamIsCapturing, stream, status);
}

cudaError_t cudaStreamGetCaptureInfo(
    cudaStream_t stream,
    cudaStreamCaptureStatus* status,
    unsigned long long* id,
    cudaGraph_t* graph,
    const cudaGraphNode_t** dependencies,
    EDGES(const cudaGraphEdgeData**) size_t* count) {
  return drive(cuStreamGetCaptureInfo_v2, stream, status, id, graph, dependencies, count);
}

cudaError_t cudaStreamUpdateCaptureDependencies(
    cudaStream_t stream, cudaGraphNode_t*, EDGES(const cudaGraphEdgeData*) size_t, unsigned) {
  return run([&] { require(find_stream(stream)->capture != nullptr, CUDA_ERROR_ILLEGAL_STATE); });
}

cudaError_t cudaGraphConditionalHandleCreate(
    cudaGraphConditionalHandle* handle, cudaGraph_t, unsigned, unsigned) {
  *handle = 1;
  return cudaSuccess;
}

cudaError_t cudaGraphAddNode(
    cudaGraphNode_t* node,
    cudaGraph_t graph,
    const cudaGraphNode_t*,
    EDGES(const cudaGraphEdgeData*) size_t,
    cudaGraphNodeParams* parameters) {
  return run([&] {
    require(parameters->type == cudaGraphNodeTypeConditional, CUDA_ERROR_NOT_SUPPORTED);
    require(parameters->conditional.size == 1, CUDA_ERROR_NOT_SUPPORTED);
    parameters->conditional.phGraph_out = add_conditional_node(graph, node);
  });
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t* nodes, size_t* count) {
  return drive(cuGraphGetNodes, graph, nodes, count);
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* out, cudaGraph_t graph, unsigned long long flags) {
  return drive(cuGraphInstantiateWithFlags, out, graph, flags);
}

cudaError_t cudaGraphInstantiateWithFlags(
    cudaGraphExec_t* out, cudaGraph_t graph, unsigned long long flags) {
  return drive(cuGraphInstantiateWithFlags, out, graph, flags);
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  return drive(cuGraphLaunch, executable, stream);
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  return drive(cuGraphDestroy, graph);
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
  return drive(cuGraphExecDestroy, executable);
}

cudaError_t cudaUserObjectCreate(
    cudaUserObject_t* object, void* pointer, cudaHostFn_t destructor, unsigned count, unsigned flags) {
  return drive(cuUserObjectCreate, object, pointer, destructor, count, flags);
}

cudaError_t cudaUserObjectRelease(cudaUserObject_t object, unsigned count) {
  return drive(cuUserObjectRelease, object, count);
}

cudaError_t cudaGraphRetainUserObject(
    cudaGraph_t graph, cudaUserObject_t object, unsigned count, unsigned flags) {
  return drive(cuGraphRetainUserObject, graph, object, count, flags);
}
}
