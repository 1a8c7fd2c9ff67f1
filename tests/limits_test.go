package tests

import (
	"strconv"
	"testing"
)

// passUnderLimits runs checks of tests/programs/many.c under a shell's limits, which the sidecar inherits.
func passUnderLimits(t *testing.T, limits string, n int, checks ...string) {
	s := newSite(t, "CUDA_VISIBLE_DEVICES=")
	s.serveStatus()
	job := []string{"-c", limits + ` && exec "$@"`, "sh", command(), "run", "-n", strconv.Itoa(n), s.compile(c11, "tests/programs/many.c")}
	assertEachRank(t, s.mustRun("sh", append(job, checks...)...), n, "rank %d passed")
}

func TestThousandsOfCommunicatorsAndBuffersFitABatchSystemsLimits(t *testing.T) {
	passUnderLimits(t, "ulimit -n 1024 && ulimit -v 8388608", 3)
}

func TestSevenRanksFitFourGiBOfAddressSpace(t *testing.T) {
	passUnderLimits(t, "ulimit -v 4194304", 7, "every_length", "waitany_drains_each_request_once")
}
