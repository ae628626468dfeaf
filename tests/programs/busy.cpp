// Threads that run and wait in known ways. It reads "COMMAND [COUNT]" lines, and answers each with one.
#define UBDIAG_PERF_DEF_FILE "busy.def"
#include <sys/mman.h>
#include <sys/syscall.h>
#include <ubdiag/auto_perf.h>
#include <unistd.h>

#include <iostream>
#include <thread>

#define APART extern "C" __attribute__((noipa))

static int64_t Now(clockid_t clock) {
    timespec now = {};
    clock_gettime(clock, &now);
    return now.tv_sec * 1000000000 + now.tv_nsec;
}

// By the thread's CPU time, so that it holds on a busy machine.
__attribute__((always_inline)) inline void Burn(int64_t microseconds) {
    for (const int64_t end = Now(CLOCK_THREAD_CPUTIME_ID) + microseconds * 1000; Now(CLOCK_THREAD_CPUTIME_ID) < end;) {
        for (int step = 0; step < 50000; ++step) asm volatile("");
    }
}

APART void Seventy() { Burn(35000); }
APART void Twenty() { Burn(10000); }
APART void Ten() { Burn(5000); }
APART void Extra() { Burn(50000); }

// A frame of 6 KiB at each level, so that the stack is deeper than perf copies.
APART void Descend(int levels, void (*work)()) {
    volatile char room[6000] = {};
    levels == 0 ? work() : Descend(levels - 1, work);
    room[1] = room[0];
}

APART void Split(size_t rounds) {
    for (size_t round = 0; round < rounds; ++round) {
        Descend(2, Seventy);
        UbDiag::PerfPoint outer(PerfKey::OUTER), inner(PerfKey::INNER);
        outer.Start();
        Twenty();
        inner.Start();
        Ten();
        inner.End();
        outer.End();
    }
}

APART void Brief() {
    char* const memory = static_cast<char*>(mmap(nullptr, 10 << 12, PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    for (size_t page = 0; page < 10; ++page) memory[page << 12] = 1;
    Burn(1000);
    munmap(memory, 10 << 12);
}

APART void Nap(size_t naps) {
    for (size_t nap = 0; nap < naps; ++nap) usleep(10000), syscall(SYS_getppid);
}

static void Repeat(size_t threads, void (*work)()) {
    for (size_t number = 0; number < threads; ++number) {
        std::thread([work] {
            for (;;) work();
        }).detach();
    }
}

// A fixed amount of work. Returns its CPU time.
APART int64_t Work(size_t steps) {
    const int64_t began = Now(CLOCK_THREAD_CPUTIME_ID);
    for (uint64_t step = 0, hash = 1; step < steps; ++step) asm volatile("" : "+r"(hash = hash * 31 + step));
    return Now(CLOCK_THREAD_CPUTIME_ID) - began;
}

// Two threads wake each other. Returns the CPU time of one.
APART int64_t Rally(size_t rounds) {
    int there[2], back[2];
    if (pipe(there) != 0 || pipe(back) != 0) std::abort();
    const auto play = [rounds](int from, int to, bool serves) {
        char ball = 0;
        for (size_t round = 0; round < rounds; ++round) {
            if ((serves && write(to, &ball, 1) != 1) || read(from, &ball, 1) != 1) std::abort();
            if (!serves && write(to, &ball, 1) != 1) std::abort();
        }
    };
    const int64_t began = Now(CLOCK_THREAD_CPUTIME_ID);
    std::thread other(play, there[0], back[1], false);
    play(back[0], there[1], true);
    other.join();
    for (const int end : {there[0], there[1], back[0], back[1]}) close(end);
    return Now(CLOCK_THREAD_CPUTIME_ID) - began;
}

// Each level goes on from one of two places, by chance, so that hardly two stacks are alike.
APART void Wander(size_t levels) {
    if (levels == 0) {
        void* volatile block = malloc(64);
        Burn(50);
        free(block);
    } else if (rand() % 2 == 0) {
        Wander(levels - 1);
        asm volatile("nop");
    } else {
        Wander(levels - 1);
        asm volatile("nop; nop");
    }
}

int main() {
    std::cout << std::unitbuf;
    for (std::string command, argument; std::cin >> command;) {
        const size_t count = std::getline(std::cin, argument) ? std::strtoul(argument.c_str(), nullptr, 10) : 0;
        std::string answer = "ok";
        if (command == "split") Split(count);
        for (size_t number = 0; command == "brief" && number < count; ++number) std::thread(Brief).join();
        if (command == "nap") Nap(count);
        if (command == "crowd") Repeat(count, [] { pause(); });
        if (command == "loop") Repeat(count, [] { Split(1); });
        if (command == "extra") Repeat(count, Extra);
        if (command == "wander") {
            static size_t depth;
            depth = count;
            Repeat(1, [] { Wander(depth); });
        }
        if (command == "work") answer = std::to_string(Work(count));
        if (command == "rally") answer = std::to_string(Rally(count));
        std::cout << answer << "\n";
    }
    _exit(0);
}
