package hostpath

import (
	"fmt"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/commsvc/commsvc/internal/fault"
	"github.com/commsvc/commsvc/internal/layout"
	"github.com/commsvc/commsvc/shm"
)

// world is a communicator whose ranks are goroutines. It has no sidecar.
type world struct {
	t       testing.TB
	segment *layout.CommSegment
	ranks   []*rank
	sidecar *sidecar
	// overdue makes every rank's timeout pass.
	overdue atomic.Bool

	mu      sync.Mutex
	store   shm.Store
	regions []shm.Extent // region i+1
	mapped  []*shm.Segment
}

// rank is the Owner of its Path.
type rank struct {
	Path
	world   *world
	numbers Sequences
	calls   layout.FlightRecorder
	timeout time.Duration
	// onTick, if it is set, is the rank's interrupt check.
	onTick func()
	// mapError, if it is set, is what any attempt to map a peer's memory returns.
	mapError error
}

func newWorld(t testing.TB, size int) *world {
	w := &world{t: t}
	shape := layout.CommShape{Ranks: size, HostArea: true}
	var err error
	w.segment, err = shape.Map(w.store.Take(shape.Bytes()))
	require.NoError(t, err)
	t.Cleanup(w.segment.Close)
	w.sidecar = newSidecar(&w.segment.Host)
	for i := range size {
		r := &rank{world: w, timeout: time.Minute}
		r.Open(Config{Owner: r, Rank: i, Segment: w.segment, Recorder: &r.calls, Sequences: &r.numbers, Pace: shm.Crowded, SharesProcess: true})
		r.patience = time.Minute // so that a busy machine sends nothing to the sidecar
		t.Cleanup(func() { r.Close(); r.Unmap() })
		w.ranks = append(w.ranks, r)
	}
	return w
}

// run calls f for every rank at once.
func (w *world) run(f func(r *rank)) {
	var all sync.WaitGroup
	for _, r := range w.ranks {
		all.Go(func() { f(r) })
	}
	all.Wait()
}

// otherToken is what the ranks show after separate.
var otherToken = []uint64{token[0] + 1}

// separate makes the ranks take each other for other processes. Unless it `attaches`, their PIDs seem to name yet another
// process, as across PID namespaces.
func (w *world) separate(attaches bool) {
	for _, r := range w.ranks {
		if r.self.Process.Token = otherToken[0]; attaches {
			r.self.Process.TokenAddr = uint64(shm.AddressOf(otherToken))
		}
	}
}

// alloc returns memory that peers can map, as commsvc_alloc does.
func (w *world) alloc(bytes int) []byte {
	w.mu.Lock()
	defer w.mu.Unlock()
	extent, err := w.store.Take(uint64(bytes + 1))
	require.NoError(w.t, err)
	segment, err := extent.Map(0, uint64(bytes+1))
	require.NoError(w.t, err)
	w.regions, w.mapped = append(w.regions, extent), append(w.mapped, segment)
	w.t.Cleanup(func() { segment.Close(); extent.Close() })
	return segment.Bytes()[:bytes]
}

func (r *rank) Timeout() time.Duration {
	if r.world.overdue.Load() {
		return time.Nanosecond
	}
	return r.timeout
}

func (r *rank) CheckInterrupt() {
	if r.onTick != nil {
		r.onTick()
	}
}

func (r *rank) Fail(cause *fault.Error)     { r.Stop(cause) }
func (r *rank) Report(label string) error   { return fmt.Errorf("%s: %w", label, r.failure.Load()) }
func (r *rank) Await(*Request) error        { return nil }
func (r *rank) Strike(string)               {}
func (r *rank) RingSidecar()                { r.world.sidecar.drain() }
func (r *rank) OnHost(uintptr, uint64) bool { return true }
func (r *rank) Frees() uint64               { return 0 }

func (r *rank) HandOver(request *Request) bool {
	if c := request.Collective; c != nil {
		r.Posted(&layout.Description{Call: c.Call, Sequence: request.Sequence, IsRun: c.IsRun})
		return true
	}
	request.Submission = r.world.sidecar.post(r, &request.End)
	return true
}

func (r *rank) Share(addr uintptr, _ uint64) (layout.PeerBuffer, bool) {
	r.world.mu.Lock()
	defer r.world.mu.Unlock()
	for i, segment := range r.world.mapped {
		if offset := uint64(addr - segment.Addr()); offset < uint64(len(segment.Bytes())) {
			return layout.PeerBuffer{Region: uint32(i + 1), Offset: offset}, true
		}
	}
	return layout.PeerBuffer{}, false
}

func (r *rank) Map(_ int, region uint32) (*shm.Segment, error) {
	if r.mapError != nil {
		return nil, r.mapError
	}
	r.world.mu.Lock()
	defer r.world.mu.Unlock()
	return r.world.regions[region-1].Map(0, uint64(len(r.world.mapped[region-1].Bytes())))
}

// pattern returns bytes that differ with the seed and along their length.
func pattern(bytes, seed int) []byte {
	data := make([]byte, bytes)
	for i := range data {
		data[i] = byte(i + i>>8*3 + i>>16 + seed*31 + 1)
	}
	return data
}
