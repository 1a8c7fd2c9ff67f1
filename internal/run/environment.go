package run

import (
	"crypto/rand"
	"fmt"
	"net"
	"os"
	"slices"
	"strconv"
)

// inheritedEnvironment returns this process's environment, after defaults that it may override.
// Where a name repeats, the last value counts.
func (o Options) inheritedEnvironment() []string {
	// Python holds back what it prints to a pipe, and loses it when it is stopped.
	defaults := []string{"PYTHONUNBUFFERED=1"}
	// More hardware queues make it less likely that a waiting stream holds up another. But a GPU has
	// too few for many such contexts, and MPS has fewer. An MPI's ranks cannot be counted here.
	mps := o.MPS || os.Getenv("CUDA_MPS_PIPE_DIRECTORY") != ""
	if !mps && o.Ranks <= 8 || !o.MPI && o.Ranks <= 4 {
		defaults = append(defaults, "CUDA_DEVICE_MAX_CONNECTIONS=32")
	}
	return append(defaults, os.Environ()...)
}

// jobEnvironment returns this process's environment, with torchrun's variables for the job.
// The library finds its world by them, and PyTorch scripts work as they do under torchrun.
func (o Options) jobEnvironment() ([]string, error) {
	port, err := freePort()
	if err != nil {
		return nil, fmt.Errorf("cannot find a port for MASTER_PORT: %w", err)
	}
	size := strconv.Itoa(o.Ranks)
	defaults := []string{"MASTER_ADDR=127.0.0.1", "MASTER_PORT=" + strconv.Itoa(port)}
	return slices.Concat(defaults, o.inheritedEnvironment(), []string{
		"WORLD_SIZE=" + size, "LOCAL_WORLD_SIZE=" + size, "ROLE_WORLD_SIZE=" + size,
		"GROUP_RANK=0", "GROUP_WORLD_SIZE=1", "ROLE_NAME=default",
		"TORCHELASTIC_RUN_ID=commsvc-" + rand.Text(), "TORCHELASTIC_RESTART_COUNT=0", "TORCHELASTIC_MAX_RESTARTS=0",
		"TORCHELASTIC_USE_AGENT_STORE=False",
	}), nil
}

func rankEnvironment(job []string, rank, local int) []string {
	r := strconv.Itoa(rank)
	return slices.Concat(job, []string{"RANK=" + r, "LOCAL_RANK=" + strconv.Itoa(local), "ROLE_RANK=" + r})
}

func freePort() (int, error) {
	listener, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	if err != nil {
		return 0, err
	}
	return listener.Addr().(*net.TCPAddr).Port, listener.Close()
}
