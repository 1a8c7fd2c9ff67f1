// The real header, with the CPU's clock in place of its one line of assembly.
#pragma once
#include <commsvc.h>

#include <chrono>

#include "threads.h"

#define asm
#define volatile(...) now = std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count()
#include_next <commsvc_device.cuh>
#undef asm
#undef volatile
