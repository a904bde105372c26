/* A stand-in for libnvidia-ml.so.1, for the real pynvml to load. gpus.py builds and drives it.
 *
 * Every call reads its answer from a file under $FAKE_NVML_DIR, so a test can change a GPU while an
 * exporter runs. A value with no file is unsupported, and "!N" fails with code N. A file named `error`
 * holds the code that the driver, or one GPU, fails with, or "hang" to block every call.
 * A call for the value NAME spins for the microseconds in the driver's file `cost_NAME`, and is noted in `calls`
 * if those files exist.
 * It checks our use of the binding, not a real driver's behaviour.
 */
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { SUCCESS = 0, UNINITIALIZED = 1, INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3, NOT_FOUND = 6 };
enum { INSUFFICIENT_SIZE = 7, TIMEOUT = 10, VERSION_MISMATCH = 25, UNKNOWN = 999 };
enum { CLOCK_SM = 1, CLOCK_MEM = 2, MIB = 1 << 20, MIG_SLOTS = 7, XID_EVENT = 8 };
enum { MEMORY_V2 = 0x02000028, TEMPERATURE_V1 = 0x0100000C, MARGIN_V1 = 0x01000008 };
enum { AS_WIDE = 3, FIELD_MEMORY_TEMPERATURE = 82, FIELD_NVLINK_TX = 138, FIELD_NVLINK_RX = 139 };

typedef unsigned long long Wide;
typedef uintptr_t Device; /* the index plus one, since a handle must not be null; above it, the MIG slot's */
#define DRIVER ((Device)0)
#define PARENT(device) ((device) & 0xFF)
#define IN_SLOT(device, slot) ((device) | ((slot) + 1) << 8)
#define TRY(call) do { int code = (call); if (code) return code; } while (0)

typedef struct { unsigned gpu, memory; } Utilization;
typedef struct { Wide total, free, used; } Memory;
typedef struct { unsigned version; Wide total, reserved, free, used; } MemoryV2;
typedef struct { unsigned version, sensor; int celsius; } Temperature;
typedef struct { unsigned version, value; } Versioned;
typedef struct { char legacy_id[16]; unsigned domain, bus, device, device_id, subsystem_id; char id[32]; } Pci;
typedef struct { unsigned id, scope; int64_t time, latency; unsigned type, code; Wide value; } Field;
typedef struct { unsigned pid; Wide bytes; unsigned gpu_instance, compute_instance; } Process;
typedef struct { unsigned pid; Wide time; unsigned sm, memory, encoder, decoder; } ProcessSample;
typedef struct { Device device; Wide type, data; unsigned gpu_instance, compute_instance; } Event;
typedef struct { long offset; char registered[256]; } EventSet;
typedef struct { Device device; double time; } GpmSample;
typedef struct { unsigned id, code; double value; char *names[3]; } GpmMetric;
typedef struct { unsigned version, count; GpmSample *older, *newer; GpmMetric metrics[]; } GpmRequest;

static _Atomic int root, sessions, load_at_init, costly;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

__attribute__((constructor)) static void open_root(void) { root = open(getenv("FAKE_NVML_DIR"), O_RDONLY | O_CLOEXEC); }

static int open_file(Device device, const char *name) {
    char path[128];
    unsigned gpu = PARENT(device) - 1, slot = (device >> 8) - 1;
    if (device == DRIVER) return openat(root, name, O_RDONLY);
    if (device == PARENT(device)) snprintf(path, sizeof path, "gpu%u/%s", gpu, name);
    else snprintf(path, sizeof path, "gpu%u/mig%u/%s", gpu, slot, name);
    return openat(root, path, O_RDONLY);
}

static int read_file(Device device, const char *name, char *text, unsigned size) {
    int file = open_file(device, name);
    if (file < 0) return NOT_SUPPORTED;
    text[read(file, text, size - 1)] = 0;
    close(file);
    return text[0] == '!' ? atoi(text + 1) : SUCCESS;
}

/* A second number in the file is how much the first grows each second. */
static int read_number(Device device, const char *name, double *value) {
    char text[64], *rest;
    TRY(read_file(device, name, text, sizeof text));
    *value = strtod(text, &rest);
    if (*rest) *value += atof(rest) * now();
    return SUCCESS;
}

