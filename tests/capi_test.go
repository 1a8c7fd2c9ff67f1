package tests

import (
	"fmt"
	"strings"
	"testing"
)

// pass runs a program of tests/programs, each of whose ranks says when it has passed.
func (s *site) pass(n int, program string, args ...string) {
	assertEachRank(s.t, s.launch(n, program, args...), n, "rank %d passed")
}

func TestCPrograms(t *testing.T) {
	for _, program := range []struct {
		command string
		ranks   int
		gpu     bool
	}{
		{"host", 3, false},
		{"arguments", 3, false},
		{"types", 3, false},
		{"messages", 3, false},
		{"groups", 3, false},
		{"communicators", 3, false},
		{"survivors", 3, false},
		{"forgotten_group", 1, false},
		{"forgotten_group cuda", 1, true},
		{"device", 2, true},
		{"split_by_device", 5, true},
		{"opposite_orders", 2, true},
	} {
		for language, compiler := range languages {
			// The language changes nothing on the GPU, where each process costs a context, or for the race detector.
			if (realGPU || testing.Short()) && language != "c99" {
				continue
			}
			t.Run(program.command+" "+language, func(t *testing.T) {
				if program.gpu {
					needGPU(t)
				}
				s := newSite(t, driverDefaults...)
				words := strings.Fields(program.command)
				s.pass(program.ranks, s.compile(compiler, "tests/programs/"+words[0]+".c"), words[1:]...)
			})
		}
	}
}

// driverDefaults keeps the driver's hazards as they are without `commsvc run`.
var driverDefaults = []string{"CUDA_DEVICE_MAX_CONNECTIONS=8", "CUDA_MODULE_LOADING=LAZY"}

func TestEndpointsSurviveTheDriversHazards(t *testing.T) {
	needRealGPU(t)
	program := newSite(t).compile(nvcc, "tests/programs/endpoints.cu")
	for _, processes := range []int{1, 2} {
		for _, driver := range []string{"threads", "groups"} {
			for _, memory := range []string{"plain", "pooled"} {
				t.Run(fmt.Sprint(processes, " ", driver, " ", memory), func(t *testing.T) {
					newSite(t, driverDefaults...).pass(processes, program, driver, memory)
				})
			}
		}
	}
}
