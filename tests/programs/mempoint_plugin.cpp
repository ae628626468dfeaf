// A library with the default keys, which includes nothing else.
#include <ubdiag/mem_point.h>

extern "C" void enter() {
    static char buffer[300];
    new UbDiag::MemPoint(UbDiag::MemPoint::TrackBuffer(UbDiag::MemPointKey::RPC_REQUEST_BUF, buffer, sizeof buffer));
}