static int number_or_zero(Device device, const char *name) {
    double value = 0;
    read_number(device, name, &value);
    return value;
}

static int fault(Device device) {
    char text[16];
    while (!read_file(device, "error", text, sizeof text)) {
        if (strcmp(text, "hang")) return atoi(text);
        usleep(20000);
    }
    return SUCCESS;
}

static int check(Device device) {
    if (!sessions) return UNINITIALIZED;
    TRY(fault(DRIVER));
    return device == DRIVER ? SUCCESS : fault(PARENT(device));
}

static void charge(const char *name) {
    char text[64];
    int calls = costly ? openat(root, "calls", O_WRONLY | O_APPEND) : -1;
    if (calls >= 0) dprintf(calls, "%s\n", name), close(calls);
    snprintf(text, sizeof text, "cost_%s", name);
    for (double until = costly ? now() + number_or_zero(DRIVER, text) / 1e6 : 0; until && now() < until;);
}

static int get_text(Device device, const char *name, char *text, unsigned size) {
    TRY(check(device));
    return read_file(device, name, text, size);
}

static int get_wide(Device device, const char *name, double scale, Wide *value) {
    double number;
    TRY(check(device));
    charge(name);
    TRY(read_number(device, name, &number));
    *value = (long long)(number * scale + (number < 0 ? -0.5 : 0.5));
    return SUCCESS;
}

static int get_number(Device device, const char *name, double scale, unsigned *value) {
    Wide wide;
    TRY(get_wide(device, name, scale, &wide));
    *value = wide;
    return SUCCESS;
}

#define TEXT(call, name) \
    int nvmlDeviceGet##call(Device device, char *text, unsigned size) { return get_text(device, name, text, size); }
#define NUMBER(call, name, scale) \
    int nvmlDeviceGet##call(Device device, unsigned *value) { return get_number(device, name, scale, value); }
#define WIDE(call, name) \
    int nvmlDeviceGet##call(Device device, Wide *value) { return get_wide(device, name, 1, value); }

/* The driver */

const char *nvmlErrorString(int code) { return "Stand-in error"; }

int nvmlInitWithFlags(unsigned flags) {
    TRY(fault(DRIVER));
    costly = number_or_zero(DRIVER, "costly");
    if (!sessions++) load_at_init = number_or_zero(DRIVER, "loads");
    return SUCCESS;
}

int nvmlShutdown(void) {
    if (!sessions) return UNINITIALIZED;
    sessions--;
    return SUCCESS;
}

int nvmlSystemGetDriverVersion(char *text, unsigned size) { return get_text(DRIVER, "version", text, size); }

/* After a reload, nothing is found until every opening of the library has been closed. */
int nvmlDeviceGetCount_v2(unsigned *count) {
    TRY(get_number(DRIVER, "count", 1, count));
    return load_at_init == number_or_zero(DRIVER, "loads") ? SUCCESS : UNKNOWN;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, Device *device) {
    *device = index + 1;
    return check(*device);
}

/* Readings */

TEXT(UUID, "uuid")
TEXT(Name, "name")
NUMBER(PowerUsage, "power_watts", 1000)
NUMBER(PowerManagementLimit, "power_limit_watts", 1000)
NUMBER(EnforcedPowerLimit, "enforced_limit_watts", 1000)
NUMBER(FanSpeed, "fan", 1)
NUMBER(PerformanceState, "pstate", 1)
NUMBER(EncoderUtilization, "encoder", 1)
NUMBER(DecoderUtilization, "decoder", 1)
NUMBER(PcieReplayCounter, "pcie_replays", 1)
NUMBER(CurrPcieLinkGeneration, "pcie_generation", 1)
NUMBER(CurrPcieLinkWidth, "pcie_width", 1)
NUMBER(GridLicensableFeatures_v4, "licensable", 1)
WIDE(TotalEnergyConsumption, "energy_millijoules")
WIDE(CurrentClocksThrottleReasons, "clock_event_reasons")

int nvmlDeviceGetPciInfo_v3(Device device, Pci *pci) { return get_text(device, "bus_id", pci->id, sizeof pci->id); }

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

