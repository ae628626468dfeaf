// A heap whose owner keeps a ledger of it. Each site is a function with one call of the allocator.
#pragma once

#include <stdbool.h>
#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

struct block {
    void* address;
    size_t size;
    const char* site;
};

// A null address is not booked.
struct block book(const char* site, void* address, size_t size);
// Returns the address, to be freed.
void* unbook(struct block block);
// The commands that heap_new.cpp adds.
bool cpp_command(const char* command, size_t count) __attribute__((weak));

#define SITE __attribute__((noipa))

#ifdef __cplusplus
}
#endif
