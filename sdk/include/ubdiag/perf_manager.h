#pragma once

#include <cstdint>

#include "perf_config.h"
#include "perf_level.h"
#include "ubdiag.h"

namespace UbDiag {

/// The process's attachment to a collector. Points attach by themselves, so most programs never need this.
class PerfManager {
public:
    static PerfManager& Instance() {
        static PerfManager instance;
        return instance;
    }

    PerfManager(const PerfManager&) = delete;
    PerfManager& operator=(const PerfManager&) = delete;

    /// Attaches if a collector is running. Does nothing if already attached.
    void Init(const PerfConfig& config) {
        // The default name leaves the choice to UBDIAG_SHM_PATH.
        ubdiag_set_region(config.shmName == PerfConfig{}.shmName ? nullptr : config.shmName.c_str());
        ubdiag_set_program(config.programName.c_str());
        ubdiag_attach();
    }

    void EnsureInitialized() { ubdiag_attach(); }
    /// Detaches. What was recorded stays readable, and the next point attaches again.
    void Shutdown() { ubdiag_detach(); }

    bool IsInitialized() const { return LevelGate() != 0; }
    bool IsLevelEnabled(PerfLevel level) const { return static_cast<uint8_t>(level) <= LevelGate(); }
    bool IsPerfLogEnabled() const { return ubdiag_get_status().perflog; }
    uint8_t LevelGate() const { return ubdiag_get_status().gate; }
    uint32_t NumCores() const { return ubdiag_get_status().cores; }
    RunMode Mode() const { return RunMode::DEBUG; }

private:
    PerfManager() = default;
};

}  // namespace UbDiag
