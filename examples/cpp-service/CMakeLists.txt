cmake_minimum_required(VERSION 3.16)
project(checksum_service CXX)

find_package(UbDiag REQUIRED)

add_executable(checksum_service main.cpp)
# The directory of perf_points.def must be on the include path.
target_include_directories(checksum_service PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
target_compile_options(checksum_service PRIVATE -Wall -Wextra -Wpedantic -Wconversion -Wshadow -Werror)
target_link_libraries(checksum_service PRIVATE UbDiag::ubdiag_lib)
