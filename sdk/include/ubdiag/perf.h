#pragma once

#include "perf_config.h"
#include "perf_manager.h"
#include "perf_point.h"

namespace UbDiag {

inline void InitPerf([[maybe_unused]] const char* programName) {
#ifndef UBDIAG_DISABLE
    ubdiag_set_program(programName);
    ubdiag_attach();
#endif
}

}  // namespace UbDiag