int nvmlDeviceGetTemperatureThreshold(Device device, unsigned kind, unsigned *celsius) {
    if (kind > 1) return NOT_SUPPORTED;
    return get_number(device, kind ? "slowdown_temperature" : "shutdown_temperature", 1, celsius);
}

static int get_memory(Device device, MemoryV2 *memory) {
    TRY(get_wide(device, "total_mib", MIB, &memory->total));
    TRY(get_wide(device, "reserved_mib", MIB, &memory->reserved));
    TRY(get_wide(device, "used_mib", MIB, &memory->used));
    memory->free = memory->total - memory->reserved - memory->used;
    return SUCCESS;
}

int nvmlDeviceGetMemoryInfo(Device device, Memory *memory) {
    MemoryV2 parts;
    TRY(get_memory(device, &parts));
    *memory = (Memory){parts.total, parts.free, parts.used + parts.reserved};
    return SUCCESS;
}

/* The call succeeds while single fields fail and read 0. */
int nvmlDeviceGetFieldValues(Device device, int count, Field *fields) {
    TRY(check(device));
    charge("fields");
    for (Field *field = fields; field < fields + count; field++) {
        char name[32];
        double value = 0;
        snprintf(name, sizeof name, "field%u", field->id);
        field->code = read_number(device, name, &value);
        field->type = AS_WIDE;
        field->value = value;
        /* As in driver 545, this one is narrower than its type says. */
        if (field->id == FIELD_MEMORY_TEMPERATURE) field->value |= 0xBADULL << 32;
        int per_link = field->id == FIELD_NVLINK_TX || field->id == FIELD_NVLINK_RX;
        if (per_link && field->scope != UINT32_MAX) field->value /= 18;
    }
    return SUCCESS;
}

/* XIDs are lines of "GPU CODE" in one file. A set hears only those that follow its creation. */

int nvmlEventSetCreate(EventSet **set) {
    TRY(check(DRIVER));
    int file = open_file(DRIVER, "xids");
    *set = calloc(1, sizeof **set);
    (*set)->offset = lseek(file, 0, SEEK_END);
    close(file);
    return SUCCESS;
}

int nvmlEventSetFree(EventSet *set) {
    free(set);
    return SUCCESS;
}

int nvmlDeviceRegisterEvents(Device device, Wide types, EventSet *set) {
    unsigned supported;
    TRY(get_number(device, "events", 1, &supported));
    set->registered[device] = (types & XID_EVENT) != 0;
    return SUCCESS;
}

int nvmlEventSetWait_v2(EventSet *set, Event *event, unsigned milliseconds) {
    TRY(check(DRIVER));
    for (;;) {
        char line[32] = {0}, *end;
        unsigned gpu, code;
        int file = open_file(DRIVER, "xids");
        ssize_t size = pread(file, line, sizeof line - 1, set->offset);
        close(file);
        if (size <= 0 || !(end = strchr(line, '\n'))) return TIMEOUT;
        set->offset += end + 1 - line;
        sscanf(line, "%u %u", &gpu, &code);
        *event = (Event){gpu + 1, XID_EVENT, code, UINT32_MAX, UINT32_MAX};
        if (set->registered[event->device]) return SUCCESS;
    }
}

#ifndef OLD_DRIVER
WIDE(CurrentClocksEventReasons, "clock_event_reasons")

int nvmlDeviceGetMemoryInfo_v2(Device device, MemoryV2 *memory) {
    return memory->version == MEMORY_V2 ? get_memory(device, memory) : VERSION_MISMATCH;
}

int nvmlDeviceGetTemperatureV(Device device, Temperature *reading) {
    if (reading->version != TEMPERATURE_V1) return VERSION_MISMATCH;
    return nvmlDeviceGetTemperature(device, reading->sensor, (unsigned *)&reading->celsius);
}

int nvmlDeviceGetMarginTemperature(Device device, Versioned *margin) {
    return margin->version == MARGIN_V1 ? get_number(device, "margin", 1, &margin->value) : VERSION_MISMATCH;
}

/* Processes are lines of "PID BYTES", where -1 bytes are unknown. */

