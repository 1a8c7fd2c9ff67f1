package tests

import (
	"testing"
	"time"

	"github.com/commsvc/commsvc/internal/client"
	"github.com/commsvc/commsvc/internal/fault"
	"github.com/commsvc/commsvc/internal/scratch"
	"github.com/commsvc/commsvc/streams"
)

func TestJoinConflicts(t *testing.T) {
	newSite(t).runRanks(2, func(r *rank) {
		_, err := r.process.Join("name", r.me, 2+r.me, client.DefaultConfig())
		r.fails(err, fault.Mismatch, "size", "has 2", "has 3")
		_, err = r.process.Join("name", 0, 2, client.DefaultConfig())
		r.fails(err, fault.Mismatch, "rank 0 has joined twice")
		r.allreduce(r.join("name"), scratch.Host, streams.Blocking{})
	})
}

func TestJoinTimesOut(t *testing.T) {
	newSite(t).runRanks(1, func(r *rank) {
		_, err := r.process.Join("lonely", 1, 6, client.Config{Timeout: 0.2, Device: client.NoDevice})
		r.fails(err, fault.Timeout, `cannot join "lonely"`, "ranks 0, 2-5 did not join")
	})
}

func TestJoinIsAborted(t *testing.T) {
	newSite(t).runRanks(1, func(r *rank) {
		results := make(chan error)
		go func() {
			_, err := r.process.Join("never", 0, 2, client.DefaultConfig())
			results <- err
		}()
		bystander := r.join("bystander")
		for {
			r.process.AbortJoins("")
			select {
			case err := <-results:
				r.fails(err, fault.Aborted)
				r.allreduce(bystander, scratch.Host, streams.Blocking{})
				r.allreduce(r.join("never"), scratch.Host, streams.Blocking{})
				return
			case <-time.After(200 * time.Millisecond):
			}
		}
	})
}
