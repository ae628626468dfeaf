// Turns the PERF_KEY_DEF(NAME, "Module", "Point") lines of UBDIAG_PERF_DEF_FILE into `enum class PerfKey`.
#pragma once

#include <cstdint>

#include "key_hash.h"
#include "perf_point.h"

#ifndef UBDIAG_PERF_DEF_FILE
#define UBDIAG_PERF_DEF_FILE "perf_points.def"
#endif
#ifndef UBDIAG_PROGRAM_NAME
#define UBDIAG_PROGRAM_NAME nullptr
#endif

#undef PERF_KEY_DEF

namespace UbDiag::detail {

using PerfKeysHash = std::integral_constant<uint64_t, HashOfAll({
                                                          uint64_t{0},
#define PERF_KEY_DEF(name, module, point) UBDIAG_KEY_HASH(module, point)
#include UBDIAG_PERF_DEF_FILE
#undef PERF_KEY_DEF
                                                      })>;

}  // namespace UbDiag::detail

template <uint64_t>
struct PerfKeys;

template <>
struct PerfKeys<UbDiag::detail::PerfKeysHash::value> {
    enum class PerfKey : uint32_t {
        NONE = 0,
#define PERF_KEY_DEF(name, module, point) name,
#include UBDIAG_PERF_DEF_FILE
#undef PERF_KEY_DEF
        COUNT
    };
};

using PerfKey = PerfKeys<UbDiag::detail::PerfKeysHash::value>::PerfKey;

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
