package shm

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
)

func TestAfterRunning(t *testing.T) {
	AfterRunning(Tick, func() { t.Error("it was stopped") })()
	start, ran := time.Now(), make(chan time.Time)
	AfterRunning(2*Tick+time.Millisecond, func() { ran <- time.Now() })
	assert.Greater(t, (<-ran).Sub(start), 2*Tick)
}

func TestStopwatchLeavesOutSuspensions(t *testing.T) {
	var s Stopwatch
	assert.Zero(t, s.elapsedAt(time.Hour))
	assert.Equal(t, 3*Tick, s.elapsedAt(time.Hour+3*Tick))
	assert.Equal(t, 4*Tick, s.elapsedAt(2*time.Hour))
	assert.Equal(t, 4*Tick+time.Millisecond, s.elapsedAt(2*time.Hour+time.Millisecond))
}
