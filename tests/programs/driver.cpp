// A program with known answers. It takes one command a line on standard input, and answers each with one line.
#include <cstdlib>

// A function call, as some of UbDiag's users have it.
static const char* DriverName() { return std::getenv("DRIVER_NAME"); }

#define UBDIAG_PERF_DEF_FILE "points120.def"
#define UBDIAG_PROGRAM_NAME DriverName()
#include <ubdiag/auto_perf.h>

#include <dlfcn.h>
#include <sched.h>
#include <signal.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <ucontext.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <cmath>
#include <functional>
#include <iostream>
#include <map>
#include <memory>
#include <mutex>
#include <random>
#include <sstream>
#include <thread>
#include <vector>

namespace {

using std::to_string;
using UbDiag::PerfPoint;
using Clock = std::chrono::steady_clock;

std::istringstream arguments;

template <class T = uint64_t>
T Next(T otherwise = {}) {
    T value;
    return arguments >> value ? value : otherwise;
}

PerfKey Key(uint64_t number) { return static_cast<PerfKey>(number + 1); }

void Section(uint64_t number) {
    PerfPoint point(Key(number));
    point.Start();
    point.End();
}

void OnThreads(uint64_t count, const std::function<void(uint64_t)>& body) {
    std::vector<std::thread> threads;
    for (uint64_t i = 0; i < count; ++i) threads.emplace_back(body, i);
    for (std::thread& thread : threads) thread.join();
}

// Letters act on one object: Start, End, Bad end, Abandon, Next stage, Destroy and construct again, Wait 1 ms.
std::string Sequence() {
    const PerfKey key = Key(Next());
    const std::string steps = Next<std::string>();
    const auto level = static_cast<UbDiag::PerfLevel>(Next(1));
    const bool global = Next() != 0;
    const auto make = [&] {
        return global ? std::make_unique<PerfPoint>(key, UbDiag::global_perf, level)
                      : std::make_unique<PerfPoint>(key, level);
    };
    auto point = make();
    for (const char step : steps) {
        if (step == 'S') point->Start();
        if (step == 'E') point->End();
        if (step == 'B') point->End(-7);
        if (step == 'A') point->Abandon();
        if (step == 'N') point->Next(static_cast<uint32_t>(key) + 1);
        if (step == 'D') point = make();
        if (step == 'W') usleep(1000);
    }
    return "ok";
}

// Calls in the background until "unload". Each thread calls each of 120 points, with log-normal latencies.
struct Load {
    std::atomic<bool> running{false};
    std::atomic<uint64_t> calls{0}, total_ns{0};
    std::thread manager;

    void Begin(uint64_t calls_per_point_second, uint64_t threads) {
        running = true;
        manager =
            std::thread(OnThreads, threads, [=](uint64_t thread) { Work(thread, calls_per_point_second, threads); });
    }

    void Work(uint64_t thread, uint64_t rate, uint64_t threads) {
        std::mt19937_64 random(thread);
        std::lognormal_distribution<double> spread(0, 0.5);
        uint64_t rounds = 0;
        for (const auto began = Clock::now(); running; usleep(10000)) {
            const double due = std::chrono::duration<double>(Clock::now() - began).count() * static_cast<double>(rate);
            for (; static_cast<double>(rounds * threads) < due && running; ++rounds) {
                uint64_t sum = 0;
                for (uint64_t point = 0; point < 120; ++point) {
                    const auto ns =
                        static_cast<uint64_t>(1e4 * std::exp(static_cast<double>(point % 20) * 0.35) * spread(random));
                    UbDiag::Record(Key(point), ns);
                    sum += ns;
                }
                calls += 120;
                total_ns += sum;
            }
        }
    }

