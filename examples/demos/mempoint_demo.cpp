// MemPoints with a known answer. Run it with --wait, press Enter, and run `ubdiag mempoint --pid N`.
#include <ubdiag/object_mem_point.h>
#include <ubdiag/tracked_containers.h>

#include <memory>

#include "demo.h"

using UbDiag::MemPoint;
using UbDiag::MemPointKey;

struct Undo {
    std::unique_ptr<char[]> bytes = std::make_unique<char[]>(4096);
    MemPoint point = MemPoint::TrackBuffer(MemPointKey::TX_UNDO_BUFFER, bytes.get(), 4096);
};

struct ResultSet {
    bool isComplete = false;
    std::string table = "orders";
    std::vector<int64_t> rows = std::vector<int64_t>(128);
};

int main(int count, char** words) {
    const Demo demo(count, words, {});
    demo.Wait("start");
    for (int number = 0; number < 100; ++number) Keep(new Undo);
    {
        const std::vector<char> spike(10 << 20);
        const auto point = MemPoint::TrackBuffer(MemPointKey::RPC_SPIKE, spike.data(), spike.size());
    }
    UbDiag::tracked::vector<int, MemPointKey::SQL_VECTOR_GROW> growing;
    for (int number = 0; number < 1000; ++number) growing.push_back(number);
    const ResultSet results;
    UbDiag::ObjectMemPoint<ResultSet> described("ResultSet", MemPointKey::SQL_RESULT_SET, results);
    described.Field("isComplete", &ResultSet::isComplete)
        .ContainerField("table", &ResultSet::table)
        .ContainerField("rows", &ResultSet::rows)
        .Snapshot();
    demo.Wait("exit");
}
