/* A stand-in for libnvidia-ml.so.1, for the real pynvml to load. gpus.py builds and drives it.
 *
 * Every call reads its answer from a file under $FAKE_NVML_DIR, so a test can change a GPU while an
 * exporter runs. A value with no file is unsupported. A file named `error` holds the code that the
 * driver, or one GPU, fails with. It checks our use of the binding, not a real driver's behaviour.
 */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

enum { SUCCESS = 0, UNINITIALIZED = 1, INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3, VERSION_MISMATCH = 25 };
enum { CLOCK_SM = 1, CLOCK_MEM = 2, MEMORY_V2 = 0x02000028, TEMPERATURE_V1 = 0x0100000C, MIB = 1 << 20 };

typedef uintptr_t Device; /* the index plus one, since a handle must not be null */
#define DRIVER ((Device)0)
#define TRY(call) do { int code = (call); if (code) return code; } while (0)

typedef struct { unsigned gpu, memory; } Utilization;
typedef struct { unsigned long long total, free, used; } Memory;
typedef struct { unsigned version; unsigned long long total, reserved, free, used; } MemoryV2;
typedef struct { unsigned version, sensor; int celsius; } Temperature;
typedef struct { char legacy_id[16]; unsigned domain, bus, device, device_id, subsystem_id; char id[32]; } Pci;

static int sessions;

static int read_file(Device device, const char *name, char *text, unsigned size) {
    char path[4096];
    if (device == DRIVER) snprintf(path, sizeof path, "%s/%s", getenv("FAKE_NVML_DIR"), name);
    else snprintf(path, sizeof path, "%s/gpu%u/%s", getenv("FAKE_NVML_DIR"), (unsigned)device - 1, name);
    FILE *file = fopen(path, "r");
    if (!file) return NOT_SUPPORTED;
    text[fread(text, 1, size - 1, file)] = 0;
    fclose(file);
    return SUCCESS;
}

static int fault(Device device) {
    char text[16];
    return read_file(device, "error", text, sizeof text) ? SUCCESS : atoi(text);
}

static int check(Device device) {
    if (!sessions) return UNINITIALIZED;
    TRY(fault(DRIVER));
    return fault(device);
}

static int get_text(Device device, const char *name, char *text, unsigned size) {
    TRY(check(device));
    return read_file(device, name, text, size);
}

static int get_scaled(Device device, const char *name, double scale, unsigned long long *value) {
    char text[32];
    TRY(get_text(device, name, text, sizeof text));
    *value = atof(text) * scale + 0.5;
    return SUCCESS;
}

static int get_number(Device device, const char *name, double scale, unsigned *value) {
    unsigned long long wide;
    TRY(get_scaled(device, name, scale, &wide));
    *value = wide;
    return SUCCESS;
}

const char *nvmlErrorString(int code) { return "Stand-in error"; }

int nvmlInitWithFlags(unsigned flags) {
    TRY(fault(DRIVER));
    sessions++;
    return SUCCESS;
}

int nvmlShutdown(void) {
    if (!sessions) return UNINITIALIZED;
    sessions--;
    return SUCCESS;
}

int nvmlSystemGetDriverVersion(char *text, unsigned size) { return get_text(DRIVER, "version", text, size); }
int nvmlDeviceGetCount_v2(unsigned *count) { return get_number(DRIVER, "count", 1, count); }
int nvmlDeviceGetUUID(Device device, char *text, unsigned size) { return get_text(device, "uuid", text, size); }
int nvmlDeviceGetName(Device device, char *text, unsigned size) { return get_text(device, "name", text, size); }
int nvmlDeviceGetPciInfo_v3(Device device, Pci *pci) { return get_text(device, "bus_id", pci->id, sizeof pci->id); }
int nvmlDeviceGetPowerUsage(Device device, unsigned *mw) { return get_number(device, "power_watts", 1000, mw); }

int nvmlDeviceGetHandleByIndex_v2(unsigned index, Device *device) {
    *device = index + 1;
    return check(*device);
}

int nvmlDeviceGetUtilizationRates(Device device, Utilization *rates) {
    TRY(get_number(device, "utilization", 1, &rates->gpu));
    return get_number(device, "memory_utilization", 1, &rates->memory);
}

int nvmlDeviceGetClockInfo(Device device, unsigned clock, unsigned *mhz) {
    if (clock != CLOCK_SM && clock != CLOCK_MEM) return NOT_SUPPORTED;
    return get_number(device, clock == CLOCK_SM ? "sm_clock_mhz" : "memory_clock_mhz", 1, mhz);
}

int nvmlDeviceGetTemperature(Device device, unsigned sensor, unsigned *celsius) {
    return sensor ? INVALID_ARGUMENT : get_number(device, "temperature", 1, celsius);
}

static int get_memory(Device device, MemoryV2 *memory) {
    TRY(get_scaled(device, "total_mib", MIB, &memory->total));
    TRY(get_scaled(device, "reserved_mib", MIB, &memory->reserved));
    TRY(get_scaled(device, "used_mib", MIB, &memory->used));
    memory->free = memory->total - memory->reserved - memory->used;
    return SUCCESS;
}

int nvmlDeviceGetMemoryInfo(Device device, Memory *memory) {
    MemoryV2 parts;
    TRY(get_memory(device, &parts));
    *memory = (Memory){parts.total, parts.free, parts.used + parts.reserved};
    return SUCCESS;
}

#ifndef OLD_DRIVER
int nvmlDeviceGetMemoryInfo_v2(Device device, MemoryV2 *memory) {
    return memory->version == MEMORY_V2 ? get_memory(device, memory) : VERSION_MISMATCH;
}

int nvmlDeviceGetTemperatureV(Device device, Temperature *reading) {
    if (reading->version != TEMPERATURE_V1) return VERSION_MISMATCH;
    return reading->sensor ? INVALID_ARGUMENT : get_number(device, "temperature", 1, (unsigned *)&reading->celsius);
}
#endif
