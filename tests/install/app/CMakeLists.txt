# An application outside Pliant's own build, which links an export as source.
cmake_minimum_required(VERSION 3.18)
project(app C)
find_package(pliant 0.1 REQUIRED)
add_executable(app app.c halve.c)
target_link_libraries(app PRIVATE pliant::runtime_static)
