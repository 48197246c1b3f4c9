// A stand-in for libamdhip64.so: as much of HIP as IREE's `hip` driver and epigemm call.
//
// Device memory is host memory, and every call finishes before it returns, so streams and events
// are mere handles. Code objects and launches go to the Python interpreter through `Hooks`.
// The current device, the limits of a launch and the rules of capture are those of ROCm's clr.

#include <elf.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
  SUCCESS = 0,
  INVALID_VALUE = 1,
  OUT_OF_MEMORY = 2,
  INVALID_CONFIGURATION = 9,
  NO_DEVICE = 100,
  INVALID_DEVICE = 101,
  INVALID_CONTEXT = 201,
  NO_BINARY = 209,
  NOT_SUPPORTED = 801,
  CAPTURE_UNSUPPORTED = 900,
  CAPTURE_INVALIDATED = 901,
};

// A thread's last error stays until it is read, so that another library may come upon it.
static _Thread_local int last_error;
static int fail(int error) { return last_error = error; }

int hipGetLastError(void) {
  int error = last_error;
  return last_error = SUCCESS, error;
}

// ---- What Python sees ------------------------------------------------------------------------

typedef struct {
  char architecture[64];
  int compute_units, wave_size, lds_bytes;
} Device;

typedef struct {  // `load` and `find` return a handle, or 0 for a refusal
  intptr_t (*load)(int device, const void *code_object, size_t size);
  intptr_t (*find)(intptr_t module, const char *name);
  void (*launch)(intptr_t function, const unsigned *grid, const unsigned *block, void *stream,
                 void **arguments);
  void (*copy)(void *to, const void *from, size_t size, void *stream);
} Hooks;

static const Device *devices;
static int device_count;
static Hooks hooks;
static _Thread_local int current_device;

void emulator_attach(const Device *table, int count, const Hooks *callbacks) {
  devices = table;
  device_count = count;
  current_device = 0;
  hooks = *callbacks;
}

typedef struct Allocation {
  struct Allocation *next;
  char *start;
  size_t size;
} Allocation;

static Allocation *allocations;
static pthread_mutex_t allocations_lock = PTHREAD_MUTEX_INITIALIZER;

// Makes memory the device's, as a caching allocator would without a call to HIP.
int emulator_track(void *start, size_t size) {
  Allocation *entry = malloc(sizeof *entry);
  if (!entry) return OUT_OF_MEMORY;
  pthread_mutex_lock(&allocations_lock);
  *entry = (Allocation){allocations, start, size};
  allocations = entry;
  pthread_mutex_unlock(&allocations_lock);
  return SUCCESS;
}

static int forget(void *start) {
  pthread_mutex_lock(&allocations_lock);
  Allocation **link = &allocations;
  while (*link && (*link)->start != start) link = &(*link)->next;
  Allocation *entry = *link;
  if (entry) *link = entry->next;
  pthread_mutex_unlock(&allocations_lock);
  int status = entry ? SUCCESS : INVALID_VALUE;
  free(entry);
  return status;
}

// The exact size of the live allocation that holds `address`, and its start; 0 if there is none.
size_t emulator_allocation(const char *address, char **start) {
  size_t size = 0;
  pthread_mutex_lock(&allocations_lock);
  for (Allocation *entry = allocations; entry && !size; entry = entry->next) {
    if (entry->start <= address && address < entry->start + entry->size) {
      *start = entry->start;
      size = entry->size;
    }
  }
  pthread_mutex_unlock(&allocations_lock);
  return size;
}

// ---- Devices and contexts --------------------------------------------------------------------

typedef struct {  // hipDeviceProp_tR0000
  char name[256];
  size_t global_memory, lds_per_block;
  int registers_per_block, wave_size, threads_per_block, block_limits[3], grid_limits[3];
  int clock, memory_clock, bus_width;
  size_t constant_memory;
  int major, minor, compute_units, unused[9];
  size_t lds_per_compute_unit;
  int also_unused[3];
  char architecture[256];
  int last_unused[35];
} Properties;
_Static_assert(sizeof(Properties) == 792, "the size that HIP's header gives it");

