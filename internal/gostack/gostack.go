// Package gostack makes room on a goroutine's stack for a C program's signal handlers.
//
// A handler without SA_ONSTACK runs on whatever stack the signal interrupts. A goroutine's has a few KiB, and
// other Go memory lies right below it.
package gostack

// Grow makes the calling goroutine's stack 8 MiB, which is the usual size of a thread's. It touches almost none of
// that memory. The stack stays so only if the runtime does not shrink stacks: see capi/go_runtime.c.
func Grow()
