package wire

import (
	"errors"
	"fmt"
	"net"
	"os"

	"golang.org/x/sys/unix"
)

// Peer is the process at the far end of a connection.
type Peer struct {
	// PID is 0 for a process that this one's namespace cannot see.
	PID    int
	pidfd  *os.File // nil where the kernel gives none
	exited chan struct{}
}

// watchPeer checks who is at the far end of socket, and calls onExit if it sees that process exit.
func watchPeer(socket *net.UnixConn, onExit func()) (*Peer, error) {
	raw, err := socket.SyscallConn()
	if err != nil {
		return nil, err
	}
	var credentials *unix.Ucred
	var pidfd int
	var pidfdErr error
	controlErr := raw.Control(func(fd uintptr) {
		credentials, err = unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED)
		if err == nil && int(credentials.Uid) != os.Geteuid() {
			err = fmt.Errorf("%w (uid %d)", ErrOtherUser, credentials.Uid)
		}
		if err != nil {
			return
		}
		if pidfd, pidfdErr = unix.GetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_PEERPIDFD); pidfdErr != nil {
			pidfd, pidfdErr = unix.PidfdOpen(int(credentials.Pid), 0)
		}
	})
	if err := errors.Join(controlErr, err); err != nil {
		return nil, err
	}
	p := &Peer{PID: int(credentials.Pid)}
	if pidfdErr == nil {
		_ = unix.SetNonblock(pidfd, true)
		p.pidfd, p.exited = os.NewFile(uintptr(pidfd), "pidfd"), make(chan struct{})
		go p.watch(onExit)
	}
	return p, nil
}

func (p *Peer) watch(onExit func()) {
	raw, err := p.pidfd.SyscallConn()
	if err == nil {
		err = raw.Read(func(fd uintptr) bool {
			for {
				n, err := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, 0)
				if !errors.Is(err, unix.EINTR) {
					return n > 0
				}
			}
		})
	}
	if err == nil {
		close(p.exited)
		onExit()
	}
}

func (p *Peer) stopWatching() {
	if p.pidfd != nil {
		_ = p.pidfd.Close()
	}
}

// Exited is closed once every thread of the peer has ended and its files, the GPU's among them, are
// closed. It is nil where the kernel cannot tell.
func (p *Peer) Exited() <-chan struct{} { return p.exited }

// Kill ends the peer with SIGKILL.
func (p *Peer) Kill() error { return p.Signal(unix.SIGKILL) }

// RetireSignal makes a detached sidecar give up its socket, and serve its communicators to their end.
const RetireSignal = unix.SIGUSR1

// Signal sends the peer a signal.
func (p *Peer) Signal(signal unix.Signal) error {
	if p.pidfd == nil {
		if p.PID == 0 {
			return errors.New("it is in another PID namespace")
		}
		return unix.Kill(p.PID, signal)
	}
	raw, err := p.pidfd.SyscallConn()
	if err != nil {
		return err
	}
	controlErr := raw.Control(func(fd uintptr) { err = unix.PidfdSendSignal(int(fd), signal, nil, 0) })
	return errors.Join(controlErr, err)
}
