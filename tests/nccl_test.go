package tests

import (
	"debug/elf"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

var ncclLibrary = filepath.Join(root, "build/lib/nccl/libnccl.so.2")

// buildOnNCCL links a program whose own run path leads to an empty libnccl.so.2, as PyTorch's leads
// to NVIDIA's. So it works only if the preloaded one takes that place.
func (s *site) buildOnNCCL(name string) string {
	needGPU(s.t)
	s.mustRun(needTool(s.t, "cc"), "-shared", "-x", "c", "/dev/null", "-o", s.dir+"/libnccl.so.2")
	return s.build(c11, []string{"tests/programs/" + name + ".c"},
		[]string{ncclLibrary, "-ldl", "-lpthread", "-Wl,--disable-new-dtags,-rpath=" + s.dir})
}

func (s *site) passOnNCCL(n int, name string) {
	// The command of the race detector has no libraries beside it.
	launcher := filepath.Join(root, "build/bin/commsvc")
	assertEachRank(s.t, s.mustRun(launcher, "run", "--nccl", "-n", strconv.Itoa(n), s.buildOnNCCL(name)), n, "rank %d passed")
}

func TestNCCLOperations(t *testing.T) {
	for _, n := range []int{2, 4} {
		t.Run(strconv.Itoa(n), func(t *testing.T) { newSite(t).passOnNCCL(n, "nccl_operations") })
	}
}

func TestNCCLCommunicators(t *testing.T) { newSite(t).passOnNCCL(3, "nccl_communicators") }

func TestNCCLStreams(t *testing.T) { newSite(t).passOnNCCL(2, "nccl_streams") }

func TestNCCLRecentCalls(t *testing.T) { newSite(t).passOnNCCL(3, "nccl_recent") }

func TestNCCLFailures(t *testing.T) {
	newSite(t, "COMMSVC_HOLD_TIMEOUT=off").passOnNCCL(3, "nccl_failures")
}

func TestNCCLEndsAProcessUnlessItsOwnThreadHasAsked(t *testing.T) {
	s := newSite(t, "COMMSVC_HOLD_TIMEOUT=1s", "COMMSVC_TIMEOUT=", "RANK=0", "WORLD_SIZE=1")
	program := s.buildOnNCCL("nccl_failures")
	output, status := s.run("env", "LD_PRELOAD="+ncclLibrary, program, "unchecked")
	assert.Equal(t, 1, status, output)
	assert.Regexp(t, `(?s)ending the process.*truncated.*abort the communicator`, output)
	assert.NotContains(t, output, "the stream has gone on")
	s.mustRun("env", "LD_PRELOAD="+ncclLibrary, program, "there_is_no_default_timeout", "slow_recovery")
}

func TestNCCLSaysWhatItCannotLoad(t *testing.T) {
	s := newSite(t, "COMMSVC_LIBRARY=/nowhere/libcommsvc.so", "RANK=0", "WORLD_SIZE=1")
	require.NoError(t, os.WriteFile(s.dir+"/nccl.conf", []byte("\ufeff# NCCL_DEBUG=VERSION\r\n NCCL_DEBUG = warn \r\n"), 0o600))
	output, status := s.run("env", "NCCL_CONF_FILE="+s.dir+"/nccl.conf", "LD_PRELOAD="+ncclLibrary, s.buildOnNCCL("nccl_operations"))
	assert.Equal(t, 1, status)
	assert.Contains(t, output, "commsvc as NCCL: version 2.32.3")
	assert.Contains(t, output, "commsvc as NCCL: cannot load commsvc: /nowhere/libcommsvc.so")
}

func TestNCCLSharesALoadedLibrary(t *testing.T) {
	needFakeGPU(t)
	skipUnlessPlainBuild(t)
	s := newSite(t, "COMMSVC_LIBRARY=/nowhere/libcommsvc.so")
	script := "import ctypes, sys; *_, nccl = map(ctypes.CDLL, sys.argv[1:]); sys.exit(nccl.ncclMemAlloc(ctypes.byref(ctypes.c_void_p()), 8))"
	s.mustRun(needTool(t, "python3"), "-c", script, root+"/build/lib/libcommsvc.so.1", ncclLibrary)
}

func TestNCCLNamesOfALaterReleaseDoNotStopALibrary(t *testing.T) {
	s := newSite(t)
	program := s.buildOnNCCL("nccl_later")
	for library, name := range map[string]string{"later": "ncclGroupEnd", "broken": "notOfNCCL"} {
		s.mustRun(needTool(t, "cc"), "-shared", "-fPIC", "-Wl,-z,now", "-DLIBRARY="+name, "-I"+root+"/include",
			root+"/tests/programs/nccl_later.c", "-o", s.dir+"/"+library+".so")
	}
	// The last is found by the program's own run path.
	output := s.mustRun("env", "LD_PRELOAD="+ncclLibrary, program, s.dir+"/broken.so", s.dir+"/absent.so", s.dir+"/later.so", "later.so")
	assert.Regexp(t, `^.*undefined symbol: notOfNCCL\n.*absent.so: cannot open.*\n(result 5: .* does not offer: it follows NCCL 2.32.*\n){2}$`, output)
}

// exportsOf returns a library's names, each with its version if it has one.
func exportsOf(t *testing.T, path string) (names []string) {
	library, err := elf.Open(path)
	require.NoError(t, err)
	defer func() { _ = library.Close() }()
	symbols, err := library.DynamicSymbols()
	require.NoError(t, err)
	for _, symbol := range symbols {
		if symbol.Section != elf.SHN_UNDEF {
			names = append(names, symbol.Name+symbol.Version)
		}
	}
	return names
}

// One missing name stops `import torch`.
func TestNCCLExportsItsListAndTheManualHasIt(t *testing.T) {
	list, err := os.ReadFile(filepath.Join(root, "compat/nccl/names.txt"))
	require.NoError(t, err)
	manual, err := os.ReadFile(filepath.Join(root, "docs/nccl.md"))
	require.NoError(t, err)
	wanted := []string{"dlopen"}
	for _, name := range strings.Fields(string(list)) {
		wanted = append(wanted, name, "p"+name)
		assert.True(t, strings.Contains(string(manual), "`"+strings.TrimPrefix(name, "nccl")+"`"), "the manual lacks %s", name)
	}
	assert.ElementsMatch(t, wanted, exportsOf(t, ncclLibrary))

	library, err := elf.Open(ncclLibrary)
	require.NoError(t, err)
	defer func() { _ = library.Close() }()
	needed, _ := library.ImportedLibraries()
	for _, name := range needed {
		assert.Regexp(t, `^(libc|libm|libdl|libpthread|ld-linux[-\w]*)\.so`, name)
	}
}

// NVIDIA's library is COMMSVC_TEST_NCCL, or the one that PyTorch's wheel brings.
func TestNCCLExportsWhatNVIDIAsLibraryDoes(t *testing.T) {
	path := os.Getenv("COMMSVC_TEST_NCCL")
	if path == "" {
		folder, err := exec.Command("python3", "-c", "import nvidia.nccl as n; print(*n.__path__, end='')").Output()
		if err != nil {
			skip(t, "there is no NCCL of NVIDIA's: set COMMSVC_TEST_NCCL to its libnccl.so.2")
		}
		path = string(folder) + "/lib/libnccl.so.2"
	}
	theirs := slices.DeleteFunc(exportsOf(t, path), func(name string) bool { return !strings.HasPrefix(strings.TrimPrefix(name, "p"), "nccl") })
	assert.Contains(t, theirs, "ncclAllReduce")
	ours := exportsOf(t, ncclLibrary)
	assert.Empty(t, slices.DeleteFunc(theirs, func(name string) bool { return slices.Contains(ours, name) }))
}
