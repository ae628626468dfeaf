// What the demos share: their options, and waiting for an observer to attach.
#pragma once

#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <map>
#include <string>

class Demo {
public:
    /// `defaults` has each option that takes a value.
    Demo(int count, char** words, std::map<std::string, std::string> defaults) : values_(std::move(defaults)) {
        for (int at = 1; at < count; ++at) {
            const std::string word = words[at];
            if (word == "--wait") {
                waits_ = true;
            } else if (values_.count(word) != 0 && at + 1 < count) {
                values_[word] = words[++at];
            } else {
                std::string usage = "options, with their defaults:";
                for (const auto& [option, value] : values_) usage += " " + option + " " + value;
                Fail(usage + "; --wait waits for Enter before the work and after it");
            }
        }
    }

    const std::string& Text(const std::string& option) const { return values_.at(option); }

    size_t Number(const std::string& option) const {
        char* end = nullptr;
        const long number = std::strtol(Text(option).c_str(), &end, 10);
        if (*end != '\0' || number <= 0) Fail(option + " takes a number above 0");
        return static_cast<size_t>(number);
    }

    void Wait(const char* next) const {
        if (!waits_) return;
        std::printf("pid %d: press Enter to %s\n", getpid(), next);
        std::fflush(stdout);
        for (char letter = 0; letter != '\n' && read(0, &letter, 1) == 1;) {
        }
    }

    [[noreturn]] static void Fail(const std::string& message) {
        std::fprintf(stderr, "%s\n", message.c_str());
        std::exit(1);
    }

private:
    std::map<std::string, std::string> values_;
    bool waits_ = false;
};

/// Keeps the compiler from dropping a block or a result that nothing reads.
inline void Keep(const void* pointer) { asm volatile("" : : "r"(pointer) : "memory"); }
