// Package planner is the sidecar's side of the device path: it offers operations to the ranks' own kernels, and has the
// ranks map each other's memory for that. Package worklist describes the protocol.
//
// A Node and its Processes have their own locks. A Planner, its Lists and its Offers belong to one communicator's goroutine.
package planner

import (
	"slices"

	"github.com/commsvc/commsvc/internal/devicepath/worklist"
	"github.com/commsvc/commsvc/internal/engine"
)

const (
	// mostMoved is the traffic from which the sidecar runs an operation itself. Its turn then hardly counts, and it cuts
	// the work into launches between which other kernels get in.
	mostMoved = 8 << 30
	// mostUnsliced is the traffic up to which one end may run a whole collective across GPUs.
	mostUnsliced = 1 << 20
)

// Planner makes one communicator's offers.
type Planner struct {
	// Executor knows the plans, and the links between the GPUs.
	Executor *engine.Executor

	// several says that some operation has had ends on different GPUs.
	several bool
	changed []*List

	// These only save allocations.
	codes     []engine.Code
	addresses []addresses
	words     []uint64
}

// End is one rank's part in an operation.
type End struct {
	List *List
	// Operation is its position in its submission.
	Operation int
	// By side, these are the memory of its buffers or nil, and the sidecar's address for the start of that.
	Memory [2]*Memory
	Starts [2]uintptr
}

// addresses says how one end's kernel reaches another end.
type addresses struct {
	table  uintptr
	shifts [2]uintptr
}

// ShouldStay reports whether the next kernels of a list's rank had better wait for their peers, and run slices.
func (p *Planner) ShouldStay(l *List) bool {
	return p.Executor.SliceByRank || p.several && l.table.runsAtOnce()
}

// Decline notes that an operation of a submission, which may have no list, will not be offered.
func (p *Planner) Decline(l *List) {
	if l.Exists() {
		l.undecided--
		p.change(l)
	}
}

func (p *Planner) change(l *List) {
	if !l.changed {
		l.changed, p.changed = true, append(p.changed, l)
	}
}

// Publish shows the kernels what has been offered. Then it acknowledges a submission that has just been admitted, unless
// that is nil. In this order, the kernel that comes last finds that the others have the entries too.
func (p *Planner) Publish(admitted *List) {
	for _, l := range p.changed {
		if l != admitted && l.Exists() {
			l.publish()
		}
	}
	if p.changed = p.changed[:0]; admitted != nil && admitted.Exists() {
		admitted.publish()
	}
}

// Offer adds a job to the lists of its ends, which are indexed as the job's buffers are, and reports whether it could.
// Either way the operation is then decided.
func (p *Planner) Offer(o *Offer, job *engine.Job, ends []End) bool {
	offered := p.offer(o, job, ends)
	for i := range ends {
		p.Decline(ends[i].List)
	}
	return offered
}

func (p *Planner) offer(o *Offer, job *engine.Job, ends []End) bool {
	// A rank that fails closes its own lists before it looks for its peers'. So it finds every list that gets this entry.
	if slices.ContainsFunc(ends, func(e End) bool { return !e.List.Exists() || e.List.shared.Closed() }) {
		return false
	}
	remote, reaches, atomics := p.survey(ends)
	sliced := (remote || p.Executor.SliceByRank) && ends[0].List != ends[len(ends)-1].List &&
		!slices.ContainsFunc(ends, func(e End) bool { return !e.List.stays })
	if !reaches || !sliced && !atomics || !p.locate(ends) {
		return false
	}
	moved := p.encode(job, len(ends), sliced)
	if moved > mostMoved || remote && !sliced && len(ends) > 2 && moved > mostUnsliced {
		return false
	}
	for i := range ends {
		if l := ends[i].List; l.length+worklist.EntryWords(len(ends), len(p.codeOf(i).Words)) > len(l.shared.Words) {
			return false
		}
	}
	*o = Offer{sliced: sliced, entries: o.entries[:0]}
	for i := range ends {
		// A message from a rank to itself may have both ends in one list.
		if l := ends[i].List; i == 0 || l != ends[0].List {
			o.entries = append(o.entries, entry{l, l.length})
			if p.write(i, ends, sliced); remote {
				l.flags |= worklist.Remote
			}
		}
	}
	return true
}

