#pragma once

namespace UbDiag {

constexpr int versionMajor = 0;
constexpr int versionMinor = 6;
constexpr int versionPatch = 0;
constexpr const char* versionString = "0.6.0";

}  // namespace UbDiag
