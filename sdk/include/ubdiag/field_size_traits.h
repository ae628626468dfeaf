// Estimates of what a container holds on the heap. They are shallow: what its elements own is left out.
#pragma once

#include <cstdint>
#include <deque>
#include <list>
#include <map>
#include <set>
#include <string>
#include <type_traits>
#include <unordered_map>
#include <unordered_set>
#include <vector>

namespace UbDiag {
namespace detail {

struct OwnsNothing {
    template <class T>
    static uint64_t Get(const T&) noexcept {
        return 0;
    }
};

template <size_t Pointers>
struct Nodes {
    template <class Container>
    static uint64_t Get(const Container& container) noexcept {
        return container.size() * (sizeof(typename Container::value_type) + Pointers * sizeof(void*));
    }
};

struct Buckets {
    template <class Container>
    static uint64_t Get(const Container& container) noexcept {
        return container.bucket_count() * sizeof(void*) + Nodes<0>::Get(container);
    }
};

}  // namespace detail

/// Specialise it for a type of your own.
template <class T>
struct HeapSizeTraits : detail::OwnsNothing {};

template <class T, class Allocator>
struct HeapSizeTraits<std::vector<T, Allocator>> {
    static uint64_t Get(const std::vector<T, Allocator>& vector) noexcept {
        return std::is_same_v<T, bool> ? vector.capacity() / 8 : vector.capacity() * sizeof(T);
    }
};

template <class CharT, class... Rest>
struct HeapSizeTraits<std::basic_string<CharT, Rest...>> {
    static uint64_t Get(const std::basic_string<CharT, Rest...>& text) noexcept {
        const auto offset = reinterpret_cast<uintptr_t>(text.data()) - reinterpret_cast<uintptr_t>(&text);
        return offset >= sizeof(text) && text.capacity() > 0 ? (text.capacity() + 1) * sizeof(CharT) : 0;
    }
};

template <class... Parts>
struct HeapSizeTraits<std::deque<Parts...>> : detail::Nodes<0> {};
template <class... Parts>
struct HeapSizeTraits<std::list<Parts...>> : detail::Nodes<2> {};
template <class... Parts>
struct HeapSizeTraits<std::map<Parts...>> : detail::Nodes<3> {};
template <class... Parts>
struct HeapSizeTraits<std::set<Parts...>> : detail::Nodes<3> {};
template <class... Parts>
struct HeapSizeTraits<std::unordered_map<Parts...>> : detail::Buckets {};
template <class... Parts>
struct HeapSizeTraits<std::unordered_set<Parts...>> : detail::Buckets {};

template <class T>
uint64_t GetContainerHeapSize(const T& container) {
    return HeapSizeTraits<T>::Get(container);
}

template <class T>
struct HasHeapData : std::negation<std::is_base_of<detail::OwnsNothing, HeapSizeTraits<std::remove_cv_t<T>>>> {};

template <class T>
struct IsStringLike : std::false_type {};
template <class... Parts>
struct IsStringLike<std::basic_string<Parts...>> : std::true_type {};

}  // namespace UbDiag
