#pragma once

#include <cstdint>
#include <memory>
#include <utility>

#include "mem_point_keys.h"
#include "ubdiag.h"

// Or GCC warns when a buffer is tracked before it is filled.
#if defined(__GNUC__) && __GNUC__ >= 11 && !defined(__clang__)
#define UBDIAG_NEVER_READS(argument) __attribute__((access(none, argument)))
#else
#define UBDIAG_NEVER_READS(argument)
#endif

namespace UbDiag {
namespace detail {

// By key. What is no key of the file shares entry 0.
static uint32_t memKeyIds[MemPointKeyCount() + 1];

// All at once and in order, so that in a process with one file the USDT probes give the keys' own numbers.
__attribute__((cold, noinline, unused)) static uint32_t RegisterMemKeys(uint32_t wanted) noexcept {
    for (uint32_t key = 1; key <= MemPointKeyCount(); ++key) {
        const uint32_t id = ubdiag_mem_key(memPointKeyCategories[key - 1], memPointKeyDescriptions[key - 1]);
        __atomic_store_n(&memKeyIds[key], id, __ATOMIC_RELAXED);
    }
    if (wanted == 0) __atomic_store_n(&memKeyIds[0], ubdiag_mem_key("unknown", ""), __ATOMIC_RELAXED);
    return __atomic_load_n(&memKeyIds[wanted], __ATOMIC_RELAXED);
}

static inline uint32_t IdOf(MemPointKey key) noexcept {
    const uint32_t place = static_cast<uint32_t>(key) <= MemPointKeyCount() ? static_cast<uint32_t>(key) : 0;
    const uint32_t id = __atomic_load_n(&memKeyIds[place], __ATOMIC_RELAXED);
    return id != 0 ? id : RegisterMemKeys(place);
}

}  // namespace detail

/// Counts an object's bytes under a key, from its creation until it is destroyed or assigned over, on any thread.
class MemPoint {
public:
    UBDIAG_NEVER_READS(2) static MemPoint TrackBuffer(MemPointKey key, const void* address, uint64_t size) noexcept {
        return MemPoint(detail::IdOf(key), reinterpret_cast<uintptr_t>(address), size);
    }

    UBDIAG_NEVER_READS(2) static MemPoint TrackValue(MemPointKey key, const void* address, uint64_t size) noexcept {
        return TrackBuffer(key, address, size);
    }

    template <class T>
    static MemPoint TrackObject(MemPointKey key, const T& object, uint64_t extraBytes = 0) noexcept {
        return TrackBuffer(key, std::addressof(object), sizeof(T) + extraBytes);
    }

    MemPoint(MemPoint&& other) noexcept
        : id_(std::exchange(other.id_, 0)), address_(other.address_), size_(other.size_) {}

    MemPoint& operator=(MemPoint&& other) noexcept {
        if (this != &other) {
            Leave();
            id_ = std::exchange(other.id_, 0);
            address_ = other.address_;
            size_ = other.size_;
        }
        return *this;
    }

    ~MemPoint() noexcept { Leave(); }

    void UpdateSize(uint64_t size) noexcept {
        if (id_ != 0) ubdiag_mem_resize(id_, std::exchange(size_, size), size, address_);
    }

private:
    MemPoint(uint32_t id, uintptr_t address, uint64_t size) noexcept : id_(id), address_(address), size_(size) {
        ubdiag_mem_enter(id, size, address);
    }

    void Leave() noexcept {
        if (id_ != 0) ubdiag_mem_leave(id_, size_, address_);
    }

    uint32_t id_;
    uintptr_t address_;
    uint64_t size_;
};

}  // namespace UbDiag
