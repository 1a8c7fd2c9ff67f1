package run

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"os/signal"
	"runtime"
	"slices"
	"syscall"

	"golang.org/x/sys/unix"
)

// The exit statuses of a shell.
const (
	statusCannotRun = 126
	statusNotFound  = 127
	statusSignalled = 128 // plus the signal
)

// rank is one of this node's ranks. Each leads its own process group.
type rank struct {
	number int // in the whole job
	pid    int
	tail   *tail // the end of its standard error

	exited bool
	status syscall.WaitStatus
	// stopped is true if the rank was still running when the launcher began to stop the job.
	stopped bool
	// signalled holds the processes of the rank's group that have been sent the signal to stop.
	signalled map[int]bool
}

// job supervises the ranks of this node.
type job struct {
	placement *placement
	input     *input
	output    *output
	stop      shutdown

	ranks []*rank
	// active holds the ranks that are running and, during a shutdown, those that have left processes running.
	active []*rank
	exits  chan *rank

	failed []*rank // in the order in which they exited
	// status and reason describe a failure that is not a local rank's, if it came before any rank failed.
	status int
	reason string
}

// startRanks runs this node's copies of a program, and returns the exit status of the first that fails, or 0.
func (o Options) startRanks(p *placement, argv []string, environment func(local int) []string) (status int, err error) {
	// The kernel kills the ranks if this thread ends, so even a killed launcher leaves none behind.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	signals := make(chan os.Signal, 16)
	for _, s := range []os.Signal{
		unix.SIGINT, unix.SIGTERM, unix.SIGHUP, unix.SIGQUIT, unix.SIGUSR1, unix.SIGUSR2, unix.SIGTSTP, unix.SIGCONT, unix.SIGWINCH,
	} {
		// Under nohup SIGHUP is ignored, and the ranks must inherit that.
		if s != unix.SIGHUP || !signal.Ignored(s) {
			signal.Notify(signals, s)
		}
	}
	defer signal.Stop(signals)

	j := &job{placement: p, input: newInput(o.Stdin), output: newOutput(o, p.size), exits: make(chan *rank, o.Ranks)}
	j.stop.timeout = cmp.Or(o.ShutdownTimeout, DefaultShutdownTimeout)
	for local := 0; local < o.Ranks && err == nil; local++ {
		if err = j.start(local, argv, environment(local)); err != nil {
			j.status = statusOfStart(err)
			p.abort()
			j.kill()
		}
	}
	j.input.started()
	j.supervise(signals)
	j.output.finish()
	return j.reportFailure(), err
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

func (j *job) start(local int, argv, env []string) error {
	r := &rank{number: j.placement.first + local, tail: &tail{}, signalled: map[int]bool{}}
	cmd := exec.Command(argv[0], argv[1:]...)
	cmd.Env, cmd.SysProcAttr = env, rankAttributes()
	defer closeStreams(cmd)
	prompted, err := j.input.attach(cmd, local)
	if err == nil {
		err = j.output.attach(cmd, r, prompted)
	}
	if err == nil {
		err = cmd.Start()
	}
	if err != nil {
		return fmt.Errorf("cannot start rank %d: %w", r.number, err)
	}
	r.pid = cmd.Process.Pid
	_ = cmd.Process.Release()
	j.ranks, j.active = append(j.ranks, r), append(j.active, r)
	go func() {
		// The rank stays a zombie until supervise reaps it, so its process group's id cannot be reused before then.
		var info unix.Siginfo
		for errors.Is(unix.Waitid(unix.P_PID, r.pid, &info, unix.WEXITED|unix.WNOWAIT, nil), unix.EINTR) {
			continue
		}
		j.exits <- r
	}()
	return nil
}

// closeStreams closes the launcher's copies of the pipes and pseudo-terminals that a rank has been given.
func closeStreams(cmd *exec.Cmd) {
	for _, stream := range []any{cmd.Stdin, cmd.Stdout, cmd.Stderr} {
		if file, ok := stream.(*os.File); ok && !slices.Contains([]*os.File{os.Stdin, os.Stdout, os.Stderr}, file) {
			_ = file.Close()
		}
	}
}

// supervise handles exits, signals and timers until no rank is active.
func (j *job) supervise(signals <-chan os.Signal) {
	for elsewhere := j.placement.failures(); len(j.active) > 0; {
		select {
		case err := <-elsewhere:
			j.failOutside(1, fmt.Sprint("the job has failed on another node, or lost it: ", err))
		case <-j.output.broken:
			j.failOutside(statusSignalled+int(unix.SIGPIPE), "")
		case r := <-j.exits:
			j.reap(r)
		case s := <-signals:
			j.forward(s.(syscall.Signal))
		case <-j.stop.begin:
			j.terminate(unix.SIGTERM)
		case <-j.stop.deadline:
			j.output.report(fmt.Sprintf("%s still running %v after the signal to stop (--shutdown-timeout): sending SIGKILL",
				subject(j.active), j.stop.timeout))
			j.kill()
		case <-j.stop.poll:
			j.stopOrphans()
		}
	}
}

// reap collects an exited rank's status, and starts the shutdown if that is the job's first failure.
func (j *job) reap(r *rank) {
	_, _ = syscall.Wait4(r.pid, &r.status, 0, nil)
	if r.exited = true; r.stopped {
		j.stopOrphans()
	} else {
		if r.status != 0 || j.hasFailed() {
			_ = unix.Kill(-r.pid, unix.SIGKILL)
		}
		j.active = slices.DeleteFunc(j.active, func(other *rank) bool { return other == r })
	}
	if r.status == 0 {
		return
	}
	if !j.hasFailed() {
		j.placement.abort()
		if j.stopAfterFailure() && len(j.active) > 0 {
			j.output.report(fmt.Sprintf("rank %d %s: stopping the others", r.number, r.describeExit()))
		}
	}
	j.failed = append(j.failed, r)
}

func (j *job) hasFailed() bool { return j.status != 0 || len(j.failed) > 0 }

// failOutside stops the job for a cause other than a local rank, unless the job has failed already. If the ranks are
// being stopped anyway, their own statuses decide the job's.
func (j *job) failOutside(status int, reason string) {
	if !j.hasFailed() && j.stopAfterFailure() {
		j.status, j.reason = status, reason
		j.placement.abort()
	}
}
