// A wrapper that is handed key numbers and has no .def file.
#include <ubdiag/perf_point.h>

void TimeByNumber(uint32_t key) {
    UbDiag::PerfPoint point(key, UbDiag::PerfLevel::SUB_SYSTEM);
    point.Start();
    point.End();
}
