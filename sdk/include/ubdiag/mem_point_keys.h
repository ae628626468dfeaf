// Turns the MEM_KEY_DEF(NAME, "Category", "Key") lines of UBDIAG_MEM_DEF_FILE into `enum class UbDiag::MemPointKey`.
#pragma once

#include <cstdint>

#include "key_hash.h"

#ifndef UBDIAG_MEM_DEF_FILE
#define UBDIAG_MEM_DEF_FILE "ob_mempoint_keys.def"
#endif

#undef MEM_KEY_DEF

namespace UbDiag {
namespace detail {

static constexpr uint64_t memKeysHash = HashOfAll({
    uint64_t{0},
#define MEM_KEY_DEF(name, category, key) UBDIAG_KEY_HASH(category, key)
#include UBDIAG_MEM_DEF_FILE
#undef MEM_KEY_DEF
});

template <uint64_t>
struct MemKeys;

template <>
struct MemKeys<memKeysHash> {
    enum class MemPointKey : uint32_t {
        NONE = 0,
#define MEM_KEY_DEF(name, category, key) name,
#include UBDIAG_MEM_DEF_FILE
#undef MEM_KEY_DEF
        MEM_POINT_KEY_COUNT
    };
};

}  // namespace detail

using MemPointKey = detail::MemKeys<detail::memKeysHash>::MemPointKey;

/// By id - 1.
[[maybe_unused]] static constexpr const char* memPointKeyCategories[] = {
#define MEM_KEY_DEF(name, category, key) category,
#include UBDIAG_MEM_DEF_FILE
#undef MEM_KEY_DEF
};

[[maybe_unused]] static constexpr const char* memPointKeyDescriptions[] = {
#define MEM_KEY_DEF(name, category, key) key,
#include UBDIAG_MEM_DEF_FILE
#undef MEM_KEY_DEF
};

/// Without NONE.
static constexpr uint32_t MemPointKeyCount() { return static_cast<uint32_t>(MemPointKey::MEM_POINT_KEY_COUNT) - 1; }

static constexpr const char* GetMemPointKeyCategory(MemPointKey key) {
    const uint32_t place = static_cast<uint32_t>(key) - 1;
    return place < MemPointKeyCount() ? memPointKeyCategories[place] : "unknown";
}

static constexpr const char* GetMemPointKeyDescription(MemPointKey key) {
    const uint32_t place = static_cast<uint32_t>(key) - 1;
    return place < MemPointKeyCount() ? memPointKeyDescriptions[place] : "";
}

}  // namespace UbDiag
