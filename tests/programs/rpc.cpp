// A small RPC service over UDP that passes request ids, and knows the truth about its own requests.
// Usage: rpc (a server), or rpc SERVER_IP... (a client, which takes one command a line and answers each with one).
#define UBDIAG_PERF_DEF_FILE "rpc.def"
#define UBDIAG_PROGRAM_NAME "rpc"
#include <ubdiag/auto_perf.h>

#include <arpa/inet.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <deque>
#include <iostream>
#include <sstream>
#include <thread>
#include <vector>

namespace {

using UbDiag::PerfPoint;
using Clock = std::chrono::steady_clock;

constexpr uint16_t kPort = 9000;
const int udp = socket(AF_INET, SOCK_DGRAM, 0);

struct Message {
    uint64_t id, server, work_ns;
};

struct Server {
    sockaddr_in address;
    UbDiag::Peer peer;
};

struct Served {
    uint64_t id, total_ns, work_ns;
};

std::vector<Server> servers;

uint64_t Since(Clock::time_point then) { return static_cast<uint64_t>((Clock::now() - then).count()); }

void Send(const Message& message, const sockaddr_in& to) {
    sendto(udp, &message, sizeof message, 0, reinterpret_cast<const sockaddr*>(&to), sizeof to);
}

Message Receive(sockaddr_in& from) {
    Message message{};
    socklen_t length = sizeof from;
    if (recvfrom(udp, &message, sizeof message, 0, reinterpret_cast<sockaddr*>(&from), &length) < 0) abort();
    return message;
}

[[noreturn]] void Serve() {
    sockaddr_in address{AF_INET, htons(kPort), {}, {}};
    if (bind(udp, reinterpret_cast<sockaddr*>(&address), sizeof address) != 0) abort();
    for (std::cout << "listening" << std::endl;;) {
        Message message = Receive(address);
        UbDiag::RequestScope scope(message.id);
        PerfPoint handle(PerfKey::HANDLE), work(PerfKey::WORK);
        handle.Start();
        work.Start();
        const auto began = Clock::now();
        std::this_thread::sleep_for(std::chrono::nanoseconds(message.work_ns));
        message.work_ns = Since(began);
        work.End();
        handle.End();
        Send(message, address);
    }
}

// Runs `width` requests side by side, each to all servers in parallel. All servers are asked for the same work, but the
// first is asked last, so it is the one that a slow request waits for.
void Request(uint64_t first_id, uint64_t width, uint64_t work_ns, int code, std::deque<Served>& log) {
    std::deque<PerfPoint> gets, calls;
    std::vector<Clock::time_point> began;
    std::vector<size_t> waiting(width, servers.size());
    for (uint64_t id = first_id; id < first_id + width; ++id) {
        gets.emplace_back(PerfKey::GET).SetRequest(id);
        gets.back().Start();
        began.push_back(Clock::now());
        log.push_back({id, 0, 0});
        for (size_t server = servers.size(); server-- > 0;) {
            if (server == 0 && servers.size() > 1) std::this_thread::sleep_for(std::chrono::nanoseconds(work_ns / 7));
            calls.emplace_back(PerfKey::CALL).SetRequest(id);
            calls.back().SetPeer(servers[server].peer);
            calls.back().Start();
            Send({id, server, work_ns}, servers[server].address);
        }
    }
    for (size_t left = calls.size(); left > 0; --left) {
        sockaddr_in from{};
        const Message reply = Receive(from);
        const uint64_t place = reply.id - first_id;
        Served& served = log[log.size() - width + place];
        calls[(place + 1) * servers.size() - 1 - reply.server].End();
        if (--waiting[place] > 0) continue;
        served.total_ns = Since(began[place]);
        served.work_ns = reply.server == 0 ? reply.work_ns : 0;
        gets[place].End(code);
    }
}

// run SECONDS RATE WIDTH SLOW_EVERY answers with the slowest 1%, slowest first, as "id:total_ns:work_ns" each.
void Run(std::istream& arguments) {
    static uint64_t next_id = 1000000;
    uint64_t seconds = 0, rate = 0, width = 0, slow_every = 0;
    arguments >> seconds >> rate >> width >> slow_every;
    std::deque<Served> log;
    for (const auto began = Clock::now(); log.size() < seconds * rate; next_id += width) {
        std::this_thread::sleep_until(began + std::chrono::nanoseconds(log.size() * 1000000000 / rate));
        Request(next_id, width, slow_every > 0 && log.size() % slow_every == slow_every - 1 ? 20000000 : 0, 0, log);
    }
    std::sort(log.begin(), log.end(), [](const Served& a, const Served& b) { return a.total_ns > b.total_ns; });
    log.resize(log.size() / 100);
    for (const Served& served : log) std::cout << served.id << ':' << served.total_ns << ':' << served.work_ns << ' ';
}

// fail ID WORK_NS makes one request that fails, and answers with how long the first server worked.
void Fail(std::istream& arguments) {
    uint64_t id = 0, work_ns = 0;
    arguments >> id >> work_ns;
    std::deque<Served> log;
    Request(id, 1, work_ns, -1, log);
    std::cout << log[0].work_ns;
}

// flood ID makes one request that fails, during which others end far faster than an agent can take them.
void Flood(std::istream& arguments) {
    uint64_t id = 0;
    arguments >> id;
    PerfPoint get(PerfKey::GET);
    get.SetRequest(id);
    get.Start();
    for (uint64_t other = id + 1; other < id + 5000000; ++other) {
        UbDiag::RequestScope scope(other);
        UbDiag::Record(PerfKey::PREPARE, 10);
    }
    get.End(-1);
}

// peers COUNT calls so many peers that are not nodes, once each.
void Peers(std::istream& arguments) {
    int count = 0;
    for (arguments >> count; count > 0; --count) {
        PerfPoint call(PerfKey::CALL);
        call.SetPeer(UbDiag::Peer("outside-" + std::to_string(count)));
        call.Record(1000);
    }
}

}  // namespace

int main(int count, char** words) {
    if (count == 1) Serve();
    for (int word = 1; word < count; ++word) {
        const std::string name = words[word] + (":" + std::to_string(kPort));
        servers.push_back({{AF_INET, htons(kPort), {inet_addr(words[word])}, {}}, UbDiag::Peer(name)});
    }
    for (std::string line, command; std::getline(std::cin, line); std::cout << std::endl) {
        std::istringstream arguments(line);
        arguments >> command;
        (command == "run" ? Run : command == "fail" ? Fail : command == "flood" ? Flood : Peers)(arguments);
    }
}
