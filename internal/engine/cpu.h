/* The CPU's kernels. Each runs one step of a plan on blocks of `bytes` bytes, at any alignment. */
#ifndef COMMSVC_CPU_H
#define COMMSVC_CPU_H

#include <stddef.h>
#include <stdint.h>

#include "../cuda/kernels/strided.h"

/* Returns the number of the format with this name in arithmetic.h, or with premul_ or partial_ before it, or -1. */
int cpu_format(const char *name);

/* Only the premul and partial formats read `factors`, which has one for each source. The partial formats
 * take one destination. */
void cpu_combine(int format, int op, const double *factors, const uintptr_t *from, int sources,
                 const uintptr_t *to, int destinations, size_t bytes);
void cpu_copy(uintptr_t from, const uintptr_t *to, int destinations, size_t bytes);
void cpu_exchange(const uintptr_t from[2], const uintptr_t to[2], size_t bytes);
void cpu_copy_strided(const strided_copy *copy);

#endif
