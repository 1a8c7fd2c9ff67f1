package faults

import (
	"cmp"
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/internal/client"
	"github.com/commsvc/commsvc/internal/fault"
	"github.com/commsvc/commsvc/internal/reference"
	"github.com/commsvc/commsvc/internal/scratch"
	"github.com/commsvc/commsvc/streams"
	"github.com/commsvc/commsvc/tests/harness"
)

// instruction is what TestChaos tells a worker, on its standard input.
type instruction struct {
	Do         string
	Name       string
	Seed       uint64
	Rank, Path int
}

// workerReport is a worker's answer, on a line of its standard output.
type workerReport struct {
	Code      fault.Code
	Text      string
	Checked   int
	Survivors []int32
	Held      []string
	arrived   time.Time
}

const (
	reportPrefix = "report "
	victims      = 3
	bystanders   = 2
)

var chaosPaths = append(slices.Clone(harness.AllPaths), harness.Path{Memory: harness.SharedHost, Order: scratch.Blocking})

// worker is a process that does as it is told.
type worker struct {
	*harness.Rank
	comm      atomic.Pointer[client.Comm]
	queues    map[scratch.Order]streams.Stream
	exchanges []*harness.PreparedCall
	recorded  map[*harness.PreparedCall]*client.Persistent
}

func runWorker(r *harness.Rank) {
	w := &worker{Rank: r, queues: map[scratch.Order]streams.Stream{}, recorded: map[*harness.PreparedCall]*client.Persistent{}}
	instructions := make(chan instruction, 1)
	go w.listen(instructions)
	for o := range instructions {
		switch o.Do {
		case "run":
			w.run(o)
		case "shrink", "leave":
			w.report(w.leave(o.Do == "shrink"), nil)
		case "stand by":
			w.standBy(o)
		case "count":
			w.report(workerReport{Held: held(os.Getpid())}, nil)
		}
	}
}

// listen acts at once on the instructions that a second thread would give.
func (w *worker) listen(instructions chan<- instruction) {
	defer close(instructions)
	for in := json.NewDecoder(os.Stdin); ; {
		var o instruction
		if in.Decode(&o) != nil {
			return
		}
		switch c := w.comm.Load(); {
		case o.Do == "hurry":
			assert.NoError(w, c.SetTimeout(0.05))
		case o.Do != "abort":
			instructions <- o
		case c == nil:
			w.Process.AbortJoins("")
		default:
			c.Abort()
		}
	}
}

func (w *worker) report(a workerReport, err error) {
	if a.Code = fault.CodeOf(err); err != nil {
		a.Text = err.Error()
	}
	line, _ := json.Marshal(a)
	fmt.Printf("%s%s\n", reportPrefix, line)
}

func (w *worker) queue(order scratch.Order) streams.Stream {
	if w.queues[order] == nil {
		w.queues[order] = w.NewStream(order)
	}
	return w.queues[order]
}

// run joins and says so, and then checks every result until an operation fails.
func (w *worker) run(o instruction) {
	rng, p := rand.New(rand.NewPCG(o.Seed, 0)), chaosPaths[o.Path]
	s := w.queue(p.Order)
	for range 3 {
		call := harness.SumOf(1 + rng.Uint64N(1<<rng.IntN(19)))
		call.Kind = harness.Pick(rng, []collectives.Kind{collectives.Allreduce, collectives.Alltoall, collectives.ReduceScatter})
		seed := rng.Uint64()
		w.exchanges = append(w.exchanges, w.PrepareAs(o.Rank, victims, call, p.Memory, seed))
		// The last one is instead a message around the ring.
		if x := w.exchanges[len(w.exchanges)-1]; len(w.exchanges) == 3 {
			theirs, _ := reference.Example(call, (o.Rank+1)%victims, victims, seed)
			x.Want, x.Call = theirs[:len(x.Want)], collectives.Call{}
		}
	}
	c, err := w.Process.Join(o.Name, o.Rank, victims, w.Config(0))
	w.comm.Store(c)

	checked, batch, form := 0, 1+rng.IntN(3), harness.Pick(rng, batchForms)
	runAll := func() {
		for xs := range slices.Chunk(w.exchanges, batch) {
			if err == nil {
				err = w.runBatch(form, c, xs, s)
			}
			if err == nil {
				checked += len(xs)
			}
		}
	}
	// So a fault finds the buffers shared already, or else being shared.
	if rng.IntN(3) > 0 {
		runAll()
	}
	for w.report(workerReport{}, err); err == nil; {
		runAll()
	}
	for _, x := range w.exchanges {
		w.OK(x.Recv.Write(0, harness.Unwritten(len(x.Want))))
	}
	w.report(workerReport{Checked: checked}, err)
}

// work returns the call of an exchange. One without a Call is a message around the ring.
func (w *worker) work(c *client.Comm, x *harness.PreparedCall, s streams.Stream) (work *client.Work) {
	var refused error
	if x.Call.Kind != 0 {
		work, refused = c.Collective(x.Call, collectives.Arguments{Addrs: [2]uintptr{x.Send.Addr, x.Recv.Addr}}, s)
	} else {
		send, recv := harness.EmptyMessage(collectives.Sends, (c.Rank()+victims-1)%victims), harness.EmptyMessage(collectives.Receives, (c.Rank()+1)%victims)
		send.Addr, recv.Addr, send.Count, recv.Count = x.Send.Addr, x.Recv.Addr, uint64(len(x.Want)), uint64(len(x.Want))
		work, refused = c.Messages(s, send, recv)
	}
	w.OK(refused)
	return work
}

