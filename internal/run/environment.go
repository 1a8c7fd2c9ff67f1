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
func inheritedEnvironment() []string {
	return append([]string{
		// More hardware queues make it less likely that a waiting stream holds up another.
		"CUDA_DEVICE_MAX_CONNECTIONS=32",
		// Python holds back what it prints to a pipe, and loses it when it is stopped.
		"PYTHONUNBUFFERED=1",
	}, os.Environ()...)
}

// jobEnvironment returns this process's environment, with torchrun's variables for a job of n
// ranks. The library finds its world by them, and PyTorch scripts work as they do under torchrun.
func jobEnvironment(n int) ([]string, error) {
	port, err := freePort()
	if err != nil {
		return nil, fmt.Errorf("cannot find a port for MASTER_PORT: %w", err)
	}
	size := strconv.Itoa(n)
	defaults := []string{"MASTER_ADDR=127.0.0.1", "MASTER_PORT=" + strconv.Itoa(port)}
	return slices.Concat(defaults, inheritedEnvironment(), []string{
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
