package tests

import "testing"

func TestStandardDescriptorsAndLimitsStayThePrograms(t *testing.T) {
	program := newSite(t).compile(languages["c99"], "tests/programs/closed_stdio.c")
	for _, when := range []string{"before", "after"} {
		// Each has a site of its own, so that one of its ranks starts the sidecar.
		t.Run(when, func(t *testing.T) { newSite(t).pass(2, program, when) })
	}
}