// survey looks at the links between the ends' GPUs.
func (p *Planner) survey(ends []End) (remote, reaches, atomics bool) {
	first := ends[0].List.table.device.gpu
	if !slices.ContainsFunc(ends, func(e End) bool { return e.List.table.device.gpu != first }) {
		return false, true, true
	}
	reaches, atomics = true, true
	for i := range ends {
		for j := range i {
			if a, b := ends[i].List.table.device.gpu, ends[j].List.table.device.gpu; a != b {
				reaches = reaches && p.Executor.Peers(a.context, b.context)
				atomics = atomics && p.Executor.Atomics(a.context, b.context)
			}
		}
	}
	p.several = p.several || reaches
	return true, reaches, atomics
}

// locate finds how each end's kernel reaches every end, and reports whether all can. It asks for the mappings that are
// missing, so that a later operation on these buffers finds them.
func (p *Planner) locate(ends []End) bool {
	// A buffer that is used only once is not worth mapping, nor the wait that unmapping costs a peer.
	again := true
	for i := range ends {
		for side, m := range ends[i].Memory {
			if m != nil && m.uses.Load() < 2 && (side == 0 || m != ends[i].Memory[0]) && m.uses.Add(1) < 2 {
				again = false
			}
		}
	}
	all := true
	p.addresses = p.addresses[:0]
	for i := range ends {
		t := ends[i].List.table
		for j := range ends {
			other := &ends[j]
			find := func(m *Memory, ask bool) uintptr {
				if other.List.table == t {
					return m.address
				}
				return m.addressIn(t, ask)
			}
			found := addresses{table: find(&other.List.table.device, true)}
			all = all && found.table != 0
			for side, m := range other.Memory {
				if m != nil {
					address := find(m, again)
					all, found.shifts[side] = all && address != 0, address-other.Starts[side]
				}
			}
			p.addresses = append(p.addresses, found)
		}
	}
	return all
}

// encode makes one code for all ends, or one for each end's slice, and returns the bytes that they move.
func (p *Planner) encode(job *engine.Job, ends int, sliced bool) (moved uint64) {
	count := 1
	if sliced {
		count = ends
	}
	p.codes = slices.Grow(p.codes[:0], count)[:count]
	for i := range p.codes {
		if sliced {
			job.Part = engine.Part{Rank: i, Of: ends}
		}
		p.Executor.Encode(job, &p.codes[i])
		moved += p.codes[i].Moved
	}
	return moved
}

func (p *Planner) codeOf(end int) *engine.Code { return &p.codes[min(end, len(p.codes)-1)] }

// write appends the entry of one end.
func (p *Planner) write(own int, ends []End, sliced bool) {
	l, code, found := ends[own].List, p.codeOf(own), p.addresses[own*len(ends):]
	head := worklist.Entry{
		Words: worklist.EntryWords(len(ends), len(code.Words)), Ends: len(ends), OwnEnd: own,
		Sliced: sliced, Ordered: code.Ordered, Format: code.Format, Op: code.Op, Factors: code.Factors,
	}
	words := head.Append(p.words[:0])
	for i := range ends {
		words = worklist.AppendEnd(words, found[i].table, ends[i].List.unit, ends[i].Operation, ends[i].List.ticket)
	}
	p.words = append(words, code.Words...)
	for _, r := range code.Relocations {
		p.words[len(words)+int(r.Word)] += uint64(found[r.Rank].shifts[r.Side])
	}
	l.shared.Write(l.length, p.words)
	l.entries, l.length = append(l.entries, uint16(l.length)), l.length+len(p.words)
}