enum {  // hipDeviceAttribute_t
  CONCURRENT_MANAGED_ACCESS = 9,
  MAX_BLOCK_X = 26,
  MAX_BLOCK_Y = 27,
  MAX_BLOCK_Z = 28,
  COMPUTE_UNITS = 63,
  LDS_PER_BLOCK = 74,
  MEMORY_POOLS = 88,
};

int hipInit(unsigned flags) { return device_count ? SUCCESS : NO_DEVICE; }
int hipRuntimeGetVersion(int *version) { return *version = 60400000, SUCCESS; } /* 6.4.0 */
int hipGetDeviceCount(int *count) { return *count = device_count, SUCCESS; }
int hipDeviceGet(int *device, int index) { return *device = index, SUCCESS; }
int hipDeviceCanAccessPeer(int *can) { return *can = 0, SUCCESS; }
int hipDeviceGetUuid(char *uuid, int device) { return memset(uuid, device + 1, 16), SUCCESS; }

int hipDeviceGetName(char *name, int size, int device) {
  snprintf(name, size, "Emulated %s", devices[device].architecture);
  return SUCCESS;
}

int hipGetDeviceProperties(Properties *properties, int device) {
  *properties = (Properties){
      .lds_per_block = devices[device].lds_bytes,
      .wave_size = devices[device].wave_size,
      .threads_per_block = 1024,
      .block_limits = {1024, 1024, 1024},
      .compute_units = devices[device].compute_units,
  };
  strcpy(properties->architecture, devices[device].architecture);
  return hipDeviceGetName(properties->name, sizeof properties->name, device);
}

int hipDeviceGetAttribute(int *value, int attribute, int device) {
  switch (attribute) {
    case CONCURRENT_MANAGED_ACCESS:
    case MEMORY_POOLS: return *value = 1, SUCCESS;
    case MAX_BLOCK_X:
    case MAX_BLOCK_Y:
    case MAX_BLOCK_Z: return *value = 1024, SUCCESS;
    case COMPUTE_UNITS: return *value = devices[device].compute_units, SUCCESS;
    case LDS_PER_BLOCK: return *value = devices[device].lds_bytes, SUCCESS;
    default: return NOT_SUPPORTED;
  }
}

// A context is its device's index plus one, so that none is null. The stack of contexts is kept
// apart from the current device: a push selects a device, but a pop does not bring the last back.
static _Thread_local intptr_t contexts[64];
static _Thread_local int depth;

int hipDevicePrimaryCtxRetain(intptr_t *context, int device) {
  return *context = device + 1, SUCCESS;
}
int hipGetDevice(int *device) { return *device = current_device, SUCCESS; }
int hipCtxGetCurrent(intptr_t *context) { return *context = current_device + 1, SUCCESS; }

int hipSetDevice(int device) {
  if (device < 0 || device >= device_count) return fail(INVALID_DEVICE);
  return current_device = device, SUCCESS;
}

int hipCtxPushCurrent(intptr_t context) {
  if (!context) return fail(INVALID_CONTEXT);
  return current_device = context - 1, contexts[depth++] = context, SUCCESS;
}

int hipCtxPopCurrent(intptr_t *context) {
  if (!depth) return fail(INVALID_CONTEXT);
  if (context) *context = contexts[depth - 1];
  return depth--, SUCCESS;
}

int hipCtxSetCurrent(intptr_t context) {
  if (depth) depth--;
  return context ? hipCtxPushCurrent(context) : SUCCESS;
}

// ---- Capture ---------------------------------------------------------------------------------

// One stream at a time can be captured, in the global mode that PyTorch uses. Python keeps the
// graph. Meanwhile any thread that allocates or frees spoils it, unless its own mode is relaxed.
enum { CAPTURE_RELAXED = 2 };

static void *_Atomic capturing;
static _Atomic int is_invalidated;
static _Thread_local int capture_mode;

static int breaks_capture(void) {
  return capturing && capture_mode != CAPTURE_RELAXED && (is_invalidated = 1);
}

int hipStreamBeginCapture(void *stream) {
  is_invalidated = 0;
  capturing = stream;
  return SUCCESS;
}

