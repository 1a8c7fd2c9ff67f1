// Package daemon is the sidecar: it forms communicators, matches their ranks' calls, and runs them.
//
// Each session and each communicator has its own goroutines, so none waits for another. Nothing
// that a client says or writes is trusted.
package daemon

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"net"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/commsvc/commsvc/internal/fabric"
	"github.com/commsvc/commsvc/internal/wire"
	"github.com/commsvc/commsvc/ipc"
)

// ErrRunning is Listen's error when another sidecar serves the socket.
var ErrRunning = errors.New("another sidecar is serving it")

// Server is a sidecar.
type Server struct {
	// Drain is how long its communicators may go on once Serve's context has ended.
	Drain time.Duration

	path     string
	stalls   stalls
	retired  chan struct{} // closed, under mu, when it has given up the socket
	log      *slog.Logger
	listener *net.UnixListener
	unlock   func()
	gpus     gpus
	running  sync.WaitGroup

	observatory observatory
	dismissed   atomic.Bool

	mu            sync.Mutex
	sessions      map[*session]bool
	forming       map[groupName]*formation
	boardStores   map[string]*boardStore
	communicators int
	lastNumber    uint64
	lastSession   uint64
	idleSince     time.Time
	cause         error // why it has retired, if something is wrong
}

// Listen claims a socket, in place of one that a dead sidecar has left.
func Listen(path string, log *slog.Logger) (*Server, error) {
	fabric.Configure()
	unlock, err := wire.Claim(path)
	if errors.Is(err, wire.ErrLocked) {
		err = ErrRunning
	}
	var listener *net.UnixListener
	if err == nil {
		if listener, err = bind(path); err != nil {
			unlock()
		}
	}
	if err != nil {
		return nil, fmt.Errorf("cannot listen on %s: %w", path, err)
	}
	log.Info("listening", "socket", path, "pid", os.Getpid())
	return &Server{
		Drain: DefaultDrain, path: path, retired: make(chan struct{}),
		log: log, listener: listener, unlock: unlock, gpus: gpus{log: log},
		sessions: map[*session]bool{}, forming: map[groupName]*formation{}, boardStores: map[string]*boardStore{}, idleSince: time.Now(),
	}, nil
}

func bind(path string) (*net.UnixListener, error) {
	if info, err := os.Lstat(path); err == nil {
		if info.Mode().Type() != fs.ModeSocket {
			return nil, errors.New("it exists and is not a socket")
		}
		if !wire.Abandoned(path) {
			return nil, errors.New("another program is listening there")
		}
		if err := os.Remove(path); err != nil {
			return nil, err
		}
	}
	listener, err := net.ListenUnix(wire.Network, &net.UnixAddr{Name: path, Net: wire.Network})
	if err == nil {
		// Each connection's credentials are checked as well, so the moment before this is safe.
		_ = os.Chmod(path, 0o600)
	}
	return listener, err
}

// Serve takes clients until ctx ends, until it has had none for `idle`, unless that is 0, or until a GPU
// fails it, which is its error. It then removes its files, and returns when it has drained.
func (s *Server) Serve(ctx context.Context, idle time.Duration) error {
	accepted := make(chan struct{})
	go func() {
		defer close(accepted)
		s.accept()
	}()
	for ctx.Err() == nil && !s.isRetired() && !s.isIdle(idle) {
		var check <-chan time.Time
		if idle != 0 {
			check = time.After(min(idle/4, time.Second))
		}
		select {
		case <-ctx.Done():
		case <-s.retired:
		case <-check:
		}
	}
	s.retire(nil)
	<-accepted
	s.drain(ctx)
	s.dismiss()
	s.log.Info("stopped")
	return s.cause
}

func (s *Server) isIdle(idle time.Duration) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return idle != 0 && len(s.sessions) == 0 && !s.observatory.tracing() && time.Since(s.idleSince) >= idle
}

func (s *Server) accept() {
	for {
		socket, err := s.listener.AcceptUnix()
		if errors.Is(err, net.ErrClosed) {
			return
		}
		var conn *wire.Conn
		if err == nil {
			conn, err = wire.NewConn(socket)
		}
		if err == nil {
			s.admit(conn)
		} else if s.log.Warn("refused a connection", "error", err); !errors.Is(err, wire.ErrOtherUser) {
			time.Sleep(10 * time.Millisecond) // it may be out of descriptors
		}
	}
}

// admit serves a connection. One that comes too late is closed, and its client starts a new sidecar.
func (s *Server) admit(conn *wire.Conn) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.isRetired() {
		conn.Close()
		return
	}
	session := newSession(s, conn)
	s.lastSession++
	session.number, s.sessions[session] = s.lastSession, true
	s.running.Go(func() {
		session.serve()
		s.mu.Lock()
		defer s.mu.Unlock()
		delete(s.sessions, session)
		s.idleSince = time.Now()
	})
}

func (s *Server) status() *wire.Status {
	s.mu.Lock()
	defer s.mu.Unlock()
	return &wire.Status{
		Sessions: uint32(len(s.sessions)), Communicators: uint32(s.communicators),
		ImportedBytes: ipc.ImportedBytes(), Gpus: s.gpus.opened(),
	}
}
