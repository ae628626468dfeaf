// A library that catches a `bad_alloc`, and then allocates once, in a function that NAME names.
#include <new>

void* volatile kept;

extern "C" __attribute__((noipa)) void NAME() { kept = ::operator new(50 << 20); }

extern "C" void allocate() {
    try {
        kept = ::operator new(reinterpret_cast<std::size_t>(&kept) << 12);
    } catch (const std::bad_alloc&) {
    }
    NAME();
    kept = nullptr;
}
