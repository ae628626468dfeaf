#pragma once

#include <cstdint>
#include <string>

#include "perf_level.h"

namespace UbDiag {

/// Only shmName and programName have an effect. Calls are readable as soon as they end, capacity grows as needed, and
/// `ubdiag start` sets the gate.
struct PerfConfig {
    std::string shmName = "/ubdiag_shm_default";
    RunMode mode = RunMode::DEBUG;
    uint8_t levelGate = 0;
    uint32_t maxSlots = 64;
    uint32_t maxPrograms = 8;
    uint32_t dumpIntervalMs = 0;
    std::string programName{};
    uint32_t slotCount = 0;
    const char* defFilePath = nullptr;
};

}  // namespace UbDiag
