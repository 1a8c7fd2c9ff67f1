package daemon

import (
	"encoding/json"
	"io"
	"net"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/commsvc/commsvc/internal/fault"
	"github.com/commsvc/commsvc/internal/observe"
	"github.com/commsvc/commsvc/internal/wire"
)

const (
	mostWatchers = 32
	// A watcher that takes nothing for this long is dropped.
	watcherLimit = 10 * time.Second
	// Reports interrupt every communicator, so one watcher gets no more than one in this time.
	reportEvery = 10 * time.Millisecond
	sampleEvery = 2 * time.Millisecond
)

// watchers are the far ends of the observe.Streams. They are not clients: they do not change how ranks
// wait, and only a trace keeps the sidecar from leaving.
type watchers struct {
	guard     sync.Mutex
	sockets   map[*net.UnixConn]bool
	dismissed bool
	serving   sync.WaitGroup
}

// observe answers an Observe request.
func (s *session) observe(request uint64, trace bool) *fault.Error {
	s.watches.Store(true)
	o := &s.server.observatory
	o.guard.Lock()
	defer o.guard.Unlock()
	switch {
	case o.dismissed:
		return fault.New(fault.Sidecar, "the sidecar is stopping")
	case len(o.sockets) >= mostWatchers:
		return fault.New(fault.System, "the sidecar has %d watchers already: close one", mostWatchers)
	case trace && o.tracing():
		return fault.New(fault.System, "another trace of this sidecar is running")
	}
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	var socket *net.UnixConn
	if err == nil {
		defer wire.CloseFD(pair[1])
		socket, err = observe.Socket(pair[0])
	}
	if err != nil {
		return fault.New(fault.System, "the sidecar cannot take a watcher: %v", err)
	}

	serve := s.server.serveReports
	if trace {
		o.tracer.Store(&tracer{start: moment(time.Since(started))})
		o.sample()
		serve = o.serveTrace
	}
	if o.sockets == nil {
		o.sockets = map[*net.UnixConn]bool{}
	}
	o.sockets[socket] = true
	o.serving.Go(func() {
		serve(socket)
		o.guard.Lock()
		defer o.guard.Unlock()
		delete(o.sockets, socket)
		_ = socket.Close()
	})
	s.send(&wire.Reply{Id: request}, pair[1])
	return nil
}

func (o *observatory) tracing() bool { return o.tracer.Load() != nil }

func tell(socket *net.UnixConn, value any) error {
	_ = socket.SetWriteDeadline(time.Now().Add(watcherLimit))
	return json.NewEncoder(socket).Encode(value)
}

func (s *Server) serveReports(socket *net.UnixConn) {
	for request := []byte{0}; ; time.Sleep(reportEvery) {
		if _, err := socket.Read(request); err != nil || tell(socket, s.report(true)) != nil {
			return
		}
	}
}

func (o *observatory) sample() {
	t := o.tracer.Load()
	watches, _ := o.current()
	for _, w := range watches {
		w.mu.Lock()
		t.sampleLocked(w)
		w.mu.Unlock()
	}
}

func (o *observatory) serveTrace(socket *net.UnixConn) {
	t := o.tracer.Load()
	var batch observe.Batch
	// The read ends at its deadline for as long as the watcher wants more.
	for wanted := true; wanted; {
		_ = socket.SetReadDeadline(time.Now().Add(sampleEvery))
		_, err := io.ReadFull(socket, []byte{0})
		wanted = wire.IsTimeout(err)
		o.sample()
		if batch = t.take(batch); len(batch.Events) > 0 && tell(socket, batch) != nil {
			o.tracer.Store(nil)
			return
		}
	}
	t.ending.Store(true)
	watches, _ := o.current()
	updateAll(watches, false)
	o.tracer.Store(nil)
	_ = tell(socket, t.take(batch))
}

// DismissWatchers follows Serve. It gives a trace a moment to take its last events.
func (s *Server) DismissWatchers() {
	o := &s.observatory
	each := func(end func(*net.UnixConn) error) {
		o.guard.Lock()
		defer o.guard.Unlock()
		o.dismissed = true
		for socket := range o.sockets {
			_ = end(socket)
		}
	}
	each((*net.UnixConn).CloseRead)
	defer time.AfterFunc(time.Second, func() { each((*net.UnixConn).Close) }).Stop()
	o.serving.Wait()
}
