package tests

import (
	"debug/dwarf"
	"debug/elf"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestInterfaceOfTheLibraries(t *testing.T) {
	skipUnlessPlainBuild(t)
	for name, path := range map[string]string{"libcommsvc": filepath.Join(root, "build/lib/libcommsvc.so"), "libnccl": ncclLibrary} {
		library, err := elf.Open(path)
		require.NoError(t, err)
		symbols, err := library.DynamicSymbols()
		require.NoError(t, err)
		soname, err := library.DynString(elf.DT_SONAME)
		require.NoError(t, err)
		require.NoError(t, library.Close())
		var facts []string
		for _, symbol := range symbols {
			if symbol.Section != elf.SHN_UNDEF {
				facts = append(facts, symbol.Name)
			}
		}
		slices.Sort(facts)
		assertRecorded(t, name, append([]string{fmt.Sprint("soname ", soname)}, facts...))
	}
}

func TestInterfaceOfTheHeaders(t *testing.T) {
	headers, err := filepath.Glob(filepath.Join(root, "include/*h"))
	require.NoError(t, err)
	for _, path := range headers {
		name := filepath.Base(path)
		t.Run(name, func(t *testing.T) {
			s := newRecordSite(t)
			compiler := []string{"cc", "-x", "c"}
			switch name {
			case "commsvc_mpi.h":
				compiler[0], s.env = "mpicc", append(s.env, "OMPI_CC=cc", "MPICH_CC=cc")
			case "commsvc_device.cuh":
				compiler = []string{"c++", "-std=c++17", "-x", "c++", "-I", filepath.Join(root, "tests/fakecuda/runtime")}
			}
			source, object := s.dir+"/source", s.dir+"/object"
			require.NoError(t, os.WriteFile(source, []byte("#include <"+name+">\n"), 0o600))
			s.mustRun(needTool(t, compiler[0]), append(compiler[1:], "-I", filepath.Dir(path), "-g", "-fno-eliminate-unused-debug-types",
				"-c", "-o", object, source)...)
			assertRecorded(t, name, append(declaredFacts(t, path), compiledFacts(t, object, path)...))
		})
	}
}

var (
	cComment = regexp.MustCompile(`(?s)/\*.*?\*/|//[^\n]*|\\\n`)
	// At the start of a line: macros with a value, constants, typedefs without a body, and functions.
	cDeclaration = regexp.MustCompile(`(?m)^(#define \S*[^_\s] +\S.*|constexpr [^;{]*;|typedef [^;{]*commsvc_[^;{]*;|\w[^\n;{}()]*\bcommsvc_\w*[^_\W]\([^;{]*)`)
	// The version changes without a break.
	cVersion = regexp.MustCompile(`^#define COMMSVC_VERSION_`)
)

// declaredFacts are taken from the text, since two parameters of one type differ only in their names.
func declaredFacts(t *testing.T, path string) (facts []string) {
	text, err := os.ReadFile(path)
	require.NoError(t, err)
	for _, declaration := range cDeclaration.FindAllString(cComment.ReplaceAllString(string(text), ""), -1) {
		if fact := strings.Join(strings.Fields(declaration), " "); !slices.Contains(facts, fact) && !cVersion.MatchString(fact) {
			facts = append(facts, fact)
		}
	}
	return facts
}

// compiledFacts are the values of a header's enumerators, and the layouts of its structures.
func compiledFacts(t *testing.T, object, path string) (facts []string) {
	file, err := elf.Open(object)
	require.NoError(t, err)
	defer func() { _ = file.Close() }()
	data, err := file.DWARF()
	require.NoError(t, err)
	entries := data.Reader()
	unit, err := entries.Next()
	require.NoError(t, err)
	lines, err := data.LineReader(unit)
	require.NoError(t, err)
	for {
		entry, err := entries.Next()
		if require.NoError(t, err); entry == nil {
			return facts
		}
		index, declared := entry.Val(dwarf.AttrDeclFile).(int64)
		isType := entry.Tag == dwarf.TagTypedef || entry.Tag == dwarf.TagEnumerationType
		if !isType || !declared || lines.Files()[index].Name != path {
			continue
		}
		kind, err := data.Type(entry.Offset)
		require.NoError(t, err)
		facts = append(facts, typeFacts(kind)...)
	}
}

func typeFacts(kind dwarf.Type) (facts []string) {
	switch kind := kind.(type) {
	case *dwarf.EnumType:
		for _, value := range kind.Val {
			facts = append(facts, fmt.Sprintf("%s = %d", value.Name, value.Val))
		}
	case *dwarf.TypedefType:
		if structure, ok := kind.Type.(*dwarf.StructType); ok {
			facts = append(facts, fmt.Sprintf("%s has %d bytes", kind.Name, structure.ByteSize))
			for _, field := range structure.Field {
				facts = append(facts, fmt.Sprintf("%s.%s at %d is %v", kind.Name, field.Name, field.ByteOffset, field.Type))
			}
		}
	}
	return facts
}
