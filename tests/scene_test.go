package tests

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"os"
	"reflect"
	"runtime"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/internal/client"
	"github.com/commsvc/commsvc/internal/scratch"
	"github.com/commsvc/commsvc/streams"
)

// scene is one rank's view of a subtest that shares its processes with others, since on a real GPU
// each process costs a context. It has a communicator and events of its own.
//
// Filling or reading a device buffer takes a hardware queue, which a waiting stream may hold up. So
// a scene makes its buffers before its calls, and reads them when no stream waits.
type scene struct {
	*rank
	path
	c *client.Comm
	// The two streams have different hardware queues.
	s, second streams.Stream
	peer      int // the next rank
}

// act is the body of a scene.
type act func(*scene)

func (a act) name() string {
	full := runtime.FuncForPC(reflect.ValueOf(a).Pointer()).Name()
	return full[strings.LastIndexByte(full, '.')+1:]
}

// play runs each act on each path, in n ranks.
func play(t *testing.T, paths []path, n int, acts ...act) {
	if !inRank() {
		t.Parallel()
	}
	for name, onHost := range map[string]bool{"host": true, "GPU": false} {
		some := slices.DeleteFunc(slices.Clone(paths), func(p path) bool { return slices.Contains(hostPaths, p) != onHost })
		if len(some) == 0 {
			continue
		}
		t.Run(name, func(t *testing.T) {
			if !onHost {
				needGPU(t)
			}
			newSite(t).runRanks(n, func(r *rank) {
				if !onHost {
					r.gpu()
				}
				for _, p := range some {
					r.perform(p, acts...)
				}
			})
		})
	}
}

// perform runs each act as a subtest. The rank must have opened its GPU, if the acts need one.
func (r *rank) perform(p path, acts ...act) {
	s, second := r.stream(p.order), r.stream(p.order)
	for _, a := range acts {
		passed := r.Run(fmt.Sprintf("%s_%s_memory_%s_stream", a.name(), p.memory, p.order), func(t *testing.T) {
			own := *r
			own.T = t
			v := &scene{rank: &own, path: p, c: own.join("scene"), s: s, second: second, peer: (r.me + 1) % r.n}
			if a(v); v.c != nil {
				v.leave()
			}
			v.meet("the end")
		})
		if !passed {
			r.signal(givenUp)
			r.FailNow()
		}
	}
}

func (v *scene) leave() {
	v.Helper()
	v.ok(v.c.Free())
	v.c = nil
}

// on returns the same scene with another stream.
func (v *scene) on(s streams.Stream) *scene {
	other := *v
	other.s = s
	return &other
}

// in returns the same scene with another communicator.
func (v *scene) in(c *client.Comm) *scene {
	other := *v
	other.c = c
	return &other
}

// by returns the same scene with another path.
func (v *scene) by(p path) *scene {
	other := v.on(v.stream(p.order))
	other.path = p
	return other
}

func (v *scene) event(name string) string { return strings.ReplaceAll(v.Name(), "/", " ") + " " + name }
func (v *scene) signal(name string)       { v.rank.signal(v.event(name)) }

// givenUp is the event that ends the other ranks' waits when a scene has failed.
const givenUp = "given up"

func (v *scene) await(name string) {
	happened := func(event string) bool {
		_, err := os.Stat(v.site.dir + "/event " + event)
		return err == nil
	}
	eventually(v.T, name, func() bool {
		require.False(v, happened(givenUp), "another rank has failed")
		return happened(v.event(name))
	})
}

func (v *scene) meet(place string) {
	v.signal(fmt.Sprint(place, " ", v.me))
	for other := range v.n {
		v.await(fmt.Sprint(place, " ", other))
	}
}

// noise returns bytes that follow from the seed alone, so a longer result starts with a shorter one.
func noise(seed, length int) []byte {
	data := make([]byte, length)
	_, _ = rand.NewChaCha8([32]byte{byte(seed), byte(seed >> 8), byte(seed >> 16)}).Read(data)
	return data
}

func unwritten(length int) []byte { return bytes.Repeat([]byte{0xee}, length) }

// parcel is a buffer between guard bytes, at an odd address.
type parcel struct {
	v      *scene
	buffer *scratch.Buffer
	length int
}

const parcelGuard = 67

