package tests

import (
	"fmt"
	"path/filepath"
	"regexp"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestCUDAExample(t *testing.T) {
	needRealGPU(t)
	s := newSite(t)
	output := s.launch(8, s.compile(nvcc, "examples/allreduce.cu"))
	assertEachRank(t, output, 8, "rank %d of 8: right, 10 all-reduces on the GPU")
}

func TestJacobiExample(t *testing.T) {
	solve := func(s *site, program string, counts []int, versions ...string) {
		for _, n := range counts {
			output := s.launch(n, program, "20")
			assertEachRank(s.t, output, n, fmt.Sprintf("rank %%d of %d: right, last change 1.33459\n", n))
			for _, version := range versions {
				assert.Regexp(s.t, `(?m)^`+version+` +[\d.]+ us a step$`, output)
			}
		}
	}
	// Seven boxes are uneven, and eight have a neighbour along every axis.
	t.Run("host", func(t *testing.T) {
		s := newSite(t)
		solve(s, s.compile(languages["c++17"], "examples/jacobi.cu"), []int{7, 8}, "calls", "persistent")
	})
	t.Run("cuda", func(t *testing.T) {
		s := newSite(t)
		solve(s, s.compileCUDA("examples/jacobi.cu"), []int{8}, "calls", "persistent", "graph", "kernel")
	})
}

func TestAllGPUsExample(t *testing.T) {
	run := func(s *site, compiler []string, driver string) string {
		return s.mustRun(s.build(compiler, []string{"examples/all_gpus.c"}, append(commsvcLinks(), driver)))
	}
	t.Run("real", func(t *testing.T) {
		needRealGPU(t)
		assertEachRank(t, regexp.MustCompile(` of .*:`).ReplaceAllString(run(newSite(t), []string{"nvcc"}, "-lcuda"), ":"), 4, "endpoint %d: right")
	})
	for _, devices := range []int{1, 4, 8} {
		t.Run(fmt.Sprint("fake ", devices), func(t *testing.T) {
			needFakeGPU(t)
			headers, _ := filepath.Glob(filepath.Dir(needTool(t, "nvcc")) + "/../targets/*/include/cuda.h")
			if len(headers) == 0 {
				missing(t, "cuda.h")
			}
			s := newSite(t, fmt.Sprint("FAKE_CUDA_DEVICES=", devices))
			output := run(s, []string{"cc", "-std=c99", "-isystem", filepath.Dir(headers[0])}, fakeCUDA+"/libcuda.so.1")
			count := max(devices, 4)
			for i := range count {
				assert.Contains(t, output, fmt.Sprintf("endpoint %d of %d, on GPU %d: right", i, count, i%devices))
			}
		})
	}
}
