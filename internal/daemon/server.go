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
	"syscall"
	"time"

	"github.com/commsvc/commsvc/internal/wire"
	"github.com/commsvc/commsvc/ipc"
)

// ErrRunning is Listen's error when another sidecar serves the socket.
var ErrRunning = errors.New("another sidecar is serving it")

// Server is a sidecar.
type Server struct {
	log      *slog.Logger
	listener *net.UnixListener
	unlock   func()
	gpus     gpus
	running  sync.WaitGroup

	observatory observatory

	mu            sync.Mutex
	sessions      map[*session]bool
	forming       map[groupName]*formation
	communicators int
	lastNumber    uint64
	idleSince     time.Time
	stopped       bool
}

// Listen claims a socket, in place of one that a dead sidecar has left.
func Listen(path string, log *slog.Logger) (*Server, error) {
	unlock, err := wire.TryLock(path + ".lock")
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
		log: log, listener: listener, unlock: unlock, gpus: gpus{log: log},
		sessions: map[*session]bool{}, forming: map[groupName]*formation{}, idleSince: time.Now(),
	}, nil
}

func bind(path string) (*net.UnixListener, error) {
	if info, err := os.Lstat(path); err == nil {
		if info.Mode().Type() != fs.ModeSocket {
			return nil, errors.New("it exists and is not a socket")
		}
		if !abandoned(path) {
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

func abandoned(path string) bool {
	conn, err := net.Dial(wire.Network, path)
	if err == nil {
		_ = conn.Close()
	}
	return errors.Is(err, syscall.ECONNREFUSED)
}

// Serve runs until ctx ends, or until it has had no client for `idle`, unless that is 0. It removes
// its files before it returns.
func (s *Server) Serve(ctx context.Context, idle time.Duration) {
	accepted := make(chan struct{})
	go func() {
		defer close(accepted)
		s.accept()
	}()
	for ctx.Err() == nil && !s.stopIfIdle(idle) {
		var check <-chan time.Time
		if idle != 0 {
			check = time.After(min(idle/4, time.Second))
		}
		select {
		case <-ctx.Done():
		case <-check:
		}
	}

	s.mu.Lock()
	s.stopped = true
	for session := range s.sessions {
		session.conn.Close()
	}
	s.mu.Unlock()
	_ = s.listener.Close()
	s.unlock()
	<-accepted
	s.running.Wait()
	s.log.Info("stopped")
}

func (s *Server) stopIfIdle(idle time.Duration) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.stopped = idle != 0 && len(s.sessions) == 0 && !s.observatory.tracing() && time.Since(s.idleSince) >= idle
	return s.stopped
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
		if err != nil {
			s.log.Warn("refused a connection", "error", err)
			time.Sleep(10 * time.Millisecond) // it may be out of descriptors
			continue
		}
		s.admit(conn)
	}
}

// admit serves a connection. One that comes too late is closed, and its client starts a new sidecar.
func (s *Server) admit(conn *wire.Conn) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.stopped {
		conn.Close()
		return
	}
	session := newSession(s, conn)
	s.sessions[session] = true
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
