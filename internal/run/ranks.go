package run

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"os/signal"
	"runtime"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// After a rank has failed, the others get this long to report the error and exit by themselves.
	reportTime = time.Second
	// After a signal to end, they get this long before SIGKILL.
	stopTime = 5 * time.Second
)

// The exit statuses of a shell.
const (
	statusCannotRun = 126
	statusNotFound  = 127
	statusSignalled = 128 // plus the signal
)

// job is the ranks that are running. Each leads a session of its own, so that a signal reaches its
// descendants too, and the terminal's signals arrive once: through this process.
type job struct {
	running map[int]*os.Process
	exits   chan int
	status  int // that of the first failure
	place   *place

	terminate, kill <-chan time.Time
}

// startRanks runs n copies of a program, and returns the exit status of the first that fails, or 0.
func startRanks(p *place, n int, argv []string, environment func(rank int) []string) (status int, err error) {
	// The kernel kills the ranks if this thread ends, so even a killed launcher leaves none behind.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	signals := make(chan os.Signal, 16)
	for _, s := range []os.Signal{
		unix.SIGINT, unix.SIGTERM, unix.SIGHUP, unix.SIGQUIT, unix.SIGUSR1, unix.SIGUSR2, unix.SIGTSTP, unix.SIGCONT,
	} {
		// As under nohup, where the ranks must inherit that.
		if s != unix.SIGHUP || !signal.Ignored(s) {
			signal.Notify(signals, s)
		}
	}
	defer signal.Stop(signals)

	j := &job{running: map[int]*os.Process{}, exits: make(chan int, n), place: p}
	out := &output{}
	for rank := 0; rank < n && err == nil; rank++ {
		if err = j.start(rank, argv, environment(rank), out); err != nil {
			j.status = statusOfStart(err)
			p.abort()
			j.signal(unix.SIGKILL)
		}
	}
	j.supervise(signals)
	out.finish()
	return j.status, err
}

// StatusOf returns the exit status that a shell would give.
func StatusOf(ended syscall.WaitStatus) int {
	if ended.Signaled() {
		return statusSignalled + int(ended.Signal())
	}
	return ended.ExitStatus()
}

func statusOfStart(err error) int {
	if errors.Is(err, exec.ErrNotFound) || errors.Is(err, fs.ErrNotExist) {
		return statusNotFound
	}
	return statusCannotRun
}

func (j *job) start(rank int, argv, env []string, out *output) error {
	cmd := exec.Command(argv[0], argv[1:]...)
	cmd.Env, cmd.SysProcAttr = env, &syscall.SysProcAttr{Setsid: true, Pdeathsig: unix.SIGKILL}
	if rank == 0 {
		cmd.Stdin = os.Stdin
	}
	started, err := out.attach(cmd)
	defer started()
	if err != nil {
		return err
	}
	if err := cmd.Start(); err != nil {
		return fmt.Errorf("cannot start rank %d: %w", j.place.first+rank, err)
	}
	j.running[rank] = cmd.Process
	go func() {
		// It stays a zombie until supervise reaps it, so its group's number cannot be reused before.
		var info unix.Siginfo
		for errors.Is(unix.Waitid(unix.P_PID, cmd.Process.Pid, &info, unix.WEXITED|unix.WNOWAIT, nil), unix.EINTR) {
			continue
		}
		j.exits <- rank
	}()
	return nil
}

func (j *job) supervise(signals <-chan os.Signal) {
	for elsewhere := j.place.failures(); len(j.running) > 0; {
		select {
		case err := <-elsewhere:
			j.fail(1, fmt.Sprint("the job has failed on another node, or lost it: ", err))
		case rank := <-j.exits:
			j.reap(rank)
		case s := <-signals:
			j.forward(s.(syscall.Signal))
		case <-j.terminate:
			j.forward(unix.SIGTERM)
		case <-j.kill:
			j.signal(unix.SIGKILL)
		}
	}
}

func (j *job) reap(rank int) {
	process := j.running[rank]
	delete(j.running, rank)
	defer func() { _ = process.Release() }()
	var status syscall.WaitStatus
	_, _ = syscall.Wait4(process.Pid, &status, 0, nil)
	if status != 0 || j.status != 0 || j.kill != nil {
		// The job is being stopped, and that includes whatever the rank has started.
		_ = unix.Kill(-process.Pid, unix.SIGKILL)
	}

	how := fmt.Sprintf("exited with status %d", status.ExitStatus())
	if status.Signaled() {
		how = "was killed by " + unix.SignalName(status.Signal())
	}
	if code := StatusOf(status); code != 0 {
		j.fail(code, fmt.Sprintf("rank %d %s", j.place.first+rank, how))
	}
}

// fail starts to stop the job, unless it has failed before.
func (j *job) fail(status int, why string) {
	if j.status != 0 {
		return
	}
	j.status = status
	if j.place.abort(); j.kill == nil {
		fmt.Fprintln(os.Stderr, "commsvc run:", why)
		j.terminate = time.After(reportTime)
	}
}

func (j *job) forward(s syscall.Signal) {
	switch s {
	case unix.SIGTSTP:
		// A group without a terminal ignores this signal's default action.
		j.signal(unix.SIGSTOP)
		_ = unix.Kill(os.Getpid(), unix.SIGSTOP)
	case unix.SIGINT, unix.SIGTERM, unix.SIGHUP, unix.SIGQUIT:
		j.signal(s)
		j.signal(unix.SIGCONT)
		if j.kill == nil {
			j.kill = time.After(stopTime)
		}
	default:
		j.signal(s)
	}
}

func (j *job) signal(s syscall.Signal) {
	for _, process := range j.running {
		_ = unix.Kill(-process.Pid, s)
	}
}