func guarded(data []byte, length int) []byte {
	all := unwritten(length + 2*parcelGuard)
	copy(all[parcelGuard:], data)
	return all
}

func (v *scene) parcel(data []byte, length int) parcel {
	p := parcel{v, v.alloc(v.memory, guarded(data, length)), length}
	v.Cleanup(func() {
		// After a failure a stream may still wait, and the driver would block the free.
		if !v.Failed() {
			v.ok(p.buffer.Free())
		}
	})
	return p
}

// letter returns a buffer of noise, and room an unwritten one.
func (v *scene) letter(seed, length int) parcel { return v.parcel(noise(seed, length), length) }
func (v *scene) room(length int) parcel         { return v.parcel(nil, length) }

func (p parcel) addr() uintptr { return p.buffer.Addr + parcelGuard }

// holds checks that the buffer starts with the data, and that nothing else has been written.
func (p parcel) holds(data []byte) {
	p.v.Helper()
	p.v.same(guarded(data, p.length), p.v.read(p.buffer, p.length+2*parcelGuard), "the buffer and its guards")
}

func (p parcel) end(verb collectives.Verb, peer, tag int) client.End {
	return client.End{Verb: verb, Peer: int32(peer), Tag: int32(tag), Addr: p.addr(), Count: uint64(p.length), Type: collectives.Byte.Type()}
}

func (p parcel) to(peer, tag int) client.End { return p.end(collectives.Sends, peer, tag) }
func (p parcel) syncTo(peer, tag int) client.End {
	return p.end(collectives.SendsSynchronously, peer, tag)
}
func (p parcel) from(peer, tag int) client.End { return p.end(collectives.Receives, peer, tag) }

func (v *scene) work(ends ...client.End) *client.Work {
	v.Helper()
	w, err := v.c.Messages(v.s, ends...)
	v.ok(err)
	return w
}

// call makes a plain call.
func (v *scene) call(ends ...client.End) {
	v.Helper()
	v.ok(v.work(ends...).Run())
}

// settle waits for the stream after a call with this result, and returns the error of either.
func (v *scene) settle(err error) error {
	if later := v.synchronize(v.s); err == nil {
		return later
	}
	return err
}

// finish makes a plain call and waits for it.
func (v *scene) finish(ends ...client.End) error { return v.settle(v.work(ends...).Run()) }

// start makes an `i` call.
func (v *scene) start(ends ...client.End) *client.Request {
	v.Helper()
	return v.detach(v.work(ends...))
}

func (v *scene) detach(w *client.Work) *client.Request {
	v.Helper()
	request := w.Detach()
	v.ok(w.Run())
	return request
}

// complete blocks for requests.
func (v *scene) complete(requests ...*client.Request) ([]client.Status, error) {
	return v.process.Wait(requests, streams.Blocking{})
}

func (v *scene) wait(requests ...*client.Request) []client.Status {
	v.Helper()
	statuses, err := v.complete(requests...)
	v.ok(err)
	return statuses
}

// waitOnStream makes the scene's stream wait for requests.
func (v *scene) waitOnStream(requests ...*client.Request) error {
	_, err := v.process.Wait(requests, v.s)
	return err
}

func lookFor(verb collectives.Verb, source, tag int) client.End {
	return client.End{Verb: verb, Peer: int32(source), Tag: int32(tag), Type: collectives.Byte.Type()}
}

// look makes a probe or a peek.
func (v *scene) look(verb collectives.Verb, source, tag int) (status client.Status) {
	w := v.on(streams.Blocking{}).work(lookFor(verb, source, tag))
	w.OnStatus = func(s client.Status) { status = s }
	if err := w.Run(); status.Err == nil {
		status.Err = err
	}
	return status
}

func (v *scene) together(works ...*client.Work) error {
	var group client.Group
	for _, w := range works {
		v.ok(group.Add(w))
	}
	return group.End()
}

// received returns the status of a receive or a probe of bytes.
func received(source, tag, length int) client.Status {
	return client.Status{Source: source, Tag: tag, Type: collectives.Byte, Count: uint64(length), Bytes: uint64(length)}
}

// The lengths at which a message needs its receiver, and is staged in two pieces.
const (
	notEager  = collectives.EagerBytes + 1
	twoPieces = collectives.PieceBytes + 1001
)

const anySource, anyTag = collectives.AnySource, collectives.AnyTag