static int get_processes(Device device, const char *name, unsigned *count, Process *processes) {
    char text[4096], *rest = text;
    unsigned room = *count, instance = device == PARENT(device) ? UINT32_MAX : number_or_zero(device, "id");
    TRY(get_text(device, name, text, sizeof text));
    for (*count = 0; *rest; ++*count) {
        unsigned pid = strtoul(rest, &rest, 10);
        Wide bytes = strtoll(rest, &rest, 10);
        if (*count < room) processes[*count] = (Process){pid, bytes, instance, 0};
    }
    return *count > room ? INSUFFICIENT_SIZE : SUCCESS;
}

int nvmlDeviceGetComputeRunningProcesses_v3(Device device, unsigned *count, Process *processes) {
    return get_processes(device, "processes", count, processes);
}

int nvmlDeviceGetGraphicsRunningProcesses_v3(Device device, unsigned *count, Process *processes) {
    return get_processes(device, "graphics_processes", count, processes);
}

/* Samples are lines of "PID SM MEMORY". */

int nvmlDeviceGetProcessUtilization(Device device, ProcessSample *samples, unsigned *count, Wide since) {
    char text[4096], *rest = text;
    unsigned room = samples ? *count : 0;
    TRY(get_text(device, "process_utilization", text, sizeof text));
    if (samples) charge("process_utilization");
    for (*count = 0; *rest; ++*count) {
        ProcessSample sample = {.pid = strtoul(rest, &rest, 10), .time = since + 1};
        sample.sm = strtoul(rest, &rest, 10);
        sample.memory = strtoul(rest, &rest, 10);
        if (*count < room) samples[*count] = sample;
    }
    return !*count ? NOT_FOUND : *count > room ? INSUFFICIENT_SIZE : SUCCESS;
}

/* MIG */

NUMBER(MigMode, "mig_mode", 1)
NUMBER(GpuInstanceId, "id", 1)

int nvmlDeviceGetMaxMigDeviceCount(Device device, unsigned *count) {
    *count = MIG_SLOTS;
    return check(device);
}

int nvmlDeviceGetMigDeviceHandleByIndex(Device device, unsigned slot, Device *part) {
    TRY(check(device));
    *part = IN_SLOT(device, slot);
    return number_or_zero(*part, "id") ? SUCCESS : NOT_FOUND;
}

int nvmlDeviceGetHandleByUUID(const char *uuid, Device *part) {
    char text[96];
    for (Device device = 1; device <= 16; device++)
        for (unsigned slot = 0; slot < MIG_SLOTS; slot++)
            if (!read_file(*part = IN_SLOT(device, slot), "uuid", text, sizeof text) && !strncmp(text, uuid, strlen(uuid)))
                return SUCCESS;
    return NOT_FOUND;
}

int nvmlDeviceGetDeviceHandleFromMigDeviceHandle(Device part, Device *device) {
    *device = PARENT(part);
    return SUCCESS;
}

/* GPM */

int nvmlGpmQueryDeviceSupport(Device device, Versioned *support) {
    support->value = number_or_zero(device, "gpm");
    return check(device);
}

int nvmlGpmSampleAlloc(GpmSample **sample) {
    *sample = calloc(1, sizeof **sample);
    return SUCCESS;
}

int nvmlGpmSampleFree(GpmSample *sample) {
    free(sample);
    return SUCCESS;
}

int nvmlGpmSampleGet(Device device, GpmSample *sample) {
    char text[16];
    *sample = (GpmSample){device, now()};
    charge("profiling");
    return get_text(PARENT(device), "gpm", text, sizeof text);
}

int nvmlGpmMigSampleGet(Device device, unsigned id, GpmSample *sample) {
    for (unsigned slot = 0; slot < MIG_SLOTS; slot++)
        if (number_or_zero(IN_SLOT(device, slot), "id") == id) return nvmlGpmSampleGet(IN_SLOT(device, slot), sample);
    return INVALID_ARGUMENT;
}

int nvmlGpmMetricsGet(GpmRequest *request) {
    GpmSample *older = request->older, *newer = request->newer;
    if (request->version != 1) return VERSION_MISMATCH;
    if (older->device != newer->device || newer->time - older->time < 0.1) return INVALID_ARGUMENT;
    for (GpmMetric *metric = request->metrics; metric < request->metrics + request->count; metric++) {
        char name[32];
        snprintf(name, sizeof name, "gpm%u", metric->id);
        metric->code = read_number(newer->device, name, &metric->value);
    }
    return SUCCESS;
}
#endif
