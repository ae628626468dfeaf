// A library that allocates once, in a function that NAME names.
#include <new>

void* volatile kept;

extern "C" __attribute__((noipa)) void NAME() { kept = ::operator new(50 << 20); }

extern "C" void allocate() {
    NAME();
    kept = nullptr;
}
