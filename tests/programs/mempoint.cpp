// MemPoints with keys of its own. It reads "COMMAND [COUNT]" lines, and answers each with one.
#define UBDIAG_MEM_DEF_FILE "mempoint.def"
#include <dlfcn.h>
#include <sys/resource.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <ubdiag/object_mem_point.h>
#include <ubdiag/tracked_containers.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <iostream>
#include <thread>

using UbDiag::MemPoint;
using Key = UbDiag::MemPointKey;
namespace tracked = UbDiag::tracked;

static_assert(UbDiag::MemPointKeyCount() == 6 && static_cast<uint32_t>(Key::BUFFER) == 1);
static_assert(std::string_view(UbDiag::GetMemPointKeyCategory(Key::MEM_POINT_KEY_COUNT)) == "unknown");
static_assert(std::string_view(UbDiag::GetMemPointKeyDescription(Key::BUFFER)) == "Buffer");
static_assert(std::is_nothrow_move_constructible_v<MemPoint> && !std::is_copy_constructible_v<MemPoint>);

struct Pool {
    size_t slots = 10;
};

template <>
struct UbDiag::HeapSizeTraits<Pool> {
    static uint64_t Get(const Pool& pool) { return pool.slots * 100; }
};

static_assert(UbDiag::HasHeapData<Pool>::value && !UbDiag::HasHeapData<int>::value);

struct Session {
    char flag = 0;
    std::string user = "short", query = std::string(100, 'x');
    tracked::list<int, Key::CONTAINER> waiting = {1, 2};
    Pool pool;
};

static std::vector<MemPoint> held;
static std::atomic<size_t> handled;

static void Hold(size_t count, Key key, uint64_t size) {
    static char objects[100000];
    for (size_t at = 0; at < count; ++at) held.push_back(MemPoint::TrackBuffer(key, objects + held.size(), size));
}

static void Moves() {
    auto first = MemPoint::TrackValue(Key::BUFFER, &held, 100);
    auto second = std::move(first);
    second.UpdateSize(700);
    second.UpdateSize(50);
    second = MemPoint::TrackObject(Key::BUFFER, uint64_t{0}, 12);
    held.push_back(std::move(second));
}

static size_t Containers() {
    auto* vector = new tracked::vector<int64_t, Key::CONTAINER>(100);
    auto* text = new tracked::string<Key::CONTAINER>(999, 'x');
    tracked::deque<int, Key::CONTAINER>(5000).clear();
    tracked::map<int, int, Key::CONTAINER>{{1, 2}}.clear();
    tracked::set<int, Key::CONTAINER>{1, 2}.clear();
    tracked::unordered_map<int, int, Key::CONTAINER>{{1, 2}}.clear();
    tracked::unordered_set<int, Key::CONTAINER>{1, 2}.clear();
    return UbDiag::GetContainerHeapSize(*vector) + UbDiag::GetContainerHeapSize(*text);
}

static void Fields() {
    Session session;
    UbDiag::ObjectMemPoint<Session> point("Session", Key::OBJECT, session);
    point.Field("flag", &Session::flag).ContainerField("user", &Session::user).ContainerField("query", &Session::query);
    point.ContainerField("a_name_that_is_too_long", &Session::waiting).ContainerField("pool", &Session::pool);
    session.pool.slots = 30;
    auto moved = std::move(point);
    moved.Snapshot();
}

// Four threads hold 1,000 objects each at once, twice over, and this thread frees them.
static void Threads(size_t rounds) {
    for (int wave = 0; wave < 2; ++wave) {
        std::vector<MemPoint> kept[4];
        std::vector<std::thread> threads;
        for (auto& own : kept) {
            threads.emplace_back([&own, rounds] {
                for (size_t at = 0; at < rounds; ++at) MemPoint::TrackBuffer(Key::SHARED, &own, 64);
                for (int at = 0; at < 1000; ++at) own.push_back(MemPoint::TrackBuffer(Key::SHARED, &own, 1000));
            });
        }
        for (auto& thread : threads) thread.join();
    }
}

