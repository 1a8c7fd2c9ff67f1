package layout

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/internal/fault"
	"github.com/commsvc/commsvc/internal/wire"
	"github.com/commsvc/commsvc/shm"
)

// If this fails, the layout has changed, and wire.Version must too.
func TestLayoutOfThisVersion(t *testing.T) {
	assert.Equal(t,
		[]int{11, 232, 1024, 117808, 337248256, 336},
		[]int{wire.Version, shm.SizeOf[Description](), shm.SizeOf[Slot](), shm.SizeOf[mailboxHead](), int(MailboxBytes()), shm.SizeOf[CommHeader]()})
}

func TestCallsThatDifferHaveDifferentShapes(t *testing.T) {
	calls := map[Shape]collectives.Call{}
	for _, kind := range append(collectives.Kinds(), collectives.VaryingKinds()...) {
		for _, datatype := range collectives.Datatypes() {
			for _, op := range datatype.Ops() {
				for root := range int32(MostHostRanks) {
					call := collectives.Call{Kind: kind, Type: datatype, Op: op, Root: root}
					if other := ShapeOf(call).Call(); other != call.Essence() {
						t.Fatalf("%+v has the shape of %+v", call, other)
					}
					calls[ShapeOf(call)] = call.Essence()
				}
			}
		}
	}
	assert.Greater(t, len(calls), 1000)
}

func TestSlowRankFindsItsAnswerAfterTheNextIsWithdrawn(t *testing.T) {
	var a Answer
	assert.True(t, a.Give(1))
	assert.False(t, a.Withdraw(1))
	assert.True(t, a.Withdraw(3), "the quick rank has put the second on a stream")
	assert.False(t, a.Withdraw(1))
	assert.True(t, a.Decided(2) && a.Withdraw(2))
	assert.False(t, a.Give(3))

	// The sidecar is between its two stores.
	a.decision.Store(2 * 4)
	assert.False(t, a.Withdraw(4))
	assert.True(t, a.Withdraw(5))
	assert.False(t, a.Withdraw(4))

	assert.True(t, a.Give(6))
	a.Close()
	assert.False(t, a.Withdraw(6) || a.Give(7))
	assert.True(t, a.Withdraw(7))
}

func TestFailureNoteIsCutToFit(t *testing.T) {
	var note FailureNote
	assert.Nil(t, note.Get())
	note.Set(fault.New(fault.Aborted, "x%s", strings.Repeat("é", 1000)))
	assert.Equal(t, "x"+strings.Repeat("é", 509)+`\xc3`, wire.NewFailure(note.Get()).GetText())
	note.Set(fault.New(fault.Timeout, "short"))
	assert.Equal(t, fault.New(fault.Timeout, "short"), note.Get())
}

func TestHostAreaFillsWholeCacheLines(t *testing.T) {
	assert.Equal(t, []int{128, 640, 64, 402816}, []int{shm.SizeOf[StepHeader](), shm.SizeOf[HostRank](), shm.SizeOf[Envelope](), shm.SizeOf[EagerRing]()})
}

func TestLastStepFollowsSwappedHeaders(t *testing.T) {
	for _, ranks := range []int{2, 3} {
		d := HostArea{Ranks: make([]HostRank, ranks)}
		for step := uint64(1); step < 9; step++ {
			for rank := range ranks {
				assert.Equal(t, step-1, d.LastStep(rank))
				d.Header(rank, step).State.Store(step*Phases + Reached)
				assert.Equal(t, step, d.LastStep(rank))
			}
		}
	}
}

func TestRanksAgreeOnRenewal(t *testing.T) {
	var r Reuse
	freeBoth := func() uint64 {
		first, early := r.Free(2)
		full, last := r.Free(2)
		assert.Equal(t, []any{full, false, true}, []any{first, early, last})
		return full
	}
	full := freeBoth()
	assert.True(t, r.Renew(full))
	assert.True(t, r.Renew(full))

	// One rank renews, frees and leaves before the other looks.
	full = freeBoth()
	assert.True(t, r.Renew(full))
	next, _ := r.Free(2)
	assert.False(t, r.Forbid(next))
	assert.True(t, r.Forbid(full))
	assert.True(t, r.Renew(full))
	late, _ := r.Free(2)
	assert.Zero(t, late)
	assert.False(t, r.Renew(next))
}

func TestHostAreaWithManyRingsInUseIsNotCleared(t *testing.T) {
	a := HostArea{Ranks: make([]HostRank, 17)}
	for to := range a.Ranks {
		a.Ranks[to].Senders.Store(1<<17 - 1)
	}
	assert.False(t, a.Clear())
}
