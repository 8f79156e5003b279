// Stands in for libcuda.so.1, or with -DNVRTC=12 or 13 for NVRTC. It runs no kernels, does each copy as late as it may,
// says on standard error when it makes a context, allocates, zeroes or waits, and aborts on a handle from before a
// reset.

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define DOES_NOTHING(name) \
  int name() { return 0; }

#ifdef NVRTC
int nvrtcVersion(int* major, int* minor) { return *major = NVRTC, *minor = 0; }
int nvrtcGetNumSupportedArchs(int* count) { return *count = NVRTC == 12 ? 3 : 2, 0; }
int nvrtcGetSupportedArchs(int* list) { return list[0] = 75, list[1] = 90, NVRTC == 12 && (list[2] = 70), 0; }
DOES_NOTHING(nvrtcCreateProgram)
DOES_NOTHING(nvrtcCompileProgram)
DOES_NOTHING(nvrtcGetProgramLogSize)
DOES_NOTHING(nvrtcGetProgramLog)
DOES_NOTHING(nvrtcGetCUBINSize)
DOES_NOTHING(nvrtcGetCUBIN)
DOES_NOTHING(nvrtcDestroyProgram)
#else
enum { OUT_OF_MEMORY = 2, NOT_READY = 600, MEMORY = 1 << 30, MAJOR = 75, MINOR = 76 };

typedef struct {
  void *to, *from;
  size_t bytes;
} Copy;

typedef struct {
  int context, queued, done;
  Copy copies[256];
} Stream;

typedef struct {
  Stream* stream;
  int position;
} Event;

static int context_id = 1;
static _Thread_local size_t current;
static size_t used;
static Stream legacy;

static int setting(const char* name, int usual) { return getenv(name) ? atoi(getenv(name)) : usual; }
static int say(const char* what) { return fprintf(stderr, "driver: %s\n", what), 0; }

static Stream* live(Stream* stream) {
  if (stream && stream != &legacy && stream->context != context_id) abort();
  return stream ? stream : &legacy;
}

static int advance(Stream* stream, int position) {
  if (stream->done < position) say("wait");
  for (; stream->done < position; ++stream->done) {
    Copy* copy = &stream->copies[stream->done];
    memcpy(copy->to, copy->from, copy->bytes);
  }
  return 0;
}

int cuInit() { return setting("STAND_IN_STATUS", 0); }
int cuDriverGetVersion(int* version) { return *version = setting("STAND_IN_VERSION", 13000), 0; }
int cuGetErrorString(int status, const char** text) { return *text = "a fault", 0; }
int cuDeviceGetCount(int* count) { return *count = 4, 0; }
int cuDeviceGet(int* card, int index) { return *card = index, 0; }
int cuDeviceTotalMem_v2(size_t* bytes) { return *bytes = MEMORY, 0; }

int cuDeviceGetAttribute(int* value, int id) {
  const int compute = setting("STAND_IN_COMPUTE", 90);
  return *value = id == MAJOR ? compute / 10 : id == MINOR ? compute % 10 : id == 8 || id == 97 ? 200000 : 1024, 0;
}

int cuDevicePrimaryCtxRetain(size_t* context, int card) {
  fprintf(stderr, "driver: context on %d\n", card);
  return *context = 1 + card, setting("STAND_IN_CONTEXT_STATUS", 0);
}

int cuDevicePrimaryCtxReset_v2() { return ++context_id, 0; }
int cuCtxGetId(size_t context, long long* id) { return *id = context_id, 0; }
int cuCtxGetCurrent(size_t* context) { return *context = current, 0; }
int cuCtxSetCurrent(size_t context) { return current = context, 0; }

int cuMemAlloc_v2(size_t** block, size_t bytes) {
  if (used + bytes > MEMORY) return OUT_OF_MEMORY;
  *block = (size_t*)aligned_alloc(256, bytes + 511 & ~255) + 32;
  (*block)[-1] = bytes, (*block)[-2] = context_id, used += bytes;
  return say("allocate");
}

int cuMemFree_v2(size_t* block) {
  if (block[-2] != context_id) abort();
  return used -= block[-1], say("free and wait");
}

int cuMemHostAlloc(void** block, size_t bytes) { return *block = malloc(bytes), 0; }
int cuMemHostRegister_v2(void) { return 0; }
int cuMemHostUnregister(void) { return 0; }
int cuMemsetD8Async(void* to, char value, size_t bytes) { return memset(to, value, bytes), say("zero"); }

int cuMemcpyHtoDAsync_v2(void* to, void* from, size_t bytes, Stream* stream) {
  stream = live(stream);
  return stream->copies[stream->queued++] = (Copy){to, from, bytes}, 0;
}

int cuMemcpyDtoHAsync_v2(void* to, void* from, size_t bytes, Stream* stream) {
  return cuMemcpyHtoDAsync_v2(to, from, bytes, stream);
}

int cuStreamCreate(Stream** stream) { return *stream = calloc(1, sizeof(Stream)), (*stream)->context = context_id, 0; }
int cuStreamDestroy_v2(Stream* stream) { return live(stream), 0; }
int cuStreamSynchronize(Stream* stream) { return advance(live(stream), live(stream)->queued); }
int cuLaunchKernelEx(Stream** config) { return live(config[4]), 0; }
int cuEventCreate(Event** event) { return *event = malloc(sizeof(Event)), 0; }
int cuEventRecord(Event* event, Stream* stream) { return *event = (Event){live(stream), live(stream)->queued}, 0; }
int cuEventQuery(Event* event) { return live(event->stream)->done < event->position ? NOT_READY : 0; }
int cuEventSynchronize(Event* event) { return advance(live(event->stream), event->position); }
int cuEventDestroy_v2(Event* event) { return live(event->stream), free(event), 0; }
int cuModuleLoadData() { return say("load"); }
DOES_NOTHING(cuDeviceGetName)
DOES_NOTHING(cuCtxGetDevice)
DOES_NOTHING(cuThreadExchangeStreamCaptureMode)
DOES_NOTHING(cuStreamIsCapturing)
DOES_NOTHING(cuStreamBeginCapture_v2)
DOES_NOTHING(cuStreamEndCapture)
DOES_NOTHING(cuGraphInstantiateWithFlags)
DOES_NOTHING(cuGraphLaunch)
DOES_NOTHING(cuGraphDestroy)
DOES_NOTHING(cuGraphExecDestroy)
DOES_NOTHING(cuModuleGetFunction)
DOES_NOTHING(cuFuncGetAttribute)
DOES_NOTHING(cuFuncSetAttribute)
DOES_NOTHING(cuTensorMapEncodeTiled)
DOES_NOTHING(cuTensorMapEncodeIm2col)
#endif
