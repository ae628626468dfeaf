#pragma once

#include <cstddef>
#include <memory>
#include <type_traits>

#include "mem_point.h"

namespace UbDiag {

/// std::allocator, with each allocation counted under K.
template <class T, MemPointKey K>
class TrackedAllocator {
public:
    using value_type = T;
    using size_type = size_t;
    using difference_type = ptrdiff_t;
    using is_always_equal = std::true_type;
    using propagate_on_container_copy_assignment = std::true_type;
    using propagate_on_container_move_assignment = std::true_type;
    using propagate_on_container_swap = std::true_type;

    template <class U>
    struct rebind {
        using other = TrackedAllocator<U, K>;
    };

    constexpr TrackedAllocator() noexcept = default;

    template <class U>
    constexpr TrackedAllocator(const TrackedAllocator<U, K>&) noexcept {}

    T* allocate(size_t count) {
        T* const block = std::allocator<T>().allocate(count);
        ubdiag_mem_enter(detail::IdOf(K), count * sizeof(T), reinterpret_cast<uintptr_t>(block));
        return block;
    }

    void deallocate(T* block, size_t count) noexcept {
        ubdiag_mem_leave(detail::IdOf(K), count * sizeof(T), reinterpret_cast<uintptr_t>(block));
        std::allocator<T>().deallocate(block, count);
    }

    template <class U>
    constexpr bool operator==(const TrackedAllocator<U, K>&) const noexcept {
        return true;
    }

    template <class U>
    constexpr bool operator!=(const TrackedAllocator<U, K>&) const noexcept {
        return false;
    }
};

}  // namespace UbDiag
