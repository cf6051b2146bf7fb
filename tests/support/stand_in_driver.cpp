// A libcuda.so.1 that runs nothing: it keeps a real driver's rules of contexts and attributes, and logs each call.
// Its devices are sm_90, sm_86, sm_75, and two that NVRTC does not know.
// The context of device d has the handle 0x1000 + d.
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <map>
#include <mutex>
#include <sstream>
#include <string>
#include <vector>

namespace {
enum { OK = 0, INVALID_VALUE = 1, INVALID_DEVICE = 101, INVALID_IMAGE = 200, INVALID_CONTEXT = 201 };
enum { INVALID_HANDLE = 400, NOT_FOUND = 500, CAPTURE_UNSUPPORTED = 900 };
enum { GLOBAL_MODE = 0, RELAXED_MODE = 2, EXCLUSIVE = 3, OWN_STREAM = 77, FIRST_CONTEXT = 0x1000, MAX_DYNAMIC_SHARED = 8 };

struct Device { int major, minor, processors, shared_bytes; };
struct Module { uintptr_t context; };
struct Function { std::string name; uintptr_t context; unsigned shared_limit = 48 << 10; };

const Device devices[] = {
    {9, 0, 132, 227 << 10}, {8, 6, 82, 99 << 10}, {7, 5, 40, 64 << 10}, {12, 9, 48, 99 << 10}, {19, 0, 200, 227 << 10}};
int driver_release = 13000;
thread_local std::vector<uintptr_t> contexts;
thread_local int capture_mode = GLOBAL_MODE;
std::map<std::string, std::vector<int>> parameter_sizes;
std::map<std::string, int> failures;
std::mutex log_lock;
std::string log_text;

uintptr_t current() { return contexts.empty() ? 0 : contexts.back(); }
int planted(const char *call) { return failures.count(call) ? failures.extract(call).mapped() : OK; }

template <class... Words> int logged(const Words &...words) {
    std::ostringstream line;
    ((line << words << ' '), ...);
    std::lock_guard guard(log_lock);
    log_text += line.str() + '\n';
    return OK;
}

int init(unsigned) { return planted("cuInit"); }
int device_get(int *device, int index) { return *device = index, index < 5 ? OK : INVALID_DEVICE; }
int device_name(char *name, int room, int device) { return snprintf(name, room, "Stand-in %d", device), OK; }
int retain(uintptr_t *context, int device) { return *context = FIRST_CONTEXT + device, OK; }
int get_current(uintptr_t *context) { return *context = current(), OK; }
int push(uintptr_t context) { return contexts.push_back(context), logged("push", context - FIRST_CONTEXT); }
int exchange_mode(int *mode) { return std::swap(*mode, capture_mode), OK; }

int create_stream(uintptr_t *stream, unsigned flags) {
    return current() ? *stream = OWN_STREAM, logged("stream", flags) : INVALID_CONTEXT;
}

int wait_for_stream(uintptr_t stream) {
    if (capture_mode != RELAXED_MODE) return CAPTURE_UNSUPPORTED;
    return stream == OWN_STREAM ? planted("cuStreamSynchronize") : INVALID_HANDLE;
}

int pop(uintptr_t *context) {
    if (contexts.empty()) return INVALID_CONTEXT;
    return *context = current(), contexts.pop_back(), OK;
}

int attribute(int *value, int which, int index) {
    const Device &d = devices[index];
    std::map<int, int> known = {{16, d.processors}, {20, index == 1 ? EXCLUSIVE : 0},
                                {75, d.major}, {76, d.minor}, {97, d.shared_bytes}};
    return known.count(which) ? *value = known[which], OK : INVALID_VALUE;
}

int load_module(Module **module, const char *image) {
    if (!current()) return INVALID_CONTEXT;
    if (capture_mode != RELAXED_MODE) return CAPTURE_UNSUPPORTED;  // as if a capture were always under way
    if (memcmp(image, "\177ELF", 4)) return INVALID_IMAGE;
    *module = new Module{current()};
    return logged("load", current() - FIRST_CONTEXT);
}

int host_alloc(void **memory, size_t bytes, unsigned flags) {
    if (!current()) return INVALID_CONTEXT;
    if (capture_mode != RELAXED_MODE) return CAPTURE_UNSUPPORTED;
    return *memory = memset(new char[bytes], 0xff, bytes), logged("allocate", flags);
}

int get_function(Function **function, Module *module, const char *name) {
    return parameter_sizes.count(name) ? *function = new Function{name, module->context}, OK : NOT_FOUND;
}

int set_attribute(Function *function, int which, int bytes) {
    if (which != MAX_DYNAMIC_SHARED || bytes > devices[function->context - FIRST_CONTEXT].shared_bytes)
        return INVALID_VALUE;
    return function->shared_limit = bytes, OK;
}

int parameter_info(Function *function, size_t index, size_t *offset, size_t *size) {
    auto &sizes = parameter_sizes[function->name];
    return index < sizes.size() ? *offset = 0, *size = sizes[index], OK : INVALID_VALUE;
}

int launch(Function *function, unsigned x, unsigned y, unsigned z, unsigned threads_x, unsigned threads_y,
           unsigned threads_z, unsigned shared_bytes, uintptr_t stream, void **parameters, void **extra) {
    if (int status = planted("cuLaunchKernel")) return status;
    if (!current()) return INVALID_CONTEXT;
    if (current() != function->context) return INVALID_HANDLE;
    if (!x || y * z * threads_y * threads_z != 1 || shared_bytes > function->shared_limit || extra) return INVALID_VALUE;
    usleep(100);  // the GIL is free now, so another thread would have time to spoil a shared buffer
    std::string values;
    for (int size : parameter_sizes.at(function->name)) {
        const char *parameter = (const char *)*parameters++;
        for (int offset = 0; offset < size; offset += 8) {  // a table has many words
            uint64_t bits = 0;
            memcpy(&bits, parameter + offset, std::min(size - offset, 8));
            values += std::to_string(bits) + ' ';
        }
    }
    return logged("launch", function->name, current() - FIRST_CONTEXT, x, threads_x, shared_bytes, stream, values);
}
}  // namespace