// batchForm runs some exchanges on a stream, and returns the first error.
type batchForm func(*worker, *client.Comm, []*harness.PreparedCall, streams.Stream) error

var batchForms = []batchForm{(*worker).byPlainCalls, (*worker).byPlainCalls, (*worker).byRequests, (*worker).byPersistentOperations}

func (w *worker) byPlainCalls(c *client.Comm, xs []*harness.PreparedCall, s streams.Stream) (err error) {
	for i := 0; i < len(xs) && err == nil; i++ {
		if xs[i].Call.Kind != 0 {
			err = xs[i].Issue(c, s)
		} else {
			err = w.work(c, xs[i], s).Run()
		}
	}
	return err
}

func (w *worker) byRequests(c *client.Comm, xs []*harness.PreparedCall, s streams.Stream) (err error) {
	var requests []*client.Request
	for i := 0; i < len(xs) && err == nil; i++ {
		work := w.work(c, xs[i], s)
		request := work.Detach()
		if err = work.Run(); err == nil {
			requests = append(requests, request)
		}
	}
	_, later := w.Process.Wait(requests, s)
	return cmp.Or(err, later)
}

func (w *worker) byPersistentOperations(c *client.Comm, xs []*harness.PreparedCall, s streams.Stream) (err error) {
	var started []*client.Persistent
	for _, x := range xs {
		if w.recorded[x] == nil {
			var g client.Group
			w.OK(g.Add(w.work(c, x, streams.Blocking{})))
			if w.recorded[x], err = g.Record(); err != nil {
				delete(w.recorded, x)
				break
			}
		}
		if started, err = append(started, w.recorded[x]), w.recorded[x].Start(s); err != nil {
			break
		}
	}
	for _, p := range started {
		err = cmp.Or(err, p.Wait(s))
	}
	return err
}

func (w *worker) runBatch(form batchForm, c *client.Comm, xs []*harness.PreparedCall, s streams.Stream) error {
	for _, x := range xs {
		w.OK(x.Recv.Write(0, make([]byte, len(x.Want))))
	}
	err := cmp.Or(form(w, c, xs, s), w.Synchronize(s))
	for i := 0; i < len(xs) && err == nil; i++ {
		xs[i].Check()
	}
	return err
}

// leave frees the communicator, and checks that nothing has touched the buffers since their release.
func (w *worker) leave(shrink bool) (a workerReport) {
	c := w.comm.Swap(nil)
	for _, p := range w.recorded {
		_, err := p.Free()
		w.OK(err)
	}
	clear(w.recorded)
	if shrink {
		w.OK(c.SetTimeout(0))
		smaller, survivors, err := c.Shrink()
		w.OK(err)
		x := w.PrepareOn(smaller.Homes(), smaller.Rank(), smaller.Size(), harness.SumOf(10), scratch.Host, 1)
		w.OK(x.Finish(smaller, streams.Blocking{}))
		x.Check()
		x.Free()
		w.OK(smaller.Free())
		a.Survivors = survivors
	}
	if c != nil {
		w.OK(c.Free())
	}
	for _, x := range w.exchanges {
		w.Same(harness.Unwritten(len(x.Want)), w.Read(x.Recv, len(x.Want)), "a buffer after its release")
		x.Free()
	}
	w.exchanges = nil
	return a
}

// standBy does one operation of the job that no fault is aimed at.
func (w *worker) standBy(o instruction) {
	if w.comm.Load() == nil {
		c, err := w.Process.Join("bystander", o.Rank, bystanders, w.Config(0))
		w.OK(err)
		w.comm.Store(c)
	}
	p := chaosPaths[o.Path]
	x := w.PrepareAs(o.Rank, bystanders, harness.SumOf(100), p.Memory, o.Seed)
	defer x.Free()
	err := x.Finish(w.comm.Load(), w.queue(p.Order))
	if err == nil {
		x.Check()
	}
	w.report(workerReport{}, err)
}

// held lists a process's sockets, watches on other processes, and segments of commsvc, open or mapped.
func held(pid int) (things []string) {
	dir := fmt.Sprintf("/proc/%d/", pid)
	maps, _ := os.ReadFile(dir + "maps")
	inodes := map[string]bool{}
	for line := range strings.Lines(string(maps)) {
		if fields := strings.Fields(line); strings.Contains(line, "/memfd:commsvc-") && !inodes[fields[4]] {
			inodes[fields[4]], things = true, append(things, "mapped "+fields[5])
		}
	}
	fds, _ := os.ReadDir(dir + "fd")
	for _, fd := range fds {
		link, _ := os.Readlink(dir + "fd/" + fd.Name())
		// The real driver has sockets of its own.
		if strings.Contains(link, "commsvc-") && strings.Contains(link, "memfd") || !harness.RealGPU && (strings.HasPrefix(link, "socket:") || strings.Contains(link, "pidfd")) {
			things = append(things, link)
		}
	}
	return things
}
