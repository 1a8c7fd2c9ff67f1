cmake_minimum_required(VERSION 3.13)
project(consumer CXX)

find_package(commsvc ${WANTED} REQUIRED)
message(STATUS "found commsvc ${commsvc_VERSION} in ${commsvc_DIR}")

add_executable(consumer consumer.cpp)
target_link_libraries(consumer PRIVATE commsvc::commsvc)
add_custom_target(job COMMAND commsvc::command run -n 2 $<TARGET_FILE:consumer> DEPENDS consumer)