extern "C" {
int cuDriverGetVersion(int *version) { return *version = driver_release, OK; }

int cuGetProcAddress_v2(const char *name, void **address, int, uint64_t, int *) {
    static const std::map<std::string, void *> calls = {
        {"cuInit", (void *)init},
        {"cuDriverGetVersion", (void *)cuDriverGetVersion},
        {"cuDeviceGet", (void *)device_get},
        {"cuDeviceGetName", (void *)device_name},
        {"cuDeviceGetAttribute", (void *)attribute},
        {"cuDevicePrimaryCtxRetain", (void *)retain},
        {"cuCtxGetCurrent", (void *)get_current},
        {"cuCtxPushCurrent", (void *)push},
        {"cuCtxPopCurrent", (void *)pop},
        {"cuThreadExchangeStreamCaptureMode", (void *)exchange_mode},
        {"cuStreamCreate", (void *)create_stream},
        {"cuStreamSynchronize", (void *)wait_for_stream},
        {"cuMemHostAlloc", (void *)host_alloc},
        {"cuModuleLoadData", (void *)load_module},
        {"cuModuleGetFunction", (void *)get_function},
        {"cuFuncSetAttribute", (void *)set_attribute},
        {"cuFuncGetParamInfo", (void *)parameter_info},
        {"cuLaunchKernel", (void *)launch},
    };
    return *address = calls.count(name) ? calls.at(name) : nullptr, OK;
}

// The map holds what it was given, for the log to show.
int cuTensorMapEncodeTiled(uint64_t *map, int item, unsigned rank, uint64_t address, const uint64_t *sizes,
                           const uint64_t *strides, const uint32_t *box, const uint32_t *steps, int interleave,
                           int swizzle, int promotion, int fill) {
    if (!current()) return INVALID_CONTEXT;
    if ((uintptr_t)map % 64 || address % 16 || rank > 4 || interleave || fill) return INVALID_VALUE;
    memset(map, 0, 128);
    map[0] = address, map[1] = item, map[2] = swizzle;
    for (unsigned axis = 0; axis < rank; axis++) {
        if (steps[axis] != 1 || !sizes[axis] || (axis && strides[axis - 1] % 16)) return INVALID_VALUE;
        map[4 + axis] = sizes[axis], map[8 + axis] = axis ? strides[axis - 1] : 0, map[12 + axis] = box[axis];
    }
    return logged("encode", address);
}

// For the tests.
void declare(const char *name, int count, const int *sizes) { parameter_sizes[name].assign(sizes, sizes + count); }
void fail_once(const char *call, int status) { failures[call] = status; }
void set_release(int release) { driver_release = release; }
int current_capture_mode() { return capture_mode; }
const char *take_log() {
    static std::string taken;
    taken = log_text, log_text.clear();
    return taken.c_str();
}
}
