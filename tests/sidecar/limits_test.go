package sidecar

import (
	"strconv"
	"testing"

	"github.com/commsvc/commsvc/tests/harness"
)

// passUnderLimits runs checks of tests/programs/many.c under a shell's limits, which the sidecar inherits.
func passUnderLimits(t *testing.T, limits string, n int, checks ...string) {
	// The C library and Go then take as much address space for threads as on 16 cores.
	s := harness.NewSandbox(t, "CUDA_VISIBLE_DEVICES=", "MALLOC_ARENA_MAX=128", "GOMAXPROCS=16")
	s.ServeStatus()
	job := []string{"-c", limits + ` && exec "$@"`, "sh", harness.Command(), "run", "-n", strconv.Itoa(n), s.Compile(harness.C11, "tests/programs/many.c")}
	harness.AssertEachRank(t, s.MustRun("sh", append(job, checks...)...), n, "rank %d passed")
}

func TestThousandsOfCommunicatorsAndBuffersFitABatchSystemsLimits(t *testing.T) {
	passUnderLimits(t, "ulimit -n 1024 && ulimit -v 8388608", 3)
}

func TestSevenRanksFitFourGiBOfAddressSpace(t *testing.T) {
	passUnderLimits(t, "ulimit -v 4194304", 7, "every_length", "waitany_drains_each_request_once")
}
