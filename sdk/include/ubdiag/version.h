#pragma once

namespace UbDiag {

inline constexpr int versionMajor = 0;
inline constexpr int versionMinor = 6;
inline constexpr int versionPatch = 0;
inline constexpr const char* versionString = "0.6.0";

}  // namespace UbDiag
