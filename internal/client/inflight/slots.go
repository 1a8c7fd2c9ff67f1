package inflight

import (
	"github.com/commsvc/commsvc/internal/client/operation"
	"github.com/commsvc/commsvc/internal/layout"
	"github.com/commsvc/commsvc/shm"
)

// posted is an operation that has not retired, with its submission. The zero value is none.
type posted struct {
	*operation.Operation
	in *Submission
}

// slots deals out the slots of a mailbox.
type slots struct {
	mailbox *layout.Mailbox
	// owners has an entry for each slot that has ever been used.
	owners []posted
	free   []uint32
}

func (s *slots) inUse() int { return len(s.owners) - len(s.free) }

func (s *slots) hasRoom(count int) bool { return s.inUse()+count <= layout.Slots }

// take gives each operation a slot, or none of them. There must be room.
func (s *slots) take(ops []*operation.Operation) error {
	for s.inUse()+len(ops) > int(s.mailbox.SlotCount()) {
		if err := s.mailbox.GrowSlots(true); err != nil {
			return err
		}
	}
	for _, o := range ops {
		if last := len(s.free) - 1; last >= 0 {
			o.Index, s.free = s.free[last], s.free[:last]
		} else {
			o.Index, s.owners = uint32(len(s.owners)), append(s.owners, posted{})
		}
		o.Slot = s.mailbox.Slot(o.Index)
		o.Slot.Prefetch(shm.PrefetchForWrite)
	}
	for _, f := range [...]*shm.Flag{&ops[0].Slot.Ready, &ops[0].Slot.Done, &ops[0].Slot.Passed} {
		shm.PrefetchForWrite(f.Addr())
	}
	return nil
}

func (s *slots) giveBack(ops []*operation.Operation) {
	for _, o := range ops {
		s.free = append(s.free, o.Index)
	}
}
