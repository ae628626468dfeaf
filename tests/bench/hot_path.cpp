// What a timed section costs from C++, beside two bare clock reads and prometheus-cpp's histogram.
// Usage: hot_path on|off. Prints one "name nanoseconds" line for each figure.
#define UBDIAG_PERF_DEF_FILE "points120.def"
#define UBDIAG_PROGRAM_NAME "hot_path"
#include <ubdiag/auto_perf.h>

#include <prometheus/histogram.h>
#include <time.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <functional>
#include <random>
#include <string>
#include <thread>
#include <vector>

namespace {

using UbDiag::PerfPoint;

constexpr int kCalls = 200000;
constexpr int kRounds = 101;
constexpr uint32_t kPoints = static_cast<uint32_t>(PerfKey::COUNT) - 1;

inline uint64_t Counter() {
#ifdef __x86_64__
    return __builtin_ia32_rdtsc();
#else
    uint64_t ticks;
    asm volatile("isb; mrs %0, cntvct_el0" : "=r"(ticks));
    return ticks;
#endif
}

double Nanoseconds(clockid_t clock) {
    timespec now{};
    clock_gettime(clock, &now);
    return static_cast<double>(now.tv_sec) * 1e9 + static_cast<double>(now.tv_nsec);
}

template <class Body>
__attribute__((noinline)) double PerCall(Body body, int calls = kCalls) {
    const double before = Nanoseconds(CLOCK_THREAD_CPUTIME_ID);
    for (int i = 0; i < calls; ++i) body(i);
    return (Nanoseconds(CLOCK_THREAD_CPUTIME_ID) - before) / calls;
}

double Median(std::vector<double> values) {
    std::sort(values.begin(), values.end());
    return values[values.size() / 2];
}

using Case = std::pair<std::string, std::function<double()>>;

// Rounds take turns, so that a noisy neighbour weighs on all cases alike.
void Compare(const std::vector<Case>& cases, int rounds) {
    std::vector<std::vector<double>> times(cases.size());
    for (int round = 0; round < rounds; ++round) {
        for (size_t i = 0; i < cases.size(); ++i) times[i].push_back(cases[i].second());
    }
    for (size_t i = 0; i < cases.size(); ++i) std::printf("%s %.2f\n", cases[i].first.c_str(), Median(times[i]));
}

const auto kTwoReads = [](int) {
    const uint64_t start = Counter();
    const uint64_t elapsed = Counter() - start;
    asm volatile("" : : "r"(elapsed));
};

inline void Section(PerfKey key) {
    PerfPoint point(key);
    point.Start();
    point.End();
}

const auto kSection = [](int) { Section(PerfKey::P0); };

template <class Body>
double OnThreads(size_t count, Body body) {
    std::vector<double> times(count);
    std::vector<std::thread> threads;
    for (double& time : times) threads.emplace_back([&time, body] { time = PerCall(body, 2 * kCalls); });
    for (std::thread& thread : threads) thread.join();
    return Median(times);
}

// Each pass calls every point once, after the first two cache levels have been filled with other data.
template <class Body>
double Cold(Body body) {
    static std::vector<char> other(8 << 20);
    double total = 0;
    constexpr int kPasses = 20;
    for (int pass = 0; pass < kPasses; ++pass) {
        for (size_t i = 0; i < other.size(); i += 64) ++other[i];
        const double before = Nanoseconds(CLOCK_MONOTONIC);
        for (uint32_t i = 0; i < kPoints; ++i) body(pass * static_cast<int>(kPoints) + static_cast<int>(i));
        total += Nanoseconds(CLOCK_MONOTONIC) - before;
    }
    return total / (kPasses * kPoints);
}

// Three seconds, so that growth and the once-a-second check are in it. Preemption is too: see the floor beside it.
template <class Body>
void PrintWorst(const char* name, Body body) {
    double worst = 0, before = Nanoseconds(CLOCK_MONOTONIC);
    const double end = before + 3e9;
    for (int call = 0; before < end; ++call) {
        body(call);
        const double after = Nanoseconds(CLOCK_MONOTONIC);
        worst = std::max(worst, after - before);
        before = after;
    }
    std::printf("%s_worst %.0f\n", name, worst);
}

// The first call after a second's pause is the one that looks at the control pages.
double CheckingCall() {
    for (const double end = Nanoseconds(CLOCK_MONOTONIC) + 1e9; Nanoseconds(CLOCK_MONOTONIC) < end;) {
    }
    const double before = Nanoseconds(CLOCK_MONOTONIC);
    Section(PerfKey::P0);
    return Nanoseconds(CLOCK_MONOTONIC) - before;
}

}  // namespace

