#pragma once

#include <memory>
#include <type_traits>

#include "field_size_traits.h"
#include "mem_point.h"

namespace UbDiag {

/// Counts sizeof(T) while it lives, and can publish what each field takes. `object` must outlive it.
template <class T>
class ObjectMemPoint {
public:
    ObjectMemPoint(const char* typeName, MemPointKey key, const T& object) noexcept
        : point_(MemPoint::TrackObject(key, object)), id_(detail::IdOf(key)), object_(std::addressof(object)) {
        CopyName(typeName_, typeName);
    }

    ObjectMemPoint(const char*, MemPointKey, const T&&) = delete;

    template <class Member, class Owner>
    ObjectMemPoint& Field(const char* name, Member Owner::*member) noexcept {
        return Add(name, object_->*member, 0, [](const void*) -> uint64_t { return 0; });
    }

    template <class Member, class Owner>
    ObjectMemPoint& ContainerField(const char* name, Member Owner::*member) noexcept {
        return Add(
            name, object_->*member, IsStringLike<std::remove_cv_t<Member>>::value ? 2 : 1,
            [](const void* field) -> uint64_t { return GetContainerHeapSize(*static_cast<const Member*>(field)); });
    }

    /// Measures the fields now. Current does not change.
    void Snapshot() const {
        ubdiag_mem_field list[mostFields] = {};
        for (size_t place = 0; place < count_; ++place) {
            const Described& field = fields_[place];
            list[place] = {field.name, field.size, field.measure(field.address), field.kind};
        }
        ubdiag_mem_snapshot(id_, typeName_, sizeof(T), list, count_);
    }

private:
    static constexpr size_t mostFields = 16;
    using Measure = uint64_t (*)(const void*);

    // The names have room to spare, so that the library can cut them between characters.
    struct Described {
        char name[19];
        uint8_t kind;
        uint64_t size;
        const void* address;
        Measure measure;
    };

    template <size_t Room>
    static void CopyName(char (&to)[Room], const char* name) noexcept {
        for (size_t at = 0; name != nullptr && at + 1 < Room && name[at] != '\0'; ++at) to[at] = name[at];
    }

    template <class Member>
    ObjectMemPoint& Add(const char* name, const Member& field, uint8_t kind, Measure measure) noexcept {
        if (count_ < mostFields) {
            fields_[count_] = {{}, kind, sizeof(Member), std::addressof(field), measure};
            CopyName(fields_[count_++].name, name);
        }
        return *this;
    }

    MemPoint point_;
    uint32_t id_;
    const T* object_;
    char typeName_[35] = {};
    size_t count_ = 0;
    Described fields_[mostFields] = {};
};

}  // namespace UbDiag
