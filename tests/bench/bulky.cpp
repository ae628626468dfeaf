// Megabytes of debug information. A program is many copies of this object, and one built with -DMAIN.
#include <cstdio>
#include <map>
#include <regex>
#include <string>
#include <vector>

using Work = size_t (*)();
std::vector<Work>& All();

#ifdef MAIN
std::vector<Work>& All() {
    static std::vector<Work> all;
    return all;
}

int main() {
    std::puts("ready");
    std::fflush(stdout);
    for (;;) {
        for (const Work work : All()) work();
    }
}
#else
static size_t Match() {
    static std::map<std::string, std::vector<char> > kept;
    static const std::regex pattern("(a|b)+c[0-9]*");
    for (size_t step = 0; step < 50000; ++step) asm volatile("");
    const std::string key = "abc" + std::to_string(kept.size());
    if (kept.size() == 100) kept.clear();
    if (std::regex_match(key, pattern)) kept[key].resize(8192);
    return kept.size();
}

[[maybe_unused]] static const bool kIsListed = (All().push_back(Match), true);
#endif
