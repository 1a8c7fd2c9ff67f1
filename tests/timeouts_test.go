package tests

import (
	"os"
	"strconv"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/internal/client"
	"github.com/commsvc/commsvc/internal/fault"
	"github.com/commsvc/commsvc/internal/scratch"
	"github.com/commsvc/commsvc/streams"
)

// A timeout counts only time in which something waits and its process runs.

// shortTimeout leaves a loaded machine time for the waits that are meant to succeed.
const shortTimeout = 2 * time.Second

// post starts an empty message as a request.
func (r *rank) post(c *client.Comm, s streams.Stream, verb collectives.Verb, peer int) *client.Request {
	w, err := c.Messages(s, signalEnd(verb, peer))
	r.ok(err)
	request := w.Detach()
	r.ok(w.Run())
	return request
}

func TestWhatNothingWaitsForDoesNotTimeOut(t *testing.T) {
	needGPU(t)
	outputs := newSite(t).runRanks(2, func(r *rank) {
		s := r.stream(scratch.CUDAStream)
		c := r.joinWithin("patient", shortTimeout.Seconds())
		var group client.Group
		w, err := c.Collective(barrier, collectives.Arguments{}, blocking)
		r.ok(err)
		r.ok(group.Add(w))
		persistent, err := group.Record(r.process)
		r.ok(err)

		if r.me == 1 {
			r.await("computed")
			for range 4 {
				_, err := r.process.Wait([]*client.Request{r.post(c, blocking, collectives.SendsSynchronously, 0)}, blocking)
				r.ok(err)
			}
			r.ok(persistent.Start(blocking))
			r.ok(persistent.Wait(blocking))
			return
		}
		var requests [4]*client.Request
		for i := range requests {
			requests[i] = r.post(c, blocking, collectives.Receives, 1)
		}
		posted, polled, amongOthers, onStream := requests[0], requests[1], requests[2], requests[3]
		r.ok(persistent.Start(blocking))
		// The wait for this one is enqueued, but its stream is still busy.
		release := r.hold(s)
		_, err = r.process.Wait([]*client.Request{onStream}, s)
		r.ok(err)
		for start := time.Now(); time.Since(start) < 2*shortTimeout; {
			done, _, err := r.process.Test(polled)
			require.False(r, done, "%v", err)
			// Each of these waits is long enough to be timed, and shorter than the timeout.
			own := r.post(c, blocking, collectives.Receives, 0)
			time.AfterFunc(shortTimeout/8, func() { r.post(c, blocking, collectives.Sends, 0) })
			index, _, err := r.process.WaitAny([]*client.Request{amongOthers, own})
			r.ok(err)
			require.Equal(r, 1, index)
		}
		r.signal("computed")
		release()
		_, err = r.process.Wait([]*client.Request{posted, polled, amongOthers}, blocking)
		r.ok(err)
		r.ok(persistent.Wait(blocking))
		r.ok(r.synchronize(s))
	})
	assert.NotContains(t, outputs[0], "timed out")
}

func TestEveryWaitForARequestTimesOut(t *testing.T) {
	needGPU(t)
	newSite(t).runRanks(1, func(r *rank) {
		onStream := func(order scratch.Order) func(*client.Comm, []*client.Request) error {
			return func(_ *client.Comm, requests []*client.Request) error {
				s := r.stream(order)
				if _, err := r.process.Wait(requests, s); err != nil {
					return err
				}
				return r.synchronize(s)
			}
		}
		for _, wait := range []func(*client.Comm, []*client.Request) error{
			onStream(scratch.Blocking), onStream(scratch.HostStream), onStream(scratch.CUDAStream),
			func(_ *client.Comm, requests []*client.Request) error {
				_, _, err := r.process.WaitAny(requests)
				return err
			},
			func(c *client.Comm, _ []*client.Request) error { return c.Synchronize() },
			func(c *client.Comm, _ []*client.Request) error { return c.Free() },
		} {
			c := r.join("alone")
			r.ok(c.SetTimeout(0.1))
			r.fails(wait(c, []*client.Request{r.post(c, blocking, collectives.Receives, 0)}), fault.Timeout, "never called a send")
		}
	})
}

func TestSuspendedJobGoesOn(t *testing.T) {
	if !inRank() {
		t.Parallel()
	}
	// Ctrl-Z stops the ranks, and a scheduler their sidecars too.
	for _, withSidecars := range []bool{false, true} {
		t.Run(strconv.FormatBool(withSidecars), func(t *testing.T) {
			newSite(t, "COMMSVC_NODE_TIMEOUT=3").runRanks(2, func(r *rank) {
				c, s := r.joinWithin("job", shortTimeout.Seconds()), r.stream(scratch.HostStream)
				pid := r.site.dir + "/pid"
				if r.me == 0 {
					// It waits in every way at once: on a stream, in a blocking call, and in a join.
					r.ok(c.Issue(barrier, 0, 0, s))
					joined := make(chan error)
					go func() {
						_, err := r.process.Join("later", r.me, r.n, r.config(shortTimeout.Seconds()))
						joined <- err
					}()
					r.ok(os.WriteFile(pid, []byte(strconv.Itoa(os.Getpid())), 0o600))
					r.signal("waiting")
					r.ok(c.Issue(barrier, 0, 0, blocking))
					r.ok(<-joined)
					r.ok(r.synchronize(s))
					return
				}
				r.await("waiting")
				text, err := os.ReadFile(pid)
				r.ok(err)
				waiter, err := strconv.Atoi(string(text))
				r.ok(err)
				stopped := []int{waiter}
				for rank := 0; rank < r.n && withSidecars; rank++ {
					stopped = append(stopped, r.site.homeOf(rank).sidecarPID())
				}
				time.Sleep(100 * time.Millisecond)
				for _, signal := range []syscall.Signal{syscall.SIGSTOP, syscall.SIGCONT} {
					for _, pid := range stopped {
						r.ok(syscall.Kill(pid, signal))
					}
					if signal == syscall.SIGSTOP {
						time.Sleep(2 * shortTimeout)
					}
				}
				// A clock that has counted the suspension would have run out by now.
				time.Sleep(300 * time.Millisecond)
				r.ok(c.Issue(barrier, 0, 0, blocking))
				r.ok(c.Issue(barrier, 0, 0, blocking))
				_, err = r.process.Join("later", r.me, r.n, r.config(0))
				r.ok(err)
			})
		})
	}
}
