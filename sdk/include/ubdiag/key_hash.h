// Each .def file gets an enum of its own, told apart by a hash of its names. Were they all one type, the linker would
// merge instances such as std::make_unique<PerfPoint, PerfKey>, and one library's keys would have another's names.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

namespace UbDiag::detail {

constexpr uint64_t Hash(const char* text, uint64_t hash = 0xcbf29ce484222325) {
    while (*text != '\0') hash = (hash ^ static_cast<unsigned char>(*text++)) * 0x100000001b3;
    return hash * 0x100000001b3;
}

template <size_t Count>
constexpr uint64_t HashOfAll(const uint64_t (&keys)[Count]) {
    uint64_t hash = 0;
    for (const uint64_t key : keys) hash = hash * 0x100000001b3 + key;
    return hash;
}

}  // namespace UbDiag::detail

// Each is a constant of its own, which keeps large files within the compilers' limits on evaluation.
#define UBDIAG_KEY_HASH(first, second) \
    std::integral_constant<uint64_t, UbDiag::detail::Hash(second, UbDiag::detail::Hash(first))>::value,
