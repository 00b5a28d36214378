/* The simulator's libnvidia-ml.so.1, with what Slurm's own NVML plugin needs beyond it.
 *
 * Like the real library, it keeps the device files open from nvmlInit until nvmlShutdown.
 */
#define nvmlInitWithFlags simulated_init
#define nvmlShutdown simulated_shutdown
#include "nvml.c"
#undef nvmlInitWithFlags
#undef nvmlShutdown

static int open_devices[MAX_GPUS], open_count;

static void close_devices(void) {
    while (open_count) close(open_devices[--open_count]);
}

int nvmlInitWithFlags(unsigned flags) {
    close_devices();
    int code = simulated_init(flags);
    for (int i = 0; !code && i < count; i++) {
        char file[4096];
        int fd = text(visible[i], "file", file, sizeof file) ? -1 : open(file, O_RDWR | O_CLOEXEC);
        if (fd >= 0) open_devices[open_count++] = fd;
    }
    return code;
}

int nvmlInit_v2(void) { return nvmlInitWithFlags(0); }

int nvmlShutdown(void) {
    close_devices();
    return simulated_shutdown();
}

int nvmlSystemGetNVMLVersion(char *out, unsigned size) { return nvmlSystemGetDriverVersion(out, size); }

int nvmlDeviceGetCpuAffinity(Device device, unsigned size, unsigned long *cpus) {
    cpus[0] = (1UL << sysconf(_SC_NPROCESSORS_CONF)) - 1;
    return SUCCESS;
}

/* Every link leads to an NVSwitch. */
int nvmlDeviceGetNvLinkRemotePciInfo_v2(Device device, unsigned link, PciInfo *pci) {
    *pci = (PciInfo){.bus = 7, .bus_id = "00000000:07:00.0"};
    return SUCCESS;
}

#define UNSUPPORTED(function) \
    int function() { return NOT_SUPPORTED; }

UNSUPPORTED(nvmlDeviceGetApplicationsClock)
UNSUPPORTED(nvmlDeviceGetGraphicsRunningProcesses_v3)
UNSUPPORTED(nvmlDeviceGetProcessUtilization)
UNSUPPORTED(nvmlDeviceGetSupportedGraphicsClocks)
UNSUPPORTED(nvmlDeviceGetSupportedMemoryClocks)
UNSUPPORTED(nvmlDeviceResetApplicationsClocks)
UNSUPPORTED(nvmlDeviceSetApplicationsClocks)
