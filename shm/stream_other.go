//go:build !amd64

package shm

import "sync/atomic"

// Stream is Move. Arm's processors see by themselves when a copy overwrites whole lines.
func Stream(to, from, _ uintptr, bytes uint64) { Move(to, from, bytes) }

// Publish is word.Store.
func Publish(word *atomic.Uint64, value uint64) { word.Store(value) }

// Prefetch does nothing on this architecture.
func Prefetch(uintptr) {}

// PrefetchForWrite does nothing on this architecture.
func PrefetchForWrite(uintptr) {}

// Relax does nothing on this architecture.
func Relax() {}

// ShortSpin is how many looks make a spin of a few microseconds.
const ShortSpin = 2048

const spoilPays = false