// Returns how many objects have entered, in the loop and in the handlers that interrupt it.
static size_t Signals() {
    std::signal(SIGALRM, [](int) { MemPoint::TrackBuffer(Key::SIGNAL, nullptr, 8), ++handled; });
    itimerval timer = {{0, 50}, {0, 50}};
    setitimer(ITIMER_REAL, &timer, nullptr);
    size_t own = 0;
    for (; handled < 3000; ++own) MemPoint::TrackBuffer(Key::SIGNAL, nullptr, 8);
    std::signal(SIGALRM, SIG_IGN);
    timer = {};
    setitimer(ITIMER_REAL, &timer, nullptr);
    return own + handled;
}

// The child goes on with the commands. The parent at once frees all that it holds, and waits.
static size_t Fork() {
    if (fork() == 0) return usleep(100000), static_cast<size_t>(getpid());
    held.clear();
    wait(nullptr);
    std::exit(0);
}

// Leaves no address space for a board, and returns the id that a key then gets.
static uint32_t Starve() {
    const rlimit limit = {1, RLIM_INFINITY};
    setrlimit(RLIMIT_AS, &limit);
    MemPoint::TrackBuffer(Key::BUFFER, nullptr, 8);
    return ubdiag_mem_key("Own", "Buffer");
}

static double Time(size_t threadCount) {
    constexpr int pairs = 10000000;
    std::atomic<int64_t> spentNs = 0;
    std::vector<std::thread> threads;
    for (size_t number = 0; number < threadCount; ++number) {
        threads.emplace_back([&spentNs] {
            for (int at = 0; at < pairs; ++at) MemPoint::TrackBuffer(Key::SHARED, &at, 4096);
            timespec spent = {};
            clock_gettime(CLOCK_THREAD_CPUTIME_ID, &spent);
            spentNs += spent.tv_sec * 1000000000 + spent.tv_nsec;
        });
    }
    for (auto& thread : threads) thread.join();
    return static_cast<double>(spentNs) / pairs / static_cast<double>(threadCount);
}

[[noreturn]] static void Drip(size_t bytes) {
    for (;; usleep(10000)) new MemPoint(MemPoint::TrackBuffer(Key::BUFFER, new std::string(bytes, 'x'), bytes));
}

int main() {
    std::cout << std::unitbuf;
    for (std::string line; std::getline(std::cin, line);) {
        const std::string command = line.substr(0, line.find(' ')), argument = line.substr(line.find(' ') + 1);
        const size_t count = std::strtoul(argument.c_str(), nullptr, 10);
        std::string answer = "ok";
        if (command == "hold") Hold(count, Key::BUFFER, 4096);
        if (command == "hostile") Hold(1, Key::HOSTILE, 1), Hold(1, static_cast<Key>(99), 2);
        if (command == "release") held.erase(held.begin(), held.begin() + static_cast<ptrdiff_t>(count));
        if (command == "renew") held.back() = MemPoint::TrackBuffer(Key::HOSTILE, nullptr, 1);
        if (command == "moves") Moves();
        if (command == "containers") answer = std::to_string(Containers());
        if (command == "wide") answer = std::to_string(UbDiag::GetContainerHeapSize(std::wstring(count, L'x')));
        if (command == "region") ubdiag_set_region(argument.c_str());
        if (command == "starve") answer = std::to_string(Starve());
        if (command == "fields") Fields();
        if (command == "threads") Threads(count);
        if (command == "signals") answer = std::to_string(Signals());
        if (command == "fork") answer = std::to_string(Fork());
        if (command == "time") answer = std::to_string(Time(count));
        if (command == "drip") std::thread(Drip, count).detach();
        if (command == "plugin") reinterpret_cast<void (*)()>(dlsym(dlopen(argument.c_str(), RTLD_NOW), "enter"))();
        std::cout << answer << "\n";
    }
    _exit(0);
}
