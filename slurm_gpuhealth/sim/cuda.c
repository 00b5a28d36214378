/* A stand-in for libcuda.so.1, whose device memory is host memory.
 *
 * NODE/cuda.txt has "INIT_ERROR FAILURES DEVICES" and then a line "UUID STATE" for each device that can be
 * made visible. cuInit fails with INIT_ERROR for the first FAILURES processes, or for all if that is -1.
 *
 * The only kernel that it can run is one that writes a constant through its first parameter.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { SUCCESS, OUT_OF_MEMORY = 2, NOT_INITIALIZED, NO_DEVICE = 100, INVALID_PTX = 218, NOT_FOUND = 500 };
enum { ILLEGAL_ADDRESS = 700, TOTAL = 4 << 20 };

static int devices = -1, sticky, visible_line;
static char state[16];
static uint64_t allocated;

static const char *beside(const char *name) {
    static char path[4096];
    Dl_info self;
    dladdr((void *)beside, &self);
    snprintf(path, sizeof path, "%.*s/../%s", (int)(strrchr(self.dli_fname, '/') - self.dli_fname), self.dli_fname, name);
    return path;
}

static FILE *open_beside(const char *name, const char *mode) { return fopen(beside(name), mode); }

int cuInit(unsigned flags) {
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    char uuid[64];
    int error, failures, all;
    (void)flags;
    if (sticky) return sticky;
    FILE *file = open_beside("cuda.txt", "r"), *starts = open_beside("cuda-starts", "a");
    if (!file || !starts || fscanf(file, "%d %d %d", &error, &failures, &all) != 3) return NO_DEVICE;
    long earlier = ftell(starts);
    fputc('.', starts);
    fclose(starts);
    if (error && (failures < 0 || earlier < failures)) return sticky = error;
    if (!visible) return devices = all, SUCCESS;
    for (visible_line = 0; fscanf(file, "%63s %15s", uuid, state) == 2; visible_line++)
        if (!strcmp(uuid, visible)) return devices = 1, SUCCESS;
    return NO_DEVICE;
}

int cuDeviceGetCount(int *count) { return devices < 0 ? NOT_INITIALIZED : (*count = devices, SUCCESS); }
int cuDeviceGet(int *device, int ordinal) { return *device = ordinal, SUCCESS; }
int cuDevicePrimaryCtxRetain(void **context, int device) { return (void)device, *context = &devices, SUCCESS; }
int cuCtxSetCurrent(void *context) { return context == &devices ? SUCCESS : NOT_INITIALIZED; }
int cuCtxSynchronize(void) { return sticky; }

int cuMemGetInfo_v2(size_t *free, size_t *total) {
    *total = TOTAL;
    *free = strcmp(state, "busy") ? TOTAL - 4099 : TOTAL / 8;
    return SUCCESS;
}

int cuMemAlloc_v2(uint64_t *address, size_t size) {
    *address = allocated = (uintptr_t)malloc(size);
    return size > TOTAL ? OUT_OF_MEMORY : SUCCESS;
}

int cuMemsetD32_v2(uint64_t address, unsigned value, size_t count) {
    unsigned *words = (unsigned *)(uintptr_t)address;
    for (size_t i = 0; i < count; i++) words[i] = value;
    if (!strcmp(state, "bad")) words[count - 1] |= 2; /* one bit that is stuck at 1 */
    return SUCCESS;
}

int cuMemcpyDtoH_v2(void *to, uint64_t from, size_t size) { return memcpy(to, (void *)(uintptr_t)from, size), SUCCESS; }

int cuModuleLoadData(char **module, const char *ptx) { return *module = strdup(ptx), SUCCESS; }

int cuModuleGetFunction(const char **kernel, const char *module, const char *name) {
    return (*kernel = strstr(module, name)) ? SUCCESS : NOT_FOUND;
}

/* As on a GPU, the launch itself succeeds, and a bad address shows at the next synchronisation. */
int cuLaunchKernel(const char *kernel, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                   unsigned block_y, unsigned block_z, unsigned shared, void *stream, void **parameters, void **extra) {
    const char *constant = strstr(kernel, "mov.u32");
    uint64_t address = *(uint64_t *)parameters[0];
    unsigned word;
    char command[4200];
    if (!constant || sscanf(constant, "mov.u32 %*s %u", &word) != 1) return INVALID_PTX;
    if (address == allocated) return *(unsigned *)(uintptr_t)address = word, SUCCESS;
    /* The line in cuda.txt is the GPU's number, unless a GPU before it is lost or has MIG on. */
    snprintf(command, sizeof command, "cd -P '%s' && ../../bin/inject \"${PWD##*/}\" xid31 %d", beside("."), visible_line);
    sticky = ILLEGAL_ADDRESS;
    return system(command) ? sticky : SUCCESS;
}
