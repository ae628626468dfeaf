// The standard containers, with their memory counted under K.
#pragma once

#include <deque>
#include <list>
#include <map>
#include <set>
#include <string>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "tracked_allocator.h"

namespace UbDiag::tracked {

template <class T, MemPointKey K>
using vector = std::vector<T, TrackedAllocator<T, K>>;

template <class T, MemPointKey K>
using deque = std::deque<T, TrackedAllocator<T, K>>;

template <class T, MemPointKey K>
using list = std::list<T, TrackedAllocator<T, K>>;

template <class CharT, MemPointKey K>
using basic_string = std::basic_string<CharT, std::char_traits<CharT>, TrackedAllocator<CharT, K>>;

template <MemPointKey K>
using string = basic_string<char, K>;

template <class Key, class V, MemPointKey K, class Cmp = std::less<Key>>
using map = std::map<Key, V, Cmp, TrackedAllocator<std::pair<const Key, V>, K>>;

template <class Key, MemPointKey K, class Cmp = std::less<Key>>
using set = std::set<Key, Cmp, TrackedAllocator<Key, K>>;

template <class Key, class V, MemPointKey K, class Hash = std::hash<Key>, class Eq = std::equal_to<Key>>
using unordered_map = std::unordered_map<Key, V, Hash, Eq, TrackedAllocator<std::pair<const Key, V>, K>>;

template <class Key, MemPointKey K, class Hash = std::hash<Key>, class Eq = std::equal_to<Key>>
using unordered_set = std::unordered_set<Key, Hash, Eq, TrackedAllocator<Key, K>>;

}  // namespace UbDiag::tracked
