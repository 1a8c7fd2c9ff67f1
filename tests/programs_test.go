package tests

import (
	"debug/elf"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/internal/fault"
)

var languages = map[string][]string{
	"c99":   {"cc", "-std=c99", "-pedantic"},
	"c++17": {"c++", "-std=c++17", "-pedantic", "-x", "c++"},
}

var nvcc = []string{"nvcc", "-std=c++17", "-arch=native"}

// toolkitFolder returns the folder that has CUDA's include and lib folders. conda's nvcc does not find its own.
func toolkitFolder(t *testing.T) string {
	compiler, err := filepath.EvalSymlinks(needTool(t, "nvcc"))
	require.NoError(t, err)
	prefix := filepath.Dir(filepath.Dir(compiler))
	targets, _ := filepath.Glob(prefix + "/targets/*")
	return append(targets, prefix)[0]
}

// build compiles sources of the repository into the site's program. `links` come last.
func (s *site) build(compiler, sources, links []string) string {
	program := s.dir + "/program"
	args := slices.Concat(compiler[1:], []string{"-I", filepath.Join(root, "include"), "-o", program})
	if compiler[0] != "nvcc" {
		args = append(args, "-Wall", "-Wextra", "-Werror")
	}
	for _, source := range sources {
		args = append(args, filepath.Join(root, source))
	}
	s.mustRun(needTool(s.t, compiler[0]), append(args, links...)...)
	return program
}

func commsvcLinks() []string {
	// The race detector works only in a program at a fixed address.
	if raceEnabled {
		return []string{"-no-pie", "-L", filepath.Dir(command()), "-lcommsvc", "-ldl", "-lpthread"}
	}
	lib := filepath.Join(root, "build/lib")
	return []string{"-L", lib, "-lcommsvc", "-ldl", "-lpthread", "-Xlinker", "-rpath=" + lib}
}

// compile builds a program against the library.
func (s *site) compile(compiler []string, sources ...string) string {
	return s.build(compiler, sources, commsvcLinks())
}

// launch runs a program's n ranks, and returns their output.
func (s *site) launch(n int, program string, args ...string) string {
	return s.mustRun(command(), append([]string{"run", "-n", strconv.Itoa(n), program}, args...)...)
}

// assertEachRank checks that the output has a line for each rank, with its number for %[1]d.
func assertEachRank(t *testing.T, output string, n int, line string) {
	t.Helper()
	for rank := range n {
		assert.Contains(t, output, fmt.Sprintf(line, rank))
	}
}

func header(t *testing.T) string {
	text, err := os.ReadFile(filepath.Join(root, "include/commsvc.h"))
	require.NoError(t, err)
	return regexp.MustCompile(`(?s)/\*.*?\*/`).ReplaceAllString(string(text), "")
}

func TestLibraryExportsExactlyTheHeader(t *testing.T) {
	library, err := elf.Open(filepath.Join(root, "build/lib/libcommsvc.so"))
	require.NoError(t, err)
	defer func() { _ = library.Close() }()
	symbols, err := library.DynamicSymbols()
	require.NoError(t, err)
	var exported, declared []string
	for _, symbol := range symbols {
		if symbol.Section != elf.SHN_UNDEF {
			exported = append(exported, symbol.Name)
		}
		assert.NotRegexp(t, `^(cu[A-Z]|cuda|nvml)`, symbol.Name)
	}
	for _, match := range regexp.MustCompile(`\b(commsvc_\w+)\(`).FindAllStringSubmatch(header(t), -1) {
		declared = append(declared, match[1])
	}
	assert.ElementsMatch(t, declared, exported)

	needed, _ := library.ImportedLibraries()
	for _, name := range needed {
		assert.Regexp(t, `^(libc|libdl|libpthread|libresolv|ld-linux[-\w]*)\.so`, name)
	}
	soname, _ := library.DynString(elf.DT_SONAME)
	assert.Equal(t, []string{"libcommsvc.so.1"}, soname)
}

func TestHeaderAgreesWithGo(t *testing.T) {
	inHeader := map[string]int{}
	for _, match := range regexp.MustCompile(`COMMSVC_(\w+) = (\d+)`).FindAllStringSubmatch(header(t), -1) {
		inHeader[strings.ToLower(match[1])], _ = strconv.Atoi(match[2])
	}
	inGo := map[string]int{}
	for name, code := range map[string]fault.Code{
		"success": fault.Success, "err_arg": fault.Arg, "err_mismatch": fault.Mismatch, "err_peer_lost": fault.PeerLost,
		"err_timeout": fault.Timeout, "err_aborted": fault.Aborted, "err_interrupted": fault.Interrupted,
		"err_forked": fault.Forked, "err_sidecar": fault.Sidecar, "err_cuda": fault.CUDA, "err_system": fault.System,
		"err_unsupported": fault.Unsupported, "err_internal": fault.Internal, "err_truncate": fault.Truncate,
	} {
		inGo[name] = int(code)
	}
	for _, datatype := range collectives.Datatypes() {
		inGo[datatype.String()] = int(datatype)
	}
	for _, op := range collectives.Ops() {
		inGo[op.String()] = int(op)
	}
	assert.Equal(t, inHeader, inGo)
}
