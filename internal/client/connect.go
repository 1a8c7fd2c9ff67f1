package client

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/commsvc/commsvc/internal/confinement"
	"github.com/commsvc/commsvc/internal/fault"
	"github.com/commsvc/commsvc/internal/settings"
	"github.com/commsvc/commsvc/internal/stdfd"
	"github.com/commsvc/commsvc/internal/wire"
	"github.com/commsvc/commsvc/shm"
)

const (
	// startLimit bounds the start of a sidecar, and its greeting.
	startLimit = 20 * time.Second
	retryEvery = 2 * time.Millisecond
)

// attach gives c the process's session, connecting to the sidecar if there is none.
func (c *Comm) attach() error {
	p := c.p
	if c.parent != nil {
		p.mu.Lock()
		defer p.mu.Unlock()
		if c.parent.freed {
			return errFreed
		}
		c.session = c.parent.session
		c.session.members++
		return nil
	}
	for connecting := false; !connecting; {
		select {
		case p.connecting <- struct{}{}:
			connecting = true
		case <-time.After(shm.Tick):
			if err := c.checkpoint(); err != nil {
				return err
			}
		}
	}
	defer func() { <-p.connecting }()

	p.mu.Lock()
	defer p.mu.Unlock()
	if p.session == nil {
		p.mu.Unlock()
		conn, path, err := c.connect()
		p.mu.Lock()
		if err != nil {
			return err
		}
		p.session = newSession(p, conn, path)
	}
	c.session = p.session
	c.session.members++
	return nil
}

// connect reaches the sidecar, and starts it if there is none. Any number of processes may race
// here, also with a sidecar that is just leaving: whoever loses simply tries again.
func (c *Comm) connect() (conn *wire.Conn, path string, err error) {
	env := c.p.env
	settings.WarnOfUnknown(env.Environ, env.Print)
	if path, err = wire.SocketPath("", env.Getenv); err != nil {
		return nil, "", fault.New(fault.Sidecar, "there is no place for the sidecar's socket: %v", err)
	}
	conn, err = c.connectAt(path)
	return conn, path, err
}

func (c *Comm) connectAt(path string) (*wire.Conn, error) {
	env := c.p.env
	for waited := (shm.Stopwatch{}); ; {
		conn, err := wire.Dial(path)
		switch {
		case err == nil:
			if err = c.greet(conn); err == nil {
				err = c.replaceIfConfined(conn, path)
			}
			if err == nil {
				return conn, nil
			}
			conn.Close()
		case errors.Is(err, unix.ENOENT), errors.Is(err, unix.ECONNREFUSED):
			if startErr := startSidecar(env, path); startErr != nil {
				return nil, startErr
			}
		case errors.Is(err, unix.EACCES), errors.Is(err, wire.ErrOtherUser):
			return nil, fault.New(fault.Sidecar, "cannot use the sidecar at %s: %v; a sidecar serves only its own user, "+
				"so set COMMSVC_SOCKET to a path of your own", path, err)
		case !errors.Is(err, unix.EAGAIN):
			return nil, fault.New(fault.Sidecar, "cannot use the sidecar at %s: %v", path, err)
		}
		if final, ok := errors.AsType[*fault.Error](err); ok {
			return nil, final
		}
		if waited.Elapsed() > 2*startLimit {
			return nil, fault.New(fault.Sidecar, "no sidecar answers at %s: %v", path, err)
		}
		if err := c.checkpoint(); err != nil {
			return nil, err
		}
		time.Sleep(retryEvery)
	}
}

// greet exchanges versions. An error that is not a fault.Error is worth another try.
func (c *Comm) greet(conn *wire.Conn) error {
	hello := &wire.Request{Id: 1, Body: &wire.Request_Hello{Hello: &wire.Hello{Version: wire.Version, Pid: int32(unix.Getpid())}}}
	if err := conn.Send(hello, wire.NoFD); err != nil {
		return err
	}
	limit := startLimit
	if c.timeout() != 0 {
		limit = min(limit, c.timeout()+grace+pingLimit)
	}
	for range limit / shm.Tick {
		var reply wire.Reply
		fd, err := conn.ReceiveWithin(&reply, shm.Tick)
		wire.CloseFD(fd)
		if reply.GetFailure() != nil {
			return reply.GetFailure().Err()
		}
		if !wire.IsTimeout(err) {
			return err
		}
		if err := c.checkpoint(); err != nil {
			return err
		}
	}
	if err := conn.Kill(); err != nil {
		return fault.New(fault.Timeout, "the sidecar (pid %d) does not answer, and cannot be killed: %v", conn.PID, err)
	}
	return errors.New("it was frozen")
}

