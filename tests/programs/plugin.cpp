// A library with its own .def file. It uses points in a static constructor and a static destructor too.
#define UBDIAG_PERF_DEF_FILE "plugin.def"
#include <ubdiag/auto_perf.h>

#include <memory>

namespace {

struct Lifetime {
    Lifetime() { UbDiag::Record(PerfKey::LOAD, 10); }
    ~Lifetime() { UbDiag::Record(PerfKey::LOAD, 20); }
} lifetime;

}  // namespace

extern "C" void Work() {
    // Through a template that the program has instantiated too, for its own PerfKey.
    const PerfKey key = PerfKey::WORK;
    const UbDiag::PerfLevel level = UbDiag::PerfLevel::SUB_SYSTEM;
    auto point = std::make_unique<UbDiag::PerfPoint>(key, level);
    point->Start();
    point->End();
}
