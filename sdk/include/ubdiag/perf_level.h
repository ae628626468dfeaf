#pragma once

#include <cstdint>

namespace UbDiag {

/// A point records when its level is at most the gate, which is 4 by default.
enum class PerfLevel : uint8_t { SUB_SYSTEM = 1, KEY_MODULE = 2, MODULE = 3, DEBUG = 4 };

enum class RunMode : uint8_t { RELEASE = 0, DEBUG = 1 };

}  // namespace UbDiag
