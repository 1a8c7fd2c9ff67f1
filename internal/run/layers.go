package run

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
)

// preload adds the NCCL and MPI layers to an environment, if they are wanted.
func (o Options) preload(env []string) ([]string, error) {
	preloads := strings.Fields(os.Getenv("LD_PRELOAD"))
	for _, layer := range []struct {
		wanted     bool
		file, cure string
	}{
		{o.NCCL, "nccl/libnccl.so.2", "run make"},
		{o.MPI, "libcommsvc_mpi.so", "build it with your MPI's mpicc (see docs/mpi.md)"},
	} {
		if !layer.wanted {
			continue
		}
		path, err := findLibrary(layer.file)
		if err != nil {
			return nil, fmt.Errorf("%w: %s", err, layer.cure)
		}
		if strings.ContainsAny(path, " :") {
			return nil, fmt.Errorf("%s cannot be preloaded: move it to a path without spaces and colons", path)
		}
		// After the user's, since a sanitizer's library must come first.
		preloads = append(preloads, path)
	}
	if o.NCCL || o.MPI {
		env = append(env, "LD_PRELOAD="+strings.Join(preloads, ":"))
	}
	return env, nil
}

// findLibrary looks where libcommsvc.so is, if that can find this program.
func findLibrary(file string) (string, error) {
	self, err := os.Executable()
	if err != nil {
		return "", err
	}
	folders := []string{filepath.Join(self, "../../lib"), filepath.Dir(self)}
	for _, folder := range folders {
		path := filepath.Join(folder, file)
		if _, err := os.Stat(path); err == nil {
			return path, nil
		}
	}
	return "", fmt.Errorf("%s is not in %s", file, folders[0])
}