var errConfined = errors.New("it has tighter limits than this process")

// replaceIfConfined starts a new sidecar in place of one that has inherited another job's limits, which goes on
// serving the communicators that it has. It returns nil if the connection is to be used.
func (c *Comm) replaceIfConfined(conn *wire.Conn, path string) error {
	defer stdfd.Reserve()()
	env := c.p.env
	if conn.PID == 0 || confinement.Tighter(conn.PID) == "" {
		return nil
	}
	// The limits of a service are meant.
	if arguments, _ := os.ReadFile(fmt.Sprintf("/proc/%d/cmdline", conn.PID)); !bytes.Contains(arguments, []byte("\x00--detached\x00")) {
		return nil
	}
	command, missing := sidecarCommand(env)
	if c.replacedSidecar || missing != nil {
		env.Print(fmt.Sprintf("commsvc warning: the sidecar (pid %d) has a tighter %s than this process, and may stop at it: "+
			"run `commsvc serve` without limits", conn.PID, confinement.Tighter(conn.PID)))
		return nil //nolint:nilerr // that sidecar is better than none
	}
	// The lock keeps the other job's ranks from starting the next one.
	unlock, err := wire.LockStart(path)
	if err != nil {
		return errConfined
	}
	defer unlock()
	c.replacedSidecar = true
	_ = conn.Signal(wire.RetireSignal)
	for waited := (shm.Stopwatch{}); servingPID(path) == conn.PID && waited.Elapsed() < startLimit; {
		time.Sleep(retryEvery)
	}
	return cmp.Or(runSidecar(env, command, path), errConfined)
}

// servingPID returns -1 if no sidecar is there.
func servingPID(path string) int {
	conn, err := wire.Dial(path)
	if err != nil {
		return -1
	}
	defer conn.Close()
	return conn.PID
}

// startSidecar starts one unless another process is doing so.
func startSidecar(env Env, path string) error {
	defer stdfd.Reserve()()
	unlock, err := wire.LockStart(path)
	if errors.Is(err, wire.ErrLocked) {
		return nil
	}
	if err != nil {
		return fault.New(fault.Sidecar, "cannot start the sidecar: %v", err)
	}
	defer unlock()
	// The previous holder of the lock may have just finished.
	if servingPID(path) >= 0 {
		return nil
	}
	command, err := sidecarCommand(env)
	if err != nil {
		return fault.New(fault.Sidecar, "cannot start the sidecar: %v; set COMMSVC_COMMAND to the commsvc program", err)
	}
	return runSidecar(env, command, path)
}

func sidecarCommand(env Env) (string, error) {
	if command := settings.Env(env.Getenv).Text("COMMSVC_COMMAND"); command != "" {
		return exec.LookPath(command)
	}
	return env.Command()
}

func runSidecar(env Env, command, path string) error {
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	defer shm.AfterRunning(startLimit, cancel)()
	cmd := exec.CommandContext(ctx, command, "serve", "--detach", "--socket", path)
	cmd.Env, cmd.WaitDelay = env.Environ(), time.Second
	output, err := cmd.CombinedOutput()
	// An application that ignores SIGCHLD, or reaps every child, takes the exit status away.
	// WaitDelay can run out during a suspension, after a good start.
	if err == nil || errors.Is(err, exec.ErrWaitDelay) || errors.Is(err, unix.ECHILD) && len(output) == 0 {
		return nil
	}
	return fault.New(fault.Sidecar, "cannot start the sidecar with %s: %v", command,
		strings.TrimSpace(err.Error()+"\n"+string(output)))
}