    std::string End() {
        running = false;
        if (manager.joinable()) manager.join();
        return to_string(calls) + " " + to_string(total_ns);
    }
} load;

std::atomic<uint64_t> handled{0};

std::string Signals() {
    const uint64_t wanted = Next();
    signal(SIGALRM, [](int) { Section(1), ++handled; });
    itimerval timer{{0, 50}, {0, 50}};
    setitimer(ITIMER_REAL, &timer, nullptr);
    uint64_t calls = 0;
    for (; handled < wanted; ++calls) Section(0);
    signal(SIGALRM, SIG_IGN);
    timer = {};
    setitimer(ITIMER_REAL, &timer, nullptr);
    return to_string(calls) + " " + to_string(handled);
}

ucontext_t fiber, caller;

std::string Fiber() {
    static char stack[1 << 16];
    getcontext(&fiber);
    fiber.uc_stack = {stack, 0, sizeof stack};
    const auto body = [] {
        PerfPoint point(Key(0));
        point.Start();
        swapcontext(&fiber, &caller);
        point.End();
        swapcontext(&fiber, &caller);
    };
    makecontext(&fiber, +body, 0);
    for (int leg = 0; leg < 2; ++leg) OnThreads(1, [](uint64_t) { swapcontext(&caller, &fiber); });
    return "ok";
}

std::string Fork() {
    const uint64_t child_calls = Next();
    PerfPoint point(Key(0));
    point.Start();
    const pid_t child = fork();
    point.End();
    if (child == 0) {
        for (uint64_t call = 0; call < child_calls; ++call) Section(1);
        _exit(0);
    }
    int status = -1;
    waitpid(child, &status, 0);
    return status == 0 ? to_string(child) : "the child failed";
}

// Starts writers and kills each in the middle of its work.
std::string Massacre() {
    for (uint64_t count = Next(), round = 0; round < count; ++round) {
        const pid_t child = fork();
        for (uint64_t call = 0; child == 0; ++call) UbDiag::Record(Key(1 + call % 100), call % 5000);
        usleep(static_cast<useconds_t>(round % 40 * 50));
        kill(child, SIGKILL);
        waitpid(child, nullptr, 0);
        Section(0);
    }
    return "ok";
}

// Forks while another thread, which holds a lock that the program's fork handler wants, keeps taking the SDK's lock.
std::string ContendedForks() {
    static std::mutex mutex;
    pthread_atfork([] { mutex.lock(), Section(3); }, [] { mutex.unlock(); }, [] { mutex.unlock(); });
    std::atomic<bool> done{false};
    const auto intern = [&](bool locked) {
        for (; !done; sched_yield()) {
            const auto held = locked ? std::unique_lock(mutex) : std::unique_lock<std::mutex>();
            for (int call = 0; call < 20; ++call) ubdiag_point("Any", "Name");
        }
    };
    std::thread first(intern, true), second(intern, false);
    for (uint64_t count = Next(); count > 0; --count) Fork();
    done = true;
    first.join();
    second.join();
    return "ok";
}

std::string Plugin() {
    void* library = dlopen(Next<std::string>().c_str(), RTLD_NOW);
    if (library == nullptr) return dlerror();
    const auto work = reinterpret_cast<void (*)()>(dlsym(library, "Work"));
    OnThreads(2, [&](uint64_t) { work(); });
    return dlclose(library) == 0 ? "ok" : dlerror();
}

std::string FromHex(const std::string& hex) {
    std::string text;
    for (size_t at = 0; at < hex.size(); at += 2) text += static_cast<char>(std::stoi(hex.substr(at, 2), nullptr, 16));
    return text;
}

void RecordNamed(const std::string& module, const std::string& point, uint64_t ns) {
    const ubdiag_span span = UBDIAG_SPAN(ubdiag_point(module.c_str(), point.c_str()));
    ubdiag_record(&span, ns, 0);
}

template <class Body>
std::function<std::string()> Ok(Body body) {
    return [body] { return body(), "ok"; };
}

struct CallsWhenDestroyed {
    ~CallsWhenDestroyed() { Section(2); }
};

const std::map<std::string, std::function<std::string()>> kCommands = {
    {"pid", [] { return to_string(getpid()); }},
    {"sequence", Sequence},
    {"signals", Signals},
    {"fiber", Fiber},
    {"fork", Fork},
    {"contended-forks", ContendedForks},
    {"massacre", Massacre},
    {"plugin", Plugin},
    {"unload", [] { return load.End(); }},
    // record POINT NS [COUNT [CODE]]
    {"record", Ok([] {
         const uint64_t point = Next(), ns = Next(), count = Next<uint64_t>(1);
         const int code = Next<int>();
         for (uint64_t call = 0; call < count; ++call) UbDiag::Record(Key(point), ns, code);
     })},
    // each POINT NS...
    {"each", Ok([] {
         const uint64_t point = Next();
         for (uint64_t ns; arguments >> ns;) UbDiag::Record(Key(point), ns);
     })},
    // sleep POINT MS answers with the time that the steady clock saw.
    {"sleep",
     [] {
         PerfPoint point(Key(Next()));
         const auto began = Clock::now();
         point.Start();
         std::this_thread::sleep_for(std::chrono::milliseconds(Next()));
         point.End();
         return to_string((Clock::now() - began).count());
     }},
    // threads COUNT CALLS
    {"threads", Ok([] {
         const uint64_t count = Next(), calls = Next();
         OnThreads(count, [&](uint64_t) {
             for (uint64_t call = 0; call < calls; ++call) UbDiag::Record(Key(call % 4), 1000 + call % 2);
         });
     })},
    // requests THREADS CALLS: each call with an id, and all threads alive until the last has finished.
    {"requests", Ok([] {
         const uint64_t count = Next(), calls = Next();
         std::atomic<uint64_t> finished{0};
         OnThreads(count, [&](uint64_t) {
             for (uint64_t call = 1; call <= calls; ++call) {
                 UbDiag::RequestScope scope(call);
                 Section(0);
             }
             for (++finished; finished < count;) usleep(1000);
         });
     })},
    // churn THREADS: eight at a time, each with one call, and one more from a thread-local destructor.
    {"churn", Ok([] {
         for (uint64_t left = Next(); left > 0; left -= 8) {
             OnThreads(8, [](uint64_t) {
                 thread_local CallsWhenDestroyed last;
                 Section(0);
             });
         }
     })},
    {"load", Ok([] {
         const uint64_t rate = Next();
         load.Begin(rate, Next<uint64_t>(1));
     })},
    // Uses one object for the life of the process.
    {"lasting", Ok([] {
         static PerfPoint point(Key(0));
         point.Start();
         point.End();
     })},
    {"pin",
     [] {
         cpu_set_t allowed, chosen;
         static const cpu_set_t initial = (sched_getaffinity(0, sizeof allowed, &allowed), allowed);
         uint64_t skip = Next() % static_cast<uint64_t>(CPU_COUNT(&initial));
         size_t cpu = 0;
         while (!CPU_ISSET(cpu, &initial) || skip-- > 0) ++cpu;
         CPU_ZERO(&chosen);
         CPU_SET(cpu, &chosen);
         sched_setaffinity(0, sizeof chosen, &chosen);
         return to_string(cpu);
     }},
    // As if the counter had jumped back by a long way between Start and End.
    {"backwards", Ok([] {
         ubdiag_span span = UBDIAG_SPAN(ubdiag_point("Module0", "Point0"));
         ubdiag_start(&span);
         span.start += uint64_t{1} << 40;
         ubdiag_end(&span, 0);
     })},
    {"named", Ok([] {
         const std::string module = FromHex(Next<std::string>());
         RecordNamed(module, FromHex(Next<std::string>()), 100);
     })},
    // many COUNT [CALLS]
    {"many", Ok([] {
         const uint64_t count = Next(), calls = Next<uint64_t>(1);
         for (uint64_t call = 0; call < count * calls; ++call)
             RecordNamed("Many", to_string(call % count), 1000 + call / count * 997);
     })},
    // scatter POINTS CALLS_A_SECOND goes on for ever.
    {"scatter", Ok([] {
         const uint64_t count = Next(), rate = Next();
         std::thread([=] {
             for (std::mt19937_64 random;; usleep(static_cast<useconds_t>(1000000 / rate)))
                 RecordNamed("Many", to_string(random() % count), uint64_t{1000} << random() % 15);
         }).detach();
     })},
    {"close-descriptors", Ok([] { closefrom(3); })},
    {"clear-environment", Ok([] { clearenv(); })},
    {"init",
     [] {
         UbDiag::PerfConfig config;
         config.shmName = Next(config.shmName);
         config.programName = Next<std::string>();
         auto& manager = UbDiag::PerfManager::Instance();
         manager.Init(config);
         return to_string(manager.IsInitialized()) + " " + to_string(manager.LevelGate()) + " " +
                to_string(manager.IsLevelEnabled(UbDiag::PerfLevel::MODULE)) + " " +
                to_string(manager.IsPerfLogEnabled());
     }},
    {"shutdown", Ok([] { UbDiag::PerfManager::Instance().Shutdown(); })},
    {"attached", [] { return to_string(UbDiag::PerfManager::Instance().IsInitialized()); }},
};

}  // namespace

int main() {
    for (std::string line; std::getline(std::cin, line);) {
        arguments = std::istringstream(line);
        std::cout << kCommands.at(Next<std::string>())() << std::endl;
    }
    load.End();
}
