// A libcuda with two devices that run nothing. It notes what each launch was given, for the tests to read.
#include <stdint.h>
#include <string.h>

enum { SUCCESS = 0, INVALID_CONTEXT = 201 };
enum { MAX_THREADS_PER_BLOCK = 1, CAPABILITY_MAJOR = 75, CAPABILITY_MINOR = 76 };
enum { DEVICES = 2, FIRST_CONTEXT = 0x1000, MAX_DEPTH = 32, MAX_WORDS = 64 };

// The start of a CUlaunchConfig.
typedef struct {
    unsigned grid[3], block[3], shared_bytes;
    intptr_t stream;
} Config;

struct {
    int64_t launches, device;
    int64_t words_wanted;  // Set by a test whose kernel takes that many 8-byte parameters.
    int64_t words[MAX_WORDS];
    Config config;
    int64_t waited_at;  // The number of launches when a context was last synchronised.
} seen;

// Each thread has a stack of contexts. Entry 0 is always "none".
static _Thread_local intptr_t contexts[MAX_DEPTH];
static _Thread_local int depth;

#define GIVE(name, parameters, statement) \
    int name parameters { statement; return SUCCESS; }

GIVE(cuInit, (unsigned flags), )
GIVE(cuDriverGetVersion, (int *version), *version = 13000)
GIVE(cuDeviceGetCount, (int *count), *count = DEVICES)
GIVE(cuDeviceGet, (int *device, int ordinal), *device = ordinal)
GIVE(cuDeviceGetName, (char *name, int size, int device), strncpy(name, "Stub that runs nothing", size))
GIVE(cuDeviceGetUuid, (char *uuid, int device), memset(uuid, device + 1, 16))
GIVE(cuDeviceGetAttribute, (int *value, int which, int device),
     *value = which == CAPABILITY_MAJOR ? 8 : which == CAPABILITY_MINOR ? 0
            : which == MAX_THREADS_PER_BLOCK ? 1024 : 1)
GIVE(cuDevicePrimaryCtxRetain, (intptr_t *context, int device), *context = FIRST_CONTEXT + device)
GIVE(cuCtxGetCurrent, (intptr_t *context), *context = contexts[depth])
GIVE(cuCtxPushCurrent, (intptr_t context), contexts[++depth] = context)
GIVE(cuCtxSetCurrent, (intptr_t context), depth -= depth > 0; if (context) contexts[++depth] = context)
GIVE(cuStreamGetCtx, (intptr_t stream, intptr_t *context), *context = contexts[depth])
GIVE(cuLibraryLoadData, (intptr_t *library), static intptr_t last = 0x100000; *library = last += 2)
GIVE(cuLibraryGetKernel, (intptr_t *kernel, intptr_t library), *kernel = library + 1)
GIVE(cuKernelGetAttribute, (int *value), *value = 1)
GIVE(cuFuncGetAttribute, (int *value), *value = 1)
GIVE(cuCtxSynchronize, (void), seen.waited_at = seen.launches)
GIVE(cuMemAlloc, (intptr_t *address, size_t size), static intptr_t last = 1L << 40; *address = last += 1L << 32)
GIVE(cuMemGetInfo, (size_t *free, size_t *total), *free = *total = 1L << 34)
GIVE(cuGetErrorName, (int error, const char **text), *text = "STUB_ERROR")
GIVE(cuGetErrorString, (int error, const char **text), *text = "an error in the stub driver")

int cuCtxGetDevice(int *device) {
    *device = contexts[depth] - FIRST_CONTEXT;
    return depth ? SUCCESS : INVALID_CONTEXT;
}

int cuCtxPopCurrent(intptr_t *context) {
    if (!depth) return INVALID_CONTEXT;
    if (context) *context = contexts[depth];
    depth--;
    return SUCCESS;
}

int cuLaunchKernelEx(const Config *config, intptr_t kernel, int64_t **parameters) {
    if (!depth) return INVALID_CONTEXT;
    seen.launches++;
    seen.device = contexts[depth] - FIRST_CONTEXT;
    seen.config = *config;
    for (int i = 0; i < seen.words_wanted; i++) seen.words[i] = *parameters[i];
    return SUCCESS;
}

static int do_nothing(void) { return SUCCESS; }

#define KNOWN(function) if (!strcmp(name, #function)) *address = (void *)function;

// cuda.bindings finds every other function through this one.
int cuGetProcAddress_v2(const char *name, void **address, int version, uint64_t flags, int *status) {
    *address = strcmp(name, "cuGetProcAddress") ? (void *)do_nothing : (void *)cuGetProcAddress_v2;
    KNOWN(cuDriverGetVersion) KNOWN(cuGetErrorName) KNOWN(cuGetErrorString)
    KNOWN(cuDeviceGetCount) KNOWN(cuDeviceGet) KNOWN(cuDeviceGetName) KNOWN(cuDeviceGetUuid)
    KNOWN(cuDeviceGetAttribute) KNOWN(cuDevicePrimaryCtxRetain) KNOWN(cuStreamGetCtx)
    KNOWN(cuCtxGetCurrent) KNOWN(cuCtxSetCurrent) KNOWN(cuCtxPushCurrent) KNOWN(cuCtxPopCurrent)
    KNOWN(cuCtxGetDevice) KNOWN(cuLibraryLoadData) KNOWN(cuLibraryGetKernel)
    KNOWN(cuKernelGetAttribute) KNOWN(cuFuncGetAttribute) KNOWN(cuLaunchKernelEx)
    KNOWN(cuCtxSynchronize) KNOWN(cuMemAlloc) KNOWN(cuMemGetInfo)
    if (status) *status = 0;
    return SUCCESS;
}
