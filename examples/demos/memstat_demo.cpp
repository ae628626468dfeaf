// A heap with a known answer. Run it with --wait, attach `ubdiag memstat --pid N`, and press Enter.
#include <cstring>
#include <vector>

#include "demo.h"

constexpr size_t blockBytes = 2048;

// Frees every second block.
__attribute__((noinline)) void WorkloadLeak(size_t count) {
    for (size_t number = 0; number < count; ++number) {
        void* const block = std::malloc(blockBytes);
        Keep(std::memset(block, 1, blockBytes));
        if (number % 2 == 1) std::free(block);
    }
}

// Holds one block at a time.
__attribute__((noinline)) void WorkloadChurn(size_t count) {
    for (size_t number = 0; number < count; ++number) Keep(std::vector<char>(blockBytes).data());
}

int main(int count, char** words) {
    const Demo demo(count, words, {{"--mode", "leak"}, {"--count", "200"}});
    const bool leaks = demo.Text("--mode") == "leak";
    if (!leaks && demo.Text("--mode") != "churn") Demo::Fail("--mode takes leak or churn");
    const size_t blocks = demo.Number("--count");
    demo.Wait("start");
    (leaks ? WorkloadLeak : WorkloadChurn)(blocks);
    demo.Wait("exit");
}