int hipStreamEndCapture(void) {
  capturing = NULL;
  return is_invalidated ? fail(CAPTURE_INVALIDATED) : SUCCESS;
}

int hipThreadExchangeStreamCaptureMode(int *mode) {
  int previous = capture_mode;
  return capture_mode = *mode, *mode = previous, SUCCESS;
}

// ---- Memory ----------------------------------------------------------------------------------

// Fresh memory is all ones, a NaN in most float types. Only so much of it, so that a tensor of
// many GiB that is touched in a few places stays virtual.
#define POISONED_BYTES ((size_t)64 << 20)

int hipMalloc(void **pointer, size_t size) {
  if (breaks_capture()) return fail(CAPTURE_UNSUPPORTED);
  if (posix_memalign(pointer, 256, size)) return OUT_OF_MEMORY;
  memset(*pointer, 0xff, size < POISONED_BYTES ? size : POISONED_BYTES);
  return emulator_track(*pointer, size);
}

int hipFree(void *pointer) {
  if (breaks_capture()) return fail(CAPTURE_UNSUPPORTED);
  int status = pointer ? forget(pointer) : SUCCESS;
  if (status == SUCCESS) free(pointer);
  return status;
}

int hipMemcpy(void *to, const void *from, size_t size) { return memmove(to, from, size), SUCCESS; }
int hipHostUnregister(void *pointer) { return forget(pointer); }
int hipHostGetDevicePointer(void **device, void *host) { return *device = host, SUCCESS; }

int hipHostRegister(void *pointer, size_t size) {
  return breaks_capture() ? fail(CAPTURE_UNSUPPORTED) : emulator_track(pointer, size);
}

int hipMemcpyDtoDAsync(void *to, const void *from, size_t size, void *stream) {
  return hooks.copy(to, from, size, stream), SUCCESS;
}

// The variants take further arguments (flags, a stream, a pool) that mean nothing here.
#define ALLOCATES(name) int name(void **pointer, size_t size) { return hipMalloc(pointer, size); }
#define FREES(name) int name(void *pointer) { return hipFree(pointer); }
#define COPIES(name) int name(void *to, void *from, size_t n) { return hipMemcpy(to, from, n); }
#define FILLS(name, type)                       \
  int name(type *to, int value, size_t count) { \
    while (count--) *to++ = (type)value;        \
    return SUCCESS;                             \
  }

ALLOCATES(hipHostMalloc) ALLOCATES(hipMallocAsync) ALLOCATES(hipMallocFromPoolAsync)
ALLOCATES(hipMallocManaged) FREES(hipFreeAsync) FREES(hipHostFree)
COPIES(hipMemcpyAsync) COPIES(hipMemcpyHtoDAsync)
FILLS(hipMemset, uint8_t) FILLS(hipMemsetAsync, uint8_t) FILLS(hipMemsetD8Async, uint8_t)
FILLS(hipMemsetD16Async, uint16_t) FILLS(hipMemsetD32Async, uint32_t)

// ---- Code ------------------------------------------------------------------------------------

// A module belongs to the device that was current as it loaded. Its handle's low bits say which.
enum { DEVICE_BITS = 8, DEVICE_MASK = (1 << DEVICE_BITS) - 1 };

int hipModuleLoadData(intptr_t *module, const Elf64_Ehdr *image) {
  size_t size = image->e_shoff + image->e_shnum * image->e_shentsize;  // section headers come last
  *module = hooks.load(current_device, image, size);
  if (!*module) return fail(NO_BINARY);
  return *module = *module << DEVICE_BITS | current_device, SUCCESS;
}

int hipModuleLoadDataEx(intptr_t *module, const Elf64_Ehdr *image) {
  return hipModuleLoadData(module, image);
}

int hipModuleGetFunction(intptr_t *function, intptr_t module, const char *name) {
  *function = hooks.find(module >> DEVICE_BITS, name);
  if (!*function) return fail(INVALID_VALUE);
  return *function = *function << DEVICE_BITS | (module & DEVICE_MASK), SUCCESS;
}

// IREE asks only for the LDS size, to compare it with the device's. The interpreter does that.
int hipFuncGetAttribute(int *value) { return *value = 0, SUCCESS; }

