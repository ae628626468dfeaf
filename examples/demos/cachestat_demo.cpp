// Three ways to use the caches. Run it with --wait, attach `ubdiag cachestat --pid N`, and press Enter.
#include <atomic>
#include <thread>
#include <vector>

#include "demo.h"

__attribute__((noinline)) void WalkRows(volatile int* matrix, size_t n) {
    for (size_t row = 0; row < n; ++row) {
        for (size_t column = 0; column < n; ++column) matrix[row * n + column] += 1;
    }
}

// Each step is in another cache line, and another page.
__attribute__((noinline)) void WalkColumns(volatile int* matrix, size_t n) {
    for (size_t column = 0; column < n; ++column) {
        for (size_t row = 0; row < n; ++row) matrix[row * n + column] += 1;
    }
}

// Two threads count in one cache line.
__attribute__((noinline)) void ShareFalsely(size_t steps) {
    alignas(64) std::atomic<size_t> counts[2] = {};
    const auto count = [&](int own) {
        while (counts[own].fetch_add(1) < steps) {
        }
    };
    std::thread other(count, 1);
    count(0);
    other.join();
}

int main(int count, char** words) {
    const Demo demo(count, words, {{"--mode", "row-major"}, {"--n", "3072"}, {"--repeat", "3"}});
    const std::string& mode = demo.Text("--mode");
    if (mode != "row-major" && mode != "col-major" && mode != "false-sharing") {
        Demo::Fail("--mode takes row-major, col-major or false-sharing");
    }
    const size_t n = demo.Number("--n"), repeat = demo.Number("--repeat");
    if (n > 32768) Demo::Fail("--n may be at most 32768");
    demo.Wait("start");
    std::vector<int> matrix(mode == "false-sharing" ? 0 : n * n);
    for (size_t round = 0; round < repeat; ++round) {
        if (mode == "row-major") WalkRows(matrix.data(), n);
        if (mode == "col-major") WalkColumns(matrix.data(), n);
        if (mode == "false-sharing") ShareFalsely(n * n);
    }
    demo.Wait("exit");
}
