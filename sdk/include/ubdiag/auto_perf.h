// Turns the PERF_KEY_DEF(NAME, "Module", "Point") lines of UBDIAG_PERF_DEF_FILE into `enum class PerfKey`.
#pragma once

#include <cstdint>
#include <type_traits>

#include "perf_point.h"

#ifndef UBDIAG_PERF_DEF_FILE
#define UBDIAG_PERF_DEF_FILE "perf_points.def"
#endif
#ifndef UBDIAG_PROGRAM_NAME
#define UBDIAG_PROGRAM_NAME nullptr
#endif

#undef PERF_KEY_DEF

// Each .def file gets a type of its own. Were they all one ::PerfKey, the linker would merge instances such as
// std::make_unique<PerfPoint, PerfKey>, and one library's calls would be counted under another's names.
namespace UbDiag::detail {

constexpr uint64_t Hash(const char* text, uint64_t hash = 0xcbf29ce484222325) {
    while (*text != '\0') hash = (hash ^ static_cast<unsigned char>(*text++)) * 0x100000001b3;
    return hash * 0x100000001b3;
}

static constexpr uint64_t HashOfKeys() {
    // Each is a constant of its own, which keeps large files within the compilers' limits on evaluation.
    const uint64_t keys[] = {
        0,
#define PERF_KEY_DEF(name, module, point) std::integral_constant<uint64_t, Hash(point, Hash(module))>::value,
#include UBDIAG_PERF_DEF_FILE
#undef PERF_KEY_DEF
    };
    uint64_t hash = 0;
    for (const uint64_t key : keys) hash = hash * 0x100000001b3 + key;
    return hash;
}

}  // namespace UbDiag::detail

template <uint64_t>
struct PerfKeys;

template <>
struct PerfKeys<UbDiag::detail::HashOfKeys()> {
    enum class PerfKey : uint32_t {
        NONE = 0,
#define PERF_KEY_DEF(name, module, point) name,
#include UBDIAG_PERF_DEF_FILE
#undef PERF_KEY_DEF
        COUNT
    };
};

using PerfKey = PerfKeys<UbDiag::detail::HashOfKeys()>::PerfKey;

#ifndef UBDIAG_DISABLE

#include "perf_config.h"
#include "perf_manager.h"

// At global scope, where the names in UBDIAG_PROGRAM_NAME mean what their author meant.
static void ubdiag_name_program() { ubdiag_set_program(UBDIAG_PROGRAM_NAME); }

namespace UbDiag::detail {

// Constant initialisation, so that points work in static constructors whatever their order.
static const ubdiag_key_name unitNames[] = {
    {nullptr, nullptr},
#define PERF_KEY_DEF(name, module, point) {module, point},
#include UBDIAG_PERF_DEF_FILE
#undef PERF_KEY_DEF
};
static uint16_t unitPoints[static_cast<uint32_t>(PerfKey::COUNT)];
static const ubdiag_key_table unitTable = {unitNames, unitPoints, static_cast<uint32_t>(PerfKey::COUNT),
                                           ubdiag_name_program};
[[maybe_unused]] static const bool unitDeclared = (ubdiag_declare(&unitTable), true);

template <class Key>
static UBDIAG_INLINE const ubdiag_key_table* TableOf(Unit<Key>, int) noexcept {
    return &unitTable;
}

}  // namespace UbDiag::detail

#endif
