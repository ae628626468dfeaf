#pragma once

#include <cstdint>
#include <string_view>
#include <type_traits>

#include "perf_level.h"

#ifndef UBDIAG_DISABLE
#include "ubdiag.h"
#endif

// Each translation unit has its own key table, so the linker must not merge the code that picks one. With
// UBDIAG_DISABLE it means that no symbol is left, even at -O0.
#define UBDIAG_INLINE __attribute__((always_inline)) inline

namespace UbDiag {

/// Marks a point that may end on another thread. Its calls are left out of the per-core views and PerfLog.
/// It is an enumerator because a constant would leave a symbol under UBDIAG_DISABLE.
enum global_perf_t { global_perf };

namespace detail {

template <class Key>
using IfKey = std::enable_if_t<std::is_enum_v<Key> || std::is_convertible_v<Key, uint32_t>, int>;

}  // namespace detail

#ifdef UBDIAG_DISABLE

class [[maybe_unused]] Peer {
public:
    UBDIAG_INLINE constexpr Peer() noexcept {}
    UBDIAG_INLINE constexpr explicit Peer(std::string_view) noexcept {}
};

class [[maybe_unused]] RequestScope {
public:
    UBDIAG_INLINE constexpr explicit RequestScope(uint64_t) noexcept {}
};

UBDIAG_INLINE constexpr uint64_t RequestFromTraceparent(std::string_view) noexcept { return 0; }

// A point that is only constructed, to warm up, must not be an unused variable.
class [[maybe_unused]] PerfPoint {
public:
    template <class Key, detail::IfKey<Key> = 0>
    UBDIAG_INLINE constexpr explicit PerfPoint(Key, PerfLevel = PerfLevel::SUB_SYSTEM) noexcept {}
    template <class Key, detail::IfKey<Key> = 0>
    UBDIAG_INLINE constexpr explicit PerfPoint(Key, global_perf_t, PerfLevel = PerfLevel::SUB_SYSTEM) noexcept {}

    PerfPoint(const PerfPoint&) = delete;
    PerfPoint& operator=(const PerfPoint&) = delete;

