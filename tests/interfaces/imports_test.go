package interfaces

import (
	"debug/buildinfo"
	"go/parser"
	"go/token"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/commsvc/commsvc/tests/harness"
)

const (
	belowNetwork = "shm collectives collectives/schedule internal/cuda internal/fault internal/wire internal/layout "
	belowSides   = belowNetwork + "ipc streams internal/engine internal/cuda/kernels "
	belowClient  = belowSides + "collectives/path collectives/topology internal/pack internal/client/program internal/client/operation "
	clientParts  = "internal/devicepath internal/hostpath internal/client/staging internal/client/history internal/client/inflight internal/client/inflight/failure "
	aboveClient  = "shm collectives streams internal/cuda internal/fault internal/client "
	belowTools   = "internal/fault internal/gpustat internal/observe "
)

const belowProgress = belowNetwork + "ipc internal/engine internal/devicepath/planner internal/observe internal/daemon/session internal/daemon/diagnose internal/daemon/monitor "

// everywhere lists the headers, and the packages that do one small thing for all.
const everywhere = "include internal/settings internal/stdfd "

// mayImport has a row for every package. Any may also import those of everywhere.
var mayImport = map[string]string{
	"include":                       "",
	"compat":                        "",
	"shm":                           "",
	"collectives":                   "collectives/typemap",
	"collectives/typemap":           "",
	"collectives/topology":          "collectives",
	"collectives/schedule":          "collectives",
	"internal/fault":                "",
	"internal/settings":             "internal/fault",
	"internal/stdfd":                "",
	"internal/gostack":              "",
	"internal/confinement":          "",
	"internal/sockauth":             "",
	"internal/cuda":                 "internal/cuda/kernels",
	"internal/cuda/kernels":         "",
	"ipc":                           "shm internal/cuda",
	"streams":                       "shm internal/cuda",
	"internal/engine":               "shm collectives collectives/schedule internal/cuda internal/cuda/kernels internal/engine/floatmode",
	"internal/layout":               "collectives/path shm collectives internal/fault",
	"internal/wire":                 "shm collectives internal/fault",
	"internal/bootstrap/launch":     "shm internal/fault",
	"internal/observe":              "internal/fault internal/wire",
	"internal/fabric":               belowNetwork + "internal/sockauth",
	"internal/bootstrap/rendezvous": belowNetwork,

	"internal/pack": "shm streams collectives collectives/typemap internal/cuda internal/cuda/kernels internal/fault",

	"internal/tools/bench/nccl": "collectives streams",

	"internal/engine/floatmode":  "",
	"internal/sockauth/clibrary": "",

	"internal/hostpath": "collectives/path shm collectives internal/engine internal/fault internal/layout internal/pack",

	"internal/devicepath/worklist": "shm internal/cuda internal/cuda/kernels",
	"internal/devicepath/planner":  belowNetwork + "internal/engine internal/devicepath/worklist",
	"internal/devicepath":          belowClient + "internal/devicepath/worklist",

	"collectives/path":                 "",
	"internal/client/program":          "internal/fault",
	"internal/client/operation":        belowSides + "collectives/path internal/pack",
	"internal/client/link":             belowClient + "internal/confinement internal/devicepath",
	"internal/client/staging":          belowClient,
	"internal/client/history":          belowClient + "internal/hostpath",
	"internal/client/inflight/failure": belowClient,
	"internal/client/inflight":         belowClient + "internal/client/link internal/client/staging internal/client/history internal/client/inflight/failure",
	"internal/client/submit":           belowClient + clientParts,
	"internal/client":                  belowClient + clientParts + "internal/client/link internal/client/submit internal/bootstrap/launch",

	"capi":        aboveClient + "internal/client/program internal/gostack internal/pack collectives/topology collectives/typemap",
	"bindings/go": aboveClient,

	"internal/daemon/devices":    "collectives internal/cuda internal/devicepath/planner internal/engine internal/fault",
	"internal/daemon/session":    belowNetwork + "ipc internal/devicepath/planner",
	"internal/daemon/diagnose":   "shm collectives internal/fault internal/wire",
	"internal/daemon/monitor":    "collectives internal/fault internal/layout internal/observe internal/wire",
	"internal/daemon/progress":   belowProgress + "collectives/path internal/hostpath",
	"internal/daemon/internode":  belowProgress + "internal/daemon/progress internal/hostpath internal/fabric internal/bootstrap/rendezvous",
	"internal/daemon/membership": belowProgress + "internal/daemon/progress internal/daemon/internode internal/bootstrap/rendezvous",
	"internal/daemon":            belowProgress + "internal/daemon/progress internal/daemon/membership internal/daemon/devices internal/fabric internal/confinement",

	"internal/reference":     "collectives",
	"internal/scratch":       "shm streams internal/cuda",
	"internal/gpustat":       "internal/fault",
	"internal/tools/top":     belowTools,
	"internal/tools/trace":   belowTools,
	"internal/tools/metrics": belowTools,
	"internal/tools/run":     aboveClient + "compat internal/bootstrap/launch internal/wire",
	"internal/tools/bench":   aboveClient + "internal/reference internal/scratch internal/tools/bench/nccl",
	"internal/tools/doctor":  belowSides + "internal/client internal/fabric internal/bootstrap/launch internal/observe internal/reference internal/scratch",
	"cmd/commsvc": belowSides + belowTools + "internal/client internal/daemon internal/bootstrap/launch internal/scratch " +
		"internal/tools/run internal/tools/bench internal/tools/bench/nccl internal/tools/doctor internal/tools/top internal/tools/trace internal/tools/metrics",
}

// This test reads the files, so that no build constraint hides one. Tests may import anything.
func TestImportsKeepTheirDirections(t *testing.T) {
	harness.SkipUnlessPlainBuild(t)
	t.Parallel()
	checked := 0
	require.NoError(t, fs.WalkDir(os.DirFS(harness.Root), ".", func(path string, entry fs.DirEntry, err error) error {
		switch {
		case err != nil:
			return err
		case entry.IsDir() && (path == "build" || path == "examples" || path == "tests" || path != "." && entry.Name()[0] == '.'):
			return fs.SkipDir
		case !strings.HasSuffix(path, ".go") || strings.HasSuffix(path, "_test.go"):
			return nil
		}
		row, listed := mayImport[filepath.Dir(path)]
		assert.True(t, listed, "the package of %s needs a row in mayImport", path)
		file, err := parser.ParseFile(token.NewFileSet(), filepath.Join(harness.Root, path), nil, parser.ImportsOnly)
		if err != nil {
			return err
		}
		for _, spec := range file.Imports {
			imported, _ := strconv.Unquote(spec.Path.Value)
			if own, ours := strings.CutPrefix(imported, harness.ModulePath+"/"); ours && listed {
				checked++
				assert.True(t, slices.Contains(strings.Fields(everywhere+row), own), "%s may not import %s", path, own)
			}
		}
		return nil
	}))
	assert.NotZero(t, checked)
}

func TestLibraryHasNoneOfTheToolsDependencies(t *testing.T) {
	info, err := buildinfo.ReadFile(filepath.Join(harness.Root, "build/lib/libcommsvc.so"))
	require.NoError(t, err)
	var modules []string
	for _, m := range info.Deps {
		modules = append(modules, m.Path)
	}
	require.ElementsMatch(t, []string{"golang.org/x/sys", "google.golang.org/protobuf"}, modules)
}
