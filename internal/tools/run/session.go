package run

import (
	"errors"
	"os"
	"syscall"

	"golang.org/x/sys/unix"
)

// rankAttributes says how ranks are started.
//
// Each leads a process group, so that the launcher can find the processes that a rank has started, and so that a terminal's
// signals reach the rank only once, through the launcher. None has a controlling terminal, which would stop a rank that reads it.
//
// A session for each rank gives both. But Linux can schedule each session as a group (see autogroup in sched(7)), and a yield
// hardly passes a core from one group to another. So the ranks stay in the launcher's session if that can leave its terminal.
func rankAttributes() *syscall.SysProcAttr {
	left := leaveTerminal()
	return &syscall.SysProcAttr{Setpgid: left, Setsid: !left, Pdeathsig: unix.SIGKILL}
}

// leaveTerminal reports whether the process is now without a controlling terminal. It keeps its descriptors, and its process
// group still gets the terminal's signals. A session's leader cannot leave, since that would hang up the whole session.
func leaveTerminal() bool {
	terminal, err := unix.Open("/dev/tty", unix.O_RDONLY|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
	if err != nil {
		return errors.Is(err, unix.ENXIO)
	}
	defer func() { _ = unix.Close(terminal) }()
	leader, err := unix.Getsid(0)
	return err == nil && leader != os.Getpid() && unix.IoctlSetInt(terminal, unix.TIOCNOTTY, 0) == nil
}
