package run

import (
	"bytes"
	"errors"
	"os"
	"os/exec"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

const (
	longestLine = 64 << 10
	// An unfinished line, such as a prompt or a progress bar, is passed on after this pause.
	partialLineTime = 200 * time.Millisecond
)

// output forwards what the ranks print, in whole lines, so that their lines do not mix. A terminal
// is given to the ranks as it is: programs then write it a line at a time, and can draw on it.
type output struct {
	writing    sync.Mutex
	forwarders sync.WaitGroup
	finished   atomic.Bool
}

// attach sets cmd's output. Call `started` after cmd.Start.
func (o *output) attach(cmd *exec.Cmd) (started func(), err error) {
	var ends []*os.File
	route := func(to *os.File) *os.File {
		if _, notTerminal := unix.IoctlGetTermios(int(to.Fd()), unix.TCGETS); notTerminal == nil {
			return to
		}
		from, end, pipeErr := os.Pipe()
		if err = errors.Join(err, pipeErr); pipeErr == nil {
			ends = append(ends, end)
			o.forwarders.Go(func() { o.forward(to, from) })
		}
		return end
	}
	cmd.Stdout, cmd.Stderr = route(os.Stdout), route(os.Stderr)
	return func() {
		for _, end := range ends {
			_ = end.Close()
		}
	}, err
}

func (o *output) forward(to, from *os.File) {
	defer func() { _ = from.Close() }()
	buffer, held := make([]byte, longestLine), 0
	// owed is what remains to be read once the ranks have exited: what the pipe held at that time.
	// Anything later is from a process that they left running, which must not keep the launcher.
	for owed := -1; owed != 0; {
		if owed < 0 && o.finished.Load() {
			owed = unread(from)
			continue
		}
		_ = from.SetReadDeadline(time.Now().Add(partialLineTime))
		n, err := from.Read(buffer[held:])
		if err != nil && !errors.Is(err, os.ErrDeadlineExceeded) {
			break
		}
		if held += n; owed > 0 {
			owed = max(owed-n, 0)
		}
		cut := bytes.LastIndexByte(buffer[:held], '\n') + 1
		if err != nil || cut == 0 && held == len(buffer) {
			cut = held
		}
		o.write(to, buffer[:cut])
		held = copy(buffer, buffer[cut:held])
	}
	o.write(to, buffer[:held])
}

func unread(pipe *os.File) (n int) {
	if raw, err := pipe.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { n, _ = unix.IoctlGetInt(int(fd), unix.TIOCINQ) })
	}
	return n
}

func (o *output) write(to *os.File, text []byte) {
	if len(text) > 0 {
		o.writing.Lock()
		defer o.writing.Unlock()
		_, _ = to.Write(text)
	}
}

// finish returns when all that the ranks wrote has been forwarded. They must have exited.
func (o *output) finish() {
	o.finished.Store(true)
	o.forwarders.Wait()
}
