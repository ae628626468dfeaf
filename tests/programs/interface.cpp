// Uses UbDiag's C++ interface in every way that its users are known to. With UBDIAG_DISABLE it must compile too.
#include <array>
#include <cstdint>
#include <memory>
#include <new>
#include <optional>
#include <string>
#include <type_traits>

#define UBDIAG_PERF_DEF_FILE "plugin.def"
#define UBDIAG_PROGRAM_NAME (std::string("inter") + "face").c_str()
#include <ubdiag/auto_perf.h>
#include <ubdiag/version.h>

#ifdef PERF_KEY_DEF
#error PERF_KEY_DEF must be left undefined
#endif
#ifndef UBDIAG_PROGRAM_NAME
#error UBDIAG_PROGRAM_NAME must stay defined
#endif

using UbDiag::PerfLevel;
using UbDiag::PerfPoint;

constexpr std::array<PerfKey, 2> kKeys = {
#define PERF_KEY_DEF(name, module, point) PerfKey::name,
#include "plugin.def"
#undef PERF_KEY_DEF
};

static_assert(static_cast<uint32_t>(PerfKey::NONE) == 0 && static_cast<uint32_t>(kKeys[1]) == 2);
static_assert(static_cast<uint32_t>(PerfKey::COUNT) == 3 && UbDiag::versionMajor == 0);
static_assert(!std::is_copy_constructible_v<PerfPoint> && !std::is_move_constructible_v<PerfPoint>);
static_assert(!std::is_convertible_v<PerfKey, PerfPoint>);

// In tableless.cpp, which includes only perf_point.h.
void TimeByNumber(uint32_t key);

namespace {

enum Plain { kFirst = 1 };

struct Holder {
    PerfPoint member{PerfKey::WORK, UbDiag::global_perf};
};

void Use(PerfPoint* point) {
    point->Start();
    point->End();
}

}  // namespace

int main() {
    std::optional<PerfKey> key = PerfKey::WORK;
    PerfPoint by_enum(*key), by_level(PerfKey::WORK, PerfLevel::DEBUG), by_number(uint32_t{2}, PerfLevel::MODULE);
    PerfPoint global(uint32_t{2}, UbDiag::global_perf),
        global_level(PerfKey::WORK, UbDiag::global_perf, PerfLevel::KEY_MODULE);
    PerfPoint by_other_enum(kFirst);
    PerfPoint warm_up(PerfKey::WORK);
    const UbDiag::RequestScope scope(UbDiag::RequestFromTraceparent(std::string("00-0-0-01")));
    by_level.SetRequest(7);
    by_level.SetPeer(UbDiag::Peer(std::string("store-7")));
    Holder holder;
    alignas(PerfPoint) char storage[sizeof(PerfPoint)];
    PerfPoint* placed = new (storage) PerfPoint(PerfKey::WORK);
    for (PerfPoint* point :
         {&by_enum, &by_level, &by_number, &global, &global_level, &holder.member, placed, &by_other_enum})
        Use(point);
    placed->~PerfPoint();
    by_enum.Start();
    by_enum.Next(PerfKey::LOAD, 1);
    by_enum.Abandon();
    UbDiag::Record(PerfKey::LOAD, 5);
    TimeByNumber(1);
    TimeByNumber(77);
#ifdef UBDIAG_DISABLE
    static_assert(std::is_empty_v<PerfPoint> && (PerfPoint(PerfKey::WORK).Start(), true));
#else
    UbDiag::PerfConfig config;
    config.slotCount = static_cast<uint32_t>(PerfKey::COUNT);
    UbDiag::PerfManager& manager = UbDiag::PerfManager::Instance();
    manager.Init(config);
    manager.EnsureInitialized();
    if (manager.NumCores() == 0 || manager.Mode() != UbDiag::RunMode::DEBUG) return 1;
    manager.Shutdown();
#endif
}
