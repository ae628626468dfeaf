// The C++ commands of heap.c.
#include <ucontext.h>

#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <new>
#include <string_view>
#include <vector>

#include "heap.h"

namespace {

volatile size_t tooMuch = SIZE_MAX / 4;
constexpr std::align_val_t wide{256};
ucontext_t scheduler, fibers[2];
block reserve;

}  // namespace

SITE block site_new(size_t size) { return book(__func__, ::operator new(size), size); }
SITE block site_new_array(size_t size) { return book(__func__, ::operator new[](size), size); }
SITE block site_new_nothrow(size_t size) { return book(__func__, ::operator new(size, std::nothrow), size); }
SITE block site_new_aligned(size_t size) { return book(__func__, ::operator new(size, wide), size); }
SITE block site_fiber(size_t size) { return book(__func__, ::operator new(size), size); }

__attribute__((always_inline)) inline block site_inlined(size_t size) {
    alignas(std::vector<char>) char room[sizeof(std::vector<char>)];
    return book("site_inlined", (new (room) std::vector<char>(size))->data(), size);
}

SITE void holds_inlined() {
    site_inlined(5000);
    asm volatile("");
}

static void Operators() {
    for (size_t round = 1; round <= 300; ++round) {
        const size_t size = round % 100 == 0 ? round << 12 : round * 3;
        const block plain = site_new(size), array = site_new_array(size), quiet = site_new_nothrow(size);
        const block aligned = site_new_aligned(256 * round), sized = site_new(size);
        if (round % 3 == 0) continue;
        ::operator delete(unbook(plain));
        ::operator delete[](unbook(array));
        ::operator delete(unbook(quiet), std::nothrow);
        ::operator delete(unbook(aligned), wide);
        ::operator delete(unbook(sized), size);
    }
    holds_inlined();
}

static void Throw() {
    reserve = site_new(999);
    std::set_new_handler([] {
        ::operator delete(unbook(reserve));
        std::set_new_handler(nullptr);
    });
    for (const auto site : {site_new, site_new_array, site_new_aligned}) {
        try {
            site(tooMuch);
            std::abort();
        } catch (const std::bad_alloc&) {
            site(512);
        }
    }
    if (site_new_nothrow(tooMuch).address != nullptr) std::abort();
}

static void Fiber(int own) {
    for (;;) {
        const block held = site_fiber(3000);
        swapcontext(&fibers[own], &scheduler);
        ::operator delete(unbook(held));
    }
}

static void Fibers(size_t switches) {
    alignas(16) static char stacks[2][12 << 10];
    for (size_t at = 0; at < 2; ++at) {
        getcontext(&fibers[at]);
        fibers[at].uc_stack = {stacks[at], 0, sizeof stacks[at]};
        makecontext(&fibers[at], reinterpret_cast<void (*)()>(Fiber), 1, at);
    }
    for (size_t at = 0; at < switches; ++at) swapcontext(&scheduler, &fibers[at % 2]);
}

bool cpp_command(const char* command, size_t count) {
    const std::string_view name = command;
    if (name == "new") Operators();
    if (name == "throw") Throw();
    if (name == "fibers") Fibers(count);
    return name == "new" || name == "throw" || name == "fibers";
}