int main(int, char** argv) {
    const double before = Nanoseconds(CLOCK_MONOTONIC);
    Section(PerfKey::P0);
    const double first = Nanoseconds(CLOCK_MONOTONIC) - before;
    if (std::string(argv[1]) == "off") {
        Compare({{"section_off", [] { return PerCall(kSection); }}}, kRounds);
        return 0;
    }
    std::printf("first_call %.0f\n", first);

    // Twenty buckets, a usual choice. Ours has 64 for each power of two.
    prometheus::Histogram::BucketBoundaries bounds;
    for (int i = 0; i < 20; ++i) bounds.push_back(std::ldexp(1e-6, i));
    prometheus::Histogram histogram(bounds);
    const auto observe = [&](int) {
        const auto start = std::chrono::steady_clock::now();
        histogram.Observe(std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
    };
    const auto global = [](int) {
        PerfPoint point(PerfKey::P1, UbDiag::global_perf);
        point.Start();
        point.End();
    };
    const auto stages = [] {
        PerfPoint stage(PerfKey::P2);
        stage.Start();
        return PerCall([&](int i) { stage.Next(i % 2 ? PerfKey::P2 : PerfKey::P3); });
    };
    const auto in_request = [peer = UbDiag::Peer("node-2")](int i) {
        PerfPoint point(PerfKey::P4);
        point.SetRequest(static_cast<uint64_t>(i) + 1);
        point.SetPeer(peer);
        point.Start();
        point.End();
    };
    const auto in_scope = [peer = UbDiag::Peer("node-2")](int i) {
        UbDiag::RequestScope scope(static_cast<uint64_t>(i) + 1);
        PerfPoint point(PerfKey::P4);
        point.SetPeer(peer);
        point.Start();
        point.End();
    };
    std::mt19937 random(1);
    static PerfKey keys[1 << 16];
    for (PerfKey& key : keys) key = static_cast<PerfKey>(1 + random() % kPoints);
    const auto shuffled = [](int i) { Section(keys[i & 0xffff]); };

    static uint16_t sparse[1 << 16];
    for (uint16_t& point : sparse) point = ubdiag_point("Many", std::to_string(random() % 3900).c_str());
    const auto scattered = [](int i) {
        ubdiag_span span = UBDIAG_SPAN(sparse[i & 0xffff]);
        ubdiag_start(&span);
        ubdiag_end(&span, 0);
    };

    PrintWorst("section", shuffled);
    PrintWorst("two_reads", kTwoReads);
    Compare({{"check", CheckingCall}}, 3);
    Compare({{"two_reads", [] { return PerCall(kTwoReads); }},
             {"section", [] { return PerCall(kSection); }},
             {"section_global", [&] { return PerCall(global); }},
             {"section_request", [&] { return PerCall(in_request); }},
             {"section_scope", [&] { return PerCall(in_scope); }},
             {"next", stages},
             {"section_120_points", [&] { return PerCall(shuffled); }},
             {"section_120_points_cold", [&] { return Cold(shuffled); }},
             {"section_3900_points", [&] { return PerCall(scattered); }},
             {"prometheus_cpp", [&] { return PerCall(observe); }}},
            kRounds);
    Compare({{"two_reads_64_threads", [] { return OnThreads(64, kTwoReads); }},
             {"section_64_threads", [] { return OnThreads(64, kSection); }},
             {"section_512_threads", [] { return OnThreads(512, kSection); }}},
            3);
}
