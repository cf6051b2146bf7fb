// Guarded memory. Each buffer lies against an inaccessible page, and the slack on its other side is checked afterwards.
#include <algorithm>
#include <csetjmp>
#include <cstdarg>
#include <cstdio>
#include <cstring>
#include <map>
#include <string>
#include <sys/mman.h>
#include <vector>

namespace simt {
static sigjmp_buf escape;
static char fault[512];

// Abandons the launch. `simt_launch` returns the message.
[[noreturn]] static void fail(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(fault, 400, format, arguments);
    va_end(arguments);
    siglongjmp(escape, 1);
}

constexpr size_t PAGE = 4096, GUARD = 1 << 20;
static size_t round_up(size_t size, size_t unit) { return (size + unit - 1) / unit * unit; }

struct Region {
    std::string name;
    char *mapping, *data;
    size_t room, bytes;

    // `skew` is the address modulo 16, which a copy of a misaligned tensor must keep.
    Region(std::string name, size_t bytes, size_t skew, bool guard_start)
        : name(name), room(round_up(bytes + skew, PAGE)), bytes(bytes) {
        int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
        mapping = (char *)mmap(nullptr, room + 2 * GUARD, PROT_NONE, flags, -1, 0);
        if (mapping == MAP_FAILED || mprotect(start(), room, PROT_READ | PROT_WRITE)) throw std::bad_alloc();
        data = start() + skew + (guard_start ? 0 : room - round_up(bytes + skew, 16));
        std::fill(start(), data, POISON);
        std::fill(data + bytes, start() + room, POISON);
    }
    Region(const Region &) = delete;
    ~Region() { munmap(mapping, room + 2 * GUARD); }

    char *start() const { return mapping + GUARD; }
    bool surrounds(const void *p) const { return size_t((const char *)p - mapping) < room + 2 * GUARD; }
    [[noreturn]] void blame(const void *p) const {
        fail("out-of-bounds access: byte %td of %s, which has %zu bytes", (const char *)p - data, name.c_str(), bytes);
    }
    void check_slack() const {
        for (auto [p, end] : {std::pair{start(), data}, {data + bytes, start() + room}})
            for (; p < end; p++)
                if (*p != (char)POISON) blame(p);
    }
};

constexpr uint32_t DYNAMIC_BASE = 1024, STATIC_BASE = 1 << 20;  // addresses in the shared space
static std::map<uint32_t, Region> globals, shared;
static bool guard_starts;

static Region &shared_region(uint32_t address, const char *name, size_t bytes) {
    auto [place, is_new] = shared.try_emplace(address, name, bytes, 0, guard_starts);
    if (is_new) memset(place->second.data, POISON, bytes);
    return place->second;
}
void *static_shared(uint32_t offset, size_t bytes) {
    return shared_region(STATIC_BASE + offset, "a shared array", bytes).data;
}
uint8_t *dynamic_shared_start() { return (uint8_t *)shared.at(DYNAMIC_BASE).data; }

uint32_t shared_address(const void *pointer) {
    for (auto &[base, region] : shared)
        if (region.surrounds(pointer)) return base + ((const char *)pointer - region.data);
    fail("not a pointer to shared memory");
}

static char *resolve_shared(uint32_t address, size_t bytes) {
    if (address % bytes) fail("misaligned %zu-byte access to shared memory", bytes);
    for (auto &[base, region] : shared)
        if (address >= base && address + bytes <= base + region.bytes) return region.data + (address - base);
    fail("out-of-bounds access: shared address %u", address);
}

// Nothing of one block's shared memory may reach the next.
static void retire_shared() {
    for (auto &[base, region] : shared) region.check_slack(), memset(region.data, POISON, region.bytes);
}

[[noreturn]] static void blame_address(const void *address) {
    for (auto *regions : {&globals, &shared})
        for (auto &[key, region] : *regions)
            if (region.surrounds(address)) region.blame(address);
    fail("out-of-bounds access: address %p, far from every argument", address);
}

extern "C" char *simt_allocate(int argument, size_t bytes, size_t skew, bool guard_start) try {
    std::string name = "argument " + std::to_string(argument);
    return globals.try_emplace(argument, name, bytes, skew, guard_start).first->second.data;
} catch (const std::bad_alloc &) {
    return nullptr;
}
extern "C" void simt_free_all() { globals.clear(); }
}  // namespace simt