    UBDIAG_INLINE constexpr void Start() const noexcept {}
    UBDIAG_INLINE constexpr void End(int = 0) const noexcept {}
    UBDIAG_INLINE constexpr void Abandon() const noexcept {}
    UBDIAG_INLINE constexpr void Record(uint64_t, int = 0) const noexcept {}
    UBDIAG_INLINE constexpr void SetRequest(uint64_t) const noexcept {}
    UBDIAG_INLINE constexpr void SetPeer(Peer) const noexcept {}
    template <class Key, detail::IfKey<Key> = 0>
    UBDIAG_INLINE constexpr void Next(Key, int = 0) const noexcept {}
};

template <class Key, detail::IfKey<Key> = 0>
UBDIAG_INLINE constexpr void Record(Key, uint64_t, int = 0, PerfLevel = PerfLevel::SUB_SYSTEM) noexcept {}

#else

namespace detail {

template <class Key>
struct Unit {};

// auto_perf.h adds a better match, which argument-dependent lookup finds.
template <class Key>
UBDIAG_INLINE const ubdiag_key_table* TableOf(Unit<Key>, long) noexcept {
    return nullptr;
}

template <class Key>
UBDIAG_INLINE uint16_t PointOf(Key key) noexcept {
    const ubdiag_key_table* table = TableOf(Unit<Key>{}, 0);
    const uint32_t index = static_cast<uint32_t>(key);
    const uint16_t point =
        table != nullptr && index < table->count ? __atomic_load_n(&table->points[index], __ATOMIC_RELAXED) : 0;
    return __builtin_expect(point != 0, 1) ? point : ubdiag_resolve(table, index);
}

template <class Key>
UBDIAG_INLINE ubdiag_span SpanOf(Key key, PerfLevel level, bool global) noexcept {
    return {0, 0, PointOf(key), 0, static_cast<uint8_t>(level), global, false};
}

}  // namespace detail

/// A host that calls talk to: a node's name, a host name or "IP:port". Making one looks the name up, so keep it.
class Peer {
public:
    /// No peer.
    Peer() noexcept = default;
    explicit Peer(std::string_view name) noexcept {
        // Longer than the 63 bytes that are kept, so that the cut can be made between characters.
        char text[80] = {};
        name.copy(text, sizeof text - 1);
        id_ = ubdiag_peer(text);
    }

private:
    friend class PerfPoint;
    uint16_t id_ = 0;
};

/// While it lives, points started on this thread belong to the request `id`. Scopes nest.
class RequestScope {
public:
    explicit RequestScope(uint64_t id) noexcept : outer_(ubdiag_set_thread_request(id)) {}
    ~RequestScope() { ubdiag_set_thread_request(outer_); }
    RequestScope(const RequestScope&) = delete;
    RequestScope& operator=(const RequestScope&) = delete;

private:
    uint64_t outer_;
};

/// The request id for a W3C traceparent header, or 0, which is no request, if it is not one.
inline uint64_t RequestFromTraceparent(std::string_view header) noexcept {
    return ubdiag_request_from_traceparent(header.data(), header.size());
}

/// A timed section. One object times one call at a time, and can be used again.
class PerfPoint {
public:
    template <class Key, detail::IfKey<Key> = 0>
    UBDIAG_INLINE explicit PerfPoint(Key key, PerfLevel level = PerfLevel::SUB_SYSTEM) noexcept
        : span_(detail::SpanOf(key, level, false)) {}
    template <class Key, detail::IfKey<Key> = 0>
    UBDIAG_INLINE explicit PerfPoint(Key key, global_perf_t, PerfLevel level = PerfLevel::SUB_SYSTEM) noexcept
        : span_(detail::SpanOf(key, level, true)) {}

    PerfPoint(const PerfPoint&) = delete;
    PerfPoint& operator=(const PerfPoint&) = delete;

    /// A call still in progress counts under Not.
    ~PerfPoint() {
        if (IsRunning()) Abandon();
    }

    void Start() noexcept { ubdiag_start(&span_); }

    /// Counts the call as Good if returnCode is 0, else as Bad.
    void End(int returnCode = 0) noexcept {
        if (IsRunning()) ubdiag_end(&span_, returnCode);
    }

    /// Counts the call under Not, with no duration.
    void Abandon() noexcept { ubdiag_abandon(&span_); }

    /// Ends this stage and starts the stage `key`, with one clock read.
    template <class Key, detail::IfKey<Key> = 0>
    UBDIAG_INLINE void Next(Key key, int returnCode = 0) noexcept {
        ubdiag_next(&span_, detail::PointOf(key), returnCode);
    }

    /// Records a duration that was measured elsewhere and ends now, with this object's request and peer.
    void Record(uint64_t nanoseconds, int returnCode = 0) noexcept { ubdiag_record(&span_, nanoseconds, returnCode); }

    /// From now on this object's calls belong to the request `id`. For fibers, coroutines and callbacks.
    void SetRequest(uint64_t id) noexcept {
        span_.request = id;
        span_.has_own_request = true;
    }

    /// From now on this object's calls talk to `peer`.
    void SetPeer(Peer peer) noexcept { span_.peer = peer.id_; }

private:
    bool IsRunning() const noexcept { return span_.start > 1; }

    ubdiag_span span_;
};

/// Records a duration that was measured elsewhere and ends now.
template <class Key, detail::IfKey<Key> = 0>
UBDIAG_INLINE void Record(Key key, uint64_t nanoseconds, int returnCode = 0,
                          PerfLevel level = PerfLevel::SUB_SYSTEM) noexcept {
    const ubdiag_span span = detail::SpanOf(key, level, false);
    ubdiag_record(&span, nanoseconds, returnCode);
}

#endif

}  // namespace UbDiag
