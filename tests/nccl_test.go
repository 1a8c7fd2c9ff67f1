package tests

import (
	"debug/elf"
	"os"
	"path/filepath"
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

func TestNCCLFailures(t *testing.T) {
	newSite(t, "COMMSVC_HOLD_TIMEOUT=off").passOnNCCL(3, "nccl_failures")
}

func TestNCCLEndsAProcessUnlessItsOwnThreadHasAsked(t *testing.T) {
	s := newSite(t, "COMMSVC_HOLD_TIMEOUT=1s", "RANK=0", "WORLD_SIZE=1")
	program := s.buildOnNCCL("nccl_failures")
	output, status := s.run("env", "LD_PRELOAD="+ncclLibrary, program, "unchecked")
	assert.Equal(t, 1, status, output)
	assert.Regexp(t, `(?s)ending the process.*truncated.*abort the communicator`, output)
	assert.NotContains(t, output, "the stream has gone on")
	s.mustRun("env", "LD_PRELOAD="+ncclLibrary, program, "slow_recovery")
}

func TestNCCLSaysWhatItCannotLoad(t *testing.T) {
	s := newSite(t, "NCCL_DEBUG=warn", "COMMSVC_LIBRARY=/nowhere/libcommsvc.so", "RANK=0", "WORLD_SIZE=1")
	output, status := s.run("env", "LD_PRELOAD="+ncclLibrary, s.buildOnNCCL("nccl_operations"))
	assert.Equal(t, 1, status)
	assert.Contains(t, output, "commsvc as NCCL: cannot load commsvc: /nowhere/libcommsvc.so")
}

func TestNCCLSharesALoadedLibrary(t *testing.T) {
	needFakeGPU(t)
	skipUnlessPlainBuild(t)
	s := newSite(t, "COMMSVC_LIBRARY=/nowhere/libcommsvc.so")
	script := "import ctypes, sys; *_, nccl = map(ctypes.CDLL, sys.argv[1:]); sys.exit(nccl.ncclMemAlloc(ctypes.byref(ctypes.c_void_p()), 8))"
	s.mustRun(needTool(t, "python3"), "-c", script, root+"/build/lib/libcommsvc.so.1", ncclLibrary)
}

// One missing name stops `import torch`. These are what PyTorch, CuPy, vLLM, TVM and nccl-tests import.
const ncclImports = `AllGather AllReduce AlltoAll Bcast Broadcast CommAbort CommCount CommCuDevice CommDeregister
	CommDestroy CommFinalize CommGetAsyncError CommInitAll CommInitRank CommInitRankConfig CommInitRankScalable
	CommQueryProperties CommRegister CommShrink CommSplit CommUserRank CommWindowDeregister CommWindowRegister
	DevCommCreate DevCommDestroy Gather GetErrorString GetLastError GetUniqueId GetVersion GroupEnd GroupSimulateEnd
	GroupStart MemAlloc MemFree Recv RedOpCreatePreMulSum RedOpDestroy Reduce ReduceScatter Scatter Send`

func TestNCCLExportsWhatProgramsImportAndTheManualLists(t *testing.T) {
	library, err := elf.Open(ncclLibrary)
	require.NoError(t, err)
	defer func() { _ = library.Close() }()
	symbols, err := library.DynamicSymbols()
	require.NoError(t, err)
	manual, err := os.ReadFile(filepath.Join(root, "docs/nccl.md"))
	require.NoError(t, err)
	var exported []string
	for _, symbol := range symbols {
		if symbol.Section != elf.SHN_UNDEF {
			name, _ := strings.CutPrefix(symbol.Name, "nccl")
			exported = append(exported, name)
			assert.True(t, strings.Contains(string(manual), "`"+name+"`"), "the manual lacks %s", symbol.Name)
			assert.Empty(t, symbol.Version)
		}
	}
	assert.Subset(t, exported, strings.Fields(ncclImports))

	needed, _ := library.ImportedLibraries()
	for _, name := range needed {
		assert.Regexp(t, `^(libc|libm|libdl|libpthread|ld-linux[-\w]*)\.so`, name)
	}
}
