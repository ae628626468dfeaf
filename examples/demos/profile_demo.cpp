// Half its time walks fresh memory, and half spins. Compare `ubdiag profile -- profile_demo` with the same under
// `--event page-faults` or `--event cache-misses`.
#include <sys/mman.h>

#include <ctime>

#include "demo.h"

constexpr size_t bytes = 64 << 20, page = 4096;

static double CpuSeconds() {
    timespec now = {};
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return static_cast<double>(now.tv_sec) + static_cast<double>(now.tv_nsec) / 1e9;
}

__attribute__((noinline)) void WalkMemory() {
    void* const memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) Demo::Fail("there is no memory to walk");
    madvise(memory, bytes, MADV_NOHUGEPAGE);
    for (size_t line = 0; line < page; line += 256) {
        for (size_t at = line; at < bytes; at += page) static_cast<volatile char*>(memory)[at] = 1;
    }
    Keep(munmap(memory, bytes) == 0 ? memory : nullptr);
}

__attribute__((noinline)) void Spin(double until) {
    while (CpuSeconds() < until) {
        for (int step = 0; step < 200000; ++step) Keep(&step);
    }
}

int main(int count, char** words) {
    const Demo demo(count, words, {{"--seconds", "4"}});
    const double seconds = static_cast<double>(demo.Number("--seconds"));
    demo.Wait("start");
    for (double began = CpuSeconds(); began < seconds; began = CpuSeconds()) {
        WalkMemory();
        Spin(2 * CpuSeconds() - began);
    }
    demo.Wait("exit");
}
