package tests

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// A snippet is named by its page, and its number among that page's code in these languages.
var (
	snippetInPage    = regexp.MustCompile("(?ms)^```(?:c|cuda|go|python)\n(.*?)^```")
	snippetInProgram = regexp.MustCompile(`(?i)snippet\("?([\w/-]+\.md)"?, (\d+)`)
	kernelLaunch     = regexp.MustCompile(`(\w+)<<<(\w+), (\w+), 0, (\w+)>>>\(`)
)

func readText(t *testing.T, path string) string {
	text, err := os.ReadFile(filepath.Join(root, path))
	require.NoError(t, err)
	return string(text)
}

func snippets(t *testing.T) map[string]string {
	all := map[string]string{}
	pages, _ := filepath.Glob(filepath.Join(root, "docs/*.md"))
	for _, page := range append(pages, filepath.Join(root, "README.md")) {
		page, _ = filepath.Rel(root, page)
		for i, match := range snippetInPage.FindAllStringSubmatch(readText(t, page), -1) {
			all[fmt.Sprint(page, " ", i+1)] = match[1]
		}
	}
	return all
}

func TestEverySnippetHasAProgram(t *testing.T) {
	unused := snippets(t)
	require.NotEmpty(t, unused)
	for _, program := range []string{"snippets/manual.cu", "snippets/mpi.cu", "snippets/manual.go.txt", "python/test_snippets.py"} {
		for _, use := range snippetInProgram.FindAllStringSubmatch(readText(t, "tests/"+program), -1) {
			delete(unused, use[1]+" "+use[2])
		}
	}
	assert.Empty(t, unused)
}

// withSnippets writes a program of tests/snippets into the site, and returns its path from the root.
func (s *site) withSnippets(name string) string {
	all := snippets(s.t)
	text := regexp.MustCompile(`SNIPPET\(.*\)`).ReplaceAllStringFunc(readText(s.t, "tests/snippets/"+name), func(line string) string {
		use := snippetInProgram.FindStringSubmatch(line)
		require.Contains(s.t, all, use[1]+" "+use[2])
		return all[use[1]+" "+use[2]]
	})
	if text = strings.ReplaceAll(text, `"../programs/`, `"`+root+"/tests/programs/"); !realGPU {
		text = kernelLaunch.ReplaceAllString(text, "launch($1, $2, $3, $4, ")
	}
	path := filepath.Join(s.dir, strings.TrimSuffix(name, ".txt"))
	require.NoError(s.t, os.WriteFile(path, []byte(text), 0o600))
	path, _ = filepath.Rel(root, path)
	return path
}

func TestSnippetsInC(t *testing.T) {
	s := newSite(t, "CUDA_MODULE_LOADING=EAGER")
	s.pass(2, s.compileCUDA(s.withSnippets("manual.cu")))
}

func TestSnippetBesideMPI(t *testing.T) {
	needFakeGPU(t)
	s := mpis["Open MPI"].site(t)
	s.env = append(s.env, "FAKE_CUDA_OPEN_MEMORY=1", "OMPI_CC=c++")
	compiler := slices.Concat(s.compiler(), []string{"-DOMPI_SKIP_MPICXX"}, onFakeRuntime[1:])
	s.mustPass("", s.build(compiler, []string{s.withSnippets("mpi.cu")}, fakeRuntimeLinks()))
}

func TestSnippetsInGo(t *testing.T) {
	skipUnlessPlainBuild(t)
	s := newSite(t, "COMMSVC_COMMAND="+command())
	source, program := filepath.Join(root, s.withSnippets("manual.go.txt")), s.dir+"/program"
	s.mustRun(needTool(t, "go"), "-C", root, "build", "-trimpath", "-o", program, source)
	s.pass(2, program)
}