// A kernel's fault is reported in Python. An error would leave IREE's device failed for good, and so
// fail every later test in the process.
int hipModuleLaunchKernel(intptr_t function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                          unsigned block_x, unsigned block_y, unsigned block_z,
                          unsigned dynamic_lds, void *stream, void **arguments) {
  unsigned grid[] = {grid_x, grid_y, grid_z}, block[] = {block_x, block_y, block_z};
  if (grid_x > INT32_MAX || grid_y > 65536 || grid_z > 65536) return fail(INVALID_VALUE);
  for (int axis = 0; axis < 3; axis++) {
    if ((uint64_t)grid[axis] * block[axis] > UINT32_MAX) return fail(INVALID_CONFIGURATION);
    if (!grid[axis]) return fail(INVALID_VALUE);
  }
  // The null stream is the current device's, and a captured launch is checked against that too.
  int needs_current = !stream || stream == capturing;
  if (needs_current && (function & DEVICE_MASK) != current_device) return fail(INVALID_DEVICE);
  hooks.launch(function >> DEVICE_BITS, grid, block, stream, arguments);
  return SUCCESS;
}

int hipLaunchHostFunc(void *stream, void (*function)(void *), void *data) {
  return function(data), SUCCESS;
}

// ---- The rest --------------------------------------------------------------------------------

const char *hipGetErrorName(int error) {
  switch (error) {
    case INVALID_VALUE: return "hipErrorInvalidValue";
    case OUT_OF_MEMORY: return "hipErrorOutOfMemory";
    case NO_DEVICE: return "hipErrorNoDevice";
    case INVALID_CONFIGURATION: return "hipErrorInvalidConfiguration";
    case INVALID_DEVICE: return "hipErrorInvalidDevice";
    case INVALID_CONTEXT: return "hipErrorInvalidContext";
    case CAPTURE_UNSUPPORTED: return "hipErrorStreamCaptureUnsupported";
    case CAPTURE_INVALIDATED: return "hipErrorStreamCaptureInvalidated";
    case NO_BINARY: return "hipErrorNoBinaryForGpu";
    default: return "hipErrorNotSupported";
  }
}

const char *hipGetErrorString(int error) { return "reported by the emulator"; }

static _Atomic intptr_t handles;

#define CREATES(name) int name(intptr_t *handle) { return *handle = ++handles, SUCCESS; }
#define SUCCEEDS(name) int name(void) { return SUCCESS; }
#define REFUSES(name) int name(void) { return NOT_SUPPORTED; }

CREATES(hipEventCreate) CREATES(hipEventCreateWithFlags) CREATES(hipMemPoolCreate)
CREATES(hipStreamCreateWithFlags)

SUCCEEDS(hipDevicePrimaryCtxRelease) SUCCEEDS(hipEventDestroy) SUCCEEDS(hipEventQuery)
SUCCEEDS(hipEventRecord) SUCCEEDS(hipEventSynchronize) SUCCEEDS(hipFuncSetAttribute)
SUCCEEDS(hipMemPoolDestroy) SUCCEEDS(hipMemPoolSetAttribute)
SUCCEEDS(hipMemPoolTrimTo) SUCCEEDS(hipMemPrefetchAsync) SUCCEEDS(hipModuleUnload)
SUCCEEDS(hipStreamDestroy) SUCCEEDS(hipStreamSynchronize) SUCCEEDS(hipStreamWaitEvent)

REFUSES(hipDeviceEnablePeerAccess) REFUSES(hipEventElapsedTime)
REFUSES(hipGraphAddEmptyNode) REFUSES(hipGraphAddEventRecordNode) REFUSES(hipGraphAddKernelNode)
REFUSES(hipGraphAddMemsetNode) REFUSES(hipGraphCreate) REFUSES(hipGraphDestroy)
REFUSES(hipGraphExecDestroy) REFUSES(hipGraphInstantiate) REFUSES(hipGraphLaunch)
REFUSES(hipLaunchKernel) REFUSES(hipModuleGetGlobal)

// An old ROCm is one that lacks a function which IREE needs.
#ifndef OLD_ROCM
REFUSES(hipMemPoolGetAttribute)
#endif
