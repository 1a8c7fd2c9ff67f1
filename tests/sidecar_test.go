package tests

import (
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/commsvc/commsvc/internal/client"
	"github.com/commsvc/commsvc/internal/fault"
	"github.com/commsvc/commsvc/internal/scratch"
	"github.com/commsvc/commsvc/internal/wire"
	"github.com/commsvc/commsvc/streams"
)

// serve runs the site's sidecar by hand. In a rank it does nothing.
func (s *site) serve(env ...string) *exec.Cmd {
	if inRank() {
		return nil
	}
	cmd := s.command(command(), "serve")
	cmd.Env = append(cmd.Env, env...)
	require.NoError(s.t, cmd.Start())
	eventually(s.t, "it listens", func() bool {
		conn, err := wire.Dial(s.socket())
		if err == nil {
			conn.Close()
		}
		return err == nil
	})
	s.t.Cleanup(func() {
		_ = cmd.Process.Signal(syscall.SIGTERM)
		_ = cmd.Wait()
	})
	return cmd
}

func (s *site) leftovers() []string {
	files, _ := filepath.Glob(s.socket() + "*")
	return files
}

func TestRacingRanksStartOneSidecarWhichLeavesWhenIdle(t *testing.T) {
	s := newSite(t)
	s.runRanks(16, func(r *rank) {
		r.meet("start")
		r.allreduce(r.join("race"), scratch.Host, streams.Blocking{})
	})
	log := func() string {
		text, _ := os.ReadFile(s.dir + "/log")
		return string(text)
	}
	eventually(t, "it leaves", func() bool { return strings.Contains(log(), "msg=stopped") })
	assert.Equal(t, 1, strings.Count(log(), "msg=listening"), log())
	assert.Empty(t, s.leftovers())
}

func TestSidecarIsDetachedFromItsStarter(t *testing.T) {
	newSite(t, "CUDA_VISIBLE_DEVICES=0").runRanks(1, func(r *rank) {
		// As a launcher leaves them: a descriptor that is inherited, and a binding to one core.
		var pipe [2]int
		r.ok(unix.Pipe(pipe[:]))
		var everyCPU, oneCPU unix.CPUSet
		r.ok(unix.SchedGetaffinity(0, &everyCPU))
		for cpu := 0; oneCPU.Count() == 0; cpu++ {
			if everyCPU.IsSet(cpu) {
				oneCPU.Set(cpu)
			}
		}
		runtime.LockOSThread()
		r.ok(unix.SchedSetaffinity(0, &oneCPU))
		c := r.join("detached")
		pid := r.site.sidecarPID()

		r.ok(unix.Close(pipe[1]))
		_, err := io.ReadAll(os.NewFile(uintptr(pipe[0]), "pipe"))
		r.ok(err)
		session, err := unix.Getsid(pid)
		r.ok(err)
		require.Equal(r, pid, session)
		_, err = unix.Wait4(-1, nil, unix.WNOHANG, nil)
		require.ErrorIs(r, err, unix.ECHILD, "it is not this process's child")
		for link, want := range map[string]string{"fd/0": "/dev/null", "fd/1": "/dev/null", "fd/2": "/dev/null", "cwd": "/"} {
			got, _ := os.Readlink(fmt.Sprintf("/proc/%d/%s", pid, link))
			require.Equal(r, want, got)
		}
		environment, err := os.ReadFile(fmt.Sprintf("/proc/%d/environ", pid))
		r.ok(err)
		require.NotContains(r, string(environment), "CUDA_VISIBLE_DEVICES")
		var its unix.CPUSet
		r.ok(unix.SchedGetaffinity(pid, &its))
		require.GreaterOrEqual(r, its.Count(), everyCPU.Count())
		r.ok(c.Free())
	})
}

func TestSidecarAsAService(t *testing.T) {
	s := newSite(t, "COMMSVC_COMMAND=/nonexistent")
	service := s.serve()
	s.runRanks(2, func(r *rank) { r.allreduce(r.join("served"), scratch.Host, streams.Blocking{}) })

	output, status := s.run(command(), "serve")
	assert.Equal(t, 1, status)
	assert.Contains(t, output, "another sidecar is serving it")
	require.NoError(t, service.Process.Signal(syscall.SIGTERM))
	require.NoError(t, service.Wait())
	assert.Empty(t, s.leftovers())
}

func TestSidecarThatCannotStartSaysWhy(t *testing.T) {
	newSite(t).runRanks(1, func(r *rank) {
		join := func() error {
			_, err := r.process.Join("never", 0, 1, client.DefaultConfig())
			return err
		}
		r.ok(os.WriteFile(r.site.socket(), []byte("precious"), 0o600))
		r.fails(join(), fault.Sidecar, "is not a socket")
		kept, _ := os.ReadFile(r.site.socket())
		require.Equal(r, "precious", string(kept))
		r.ok(os.Remove(r.site.socket()))

		r.Setenv("COMMSVC_LOG", "/nonexistent/log")
		r.fails(join(), fault.Sidecar, "cannot open the log")
		r.Setenv("COMMSVC_COMMAND", "/nonexistent/commsvc")
		r.fails(join(), fault.Sidecar, "/nonexistent/commsvc")
		r.Setenv("COMMSVC_SOCKET", "/"+strings.Repeat("x", 200))
		r.fails(join(), fault.Sidecar, "longer than 107 bytes")
	})
}
