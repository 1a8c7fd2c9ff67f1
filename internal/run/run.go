// Package run starts the ranks of a job on this node, and sees that they end together.
package run

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"syscall"

	"github.com/commsvc/commsvc/internal/cuda"
)

// Options says how to run a job.
type Options struct {
	Ranks int // of this node
	// A job of more than one of Nodes needs the next two.
	Nodes, NodeRank int
	Rendezvous      string
	// MPS gives the job an MPS server and a sidecar of its own.
	MPS bool
	// NCCL preloads commsvc's libnccl.so.2, and makes LOCAL_RANK the number of a GPU.
	NCCL bool
	// MPI preloads libcommsvc_mpi.so, and leaves the starting of ranks to the MPI's launcher.
	MPI bool
}

// Job runs a program, and returns the exit status of its first rank that fails, or 0.
func Job(o Options, argv []string) (status int, err error) {
	if o.MPI && o.MPS && os.Getenv("OMPI_COMM_WORLD_RANK")+os.Getenv("PMI_RANK") != "" {
		return 1, errors.New("each rank would get an MPS server of its own: put the launcher last, as in: " +
			"commsvc run --mps --mpi mpirun -n 4 ./app")
	}
	env, err := o.preload(o.inheritedEnvironment())
	if err != nil {
		return 1, err
	}
	if o.MPI && !o.MPS {
		return replaceSelf(argv, env)
	}
	gpus := o.Ranks
	if o.NCCL && o.Ranks > 1 {
		if gpus, err = countGPUs(); err != nil {
			return 1, err
		}
	}
	var sidecar []string
	if o.MPS {
		server, err := startMPS()
		if err != nil {
			return 1, err
		}
		defer server.stop()
		sidecar = server.variables()
	}
	if env = append(env, sidecar...); o.MPI {
		return startRanks(&place{}, 1, argv, func(int) []string { return env })
	}
	p, err := o.findPlace(sidecar)
	if err != nil {
		return 1, err
	}
	defer p.leave()
	env = o.jobEnvironment(env, p)
	return startRanks(p, o.Ranks, argv, func(local int) []string { return rankEnvironment(env, p.first+local, local%gpus) })
}

func countGPUs() (n int, err error) {
	if err = cuda.Init(); err == nil {
		n, err = cuda.DeviceCount()
	}
	if err != nil {
		return 0, fmt.Errorf("--nccl needs a GPU: %w", err)
	}
	if n == 0 {
		return 0, errors.New("--nccl needs a GPU, and the driver shows none")
	}
	return n, nil
}

// replaceSelf returns only if it fails. An MPI's launcher knows a rank by its pid and descriptors.
func replaceSelf(argv, env []string) (status int, err error) {
	cmd := exec.Command(argv[0])
	cmd.Env = env
	if err = cmd.Err; err == nil {
		err = syscall.Exec(cmd.Path, argv, cmd.Environ())
	}
	return statusOfStart(err), fmt.Errorf("cannot start %s: %w", argv[0], err)
}
