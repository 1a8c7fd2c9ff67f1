package tests

import (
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
)

// order is what TestChaos tells a worker, on its standard input.
type order struct {
	Do         string
	Name       string
	Seed       uint64
	Rank, Path int
}

// account is a worker's answer, on a line of its standard output.
type account struct {
	Code      fault.Code
	Text      string
	Checked   int
	Survivors []int32
	Held      []string
	arrived   time.Time
}

const (
	accountPrefix = "account "
	victims       = 3
	bystanders    = 2
)

var chaosPaths = append(slices.Clone(allPaths), path{lendable, scratch.Blocking})

// worker is a process that does as it is told.
type worker struct {
	*rank
	comm      atomic.Pointer[client.Comm]
	queues    map[scratch.Order]streams.Stream
	exchanges []*exchange
}

func work(r *rank) {
	w := &worker{rank: r, queues: map[scratch.Order]streams.Stream{}}
	orders := make(chan order, 1)
	go w.listen(orders)
	for o := range orders {
		switch o.Do {
		case "run":
			w.run(o)
		case "shrink", "leave":
			w.tell(w.leave(o.Do == "shrink"), nil)
		case "stand by":
			w.standBy(o)
		case "count":
			w.tell(account{Held: held(os.Getpid())}, nil)
		}
	}
}

// listen acts at once on the orders that a second thread would give.
func (w *worker) listen(orders chan<- order) {
	defer close(orders)
	for in := json.NewDecoder(os.Stdin); ; {
		var o order
		if in.Decode(&o) != nil {
			return
		}
		switch c := w.comm.Load(); {
		case o.Do == "hurry":
			assert.NoError(w, c.SetTimeout(0.05))
		case o.Do != "abort":
			orders <- o
		case c == nil:
			w.process.AbortJoins("")
		default:
			c.Abort()
		}
	}
}

func (w *worker) tell(a account, err error) {
	if a.Code = fault.CodeOf(err); err != nil {
		a.Text = err.Error()
	}
	line, _ := json.Marshal(a)
	fmt.Printf("%s%s\n", accountPrefix, line)
}

func (w *worker) queue(order scratch.Order) streams.Stream {
	if w.queues[order] == nil {
		w.queues[order] = w.stream(order)
	}
	return w.queues[order]
}

// run joins and says so, and then checks every result until an operation fails.
func (w *worker) run(o order) {
	rng, p := rand.New(rand.NewPCG(o.Seed, 0)), chaosPaths[o.Path]
	s := w.queue(p.order)
	for range 3 {
		call := sumOf(1 + rng.Uint64N(1<<rng.IntN(18)))
		call.Kind = pick(rng, []collectives.Kind{collectives.Allreduce, collectives.Alltoall, collectives.ReduceScatter})
		seed := rng.Uint64()
		w.exchanges = append(w.exchanges, w.prepareAs(o.Rank, victims, call, p.memory, seed))
		// The last one is instead a message around the ring.
		if x := w.exchanges[len(w.exchanges)-1]; len(w.exchanges) == 3 {
			theirs, _ := reference.Example(call, (o.Rank+1)%victims, victims, seed)
			x.want, x.call = theirs[:len(x.want)], collectives.Call{}
		}
	}
	c, err := w.process.Join(o.Name, o.Rank, victims, w.config(0))
	w.comm.Store(c)

	checked, batch := 0, 1+rng.IntN(3)
	runAll := func() {
		for xs := range slices.Chunk(w.exchanges, batch) {
			if err == nil {
				err = w.runBatch(c, xs, s)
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
	for w.tell(account{}, err); err == nil; {
		runAll()
	}
	for _, x := range w.exchanges {
		w.ok(x.recv.Write(0, junk(len(x.want))))
	}
	w.tell(account{Checked: checked}, err)
}

func (w *worker) runBatch(c *client.Comm, xs []*exchange, s streams.Stream) (err error) {
	for _, x := range xs {
		w.ok(x.recv.Write(0, make([]byte, len(x.want))))
	}
	for i := 0; i < len(xs) && err == nil; i++ {
		x := xs[i]
		if x.call.Kind != 0 {
			err = x.issue(c, s)
			continue
		}
		send, recv := signalEnd(collectives.Sends, (c.Rank()+victims-1)%victims), signalEnd(collectives.Receives, (c.Rank()+1)%victims)
		send.Addr, recv.Addr, send.Count, recv.Count = x.send.Addr, x.recv.Addr, uint64(len(x.want)), uint64(len(x.want))
		both, refused := c.Messages(s, send, recv)
		w.ok(refused)
		err = both.Run()
	}
	if later := w.synchronize(s); err == nil {
		err = later
	}
	for i := 0; i < len(xs) && err == nil; i++ {
		xs[i].check()
	}
	return err
}

// leave frees the communicator, and checks that nothing has touched the buffers since their release.
func (w *worker) leave(shrink bool) (a account) {
	c := w.comm.Swap(nil)
	if shrink {
		w.ok(c.SetTimeout(0))
		smaller, survivors, err := c.Shrink()
		w.ok(err)
		x := w.prepareOn(smaller.Homes(), smaller.Rank(), smaller.Size(), sumOf(10), scratch.Host, 1)
		w.ok(x.finish(smaller, streams.Blocking{}))
		x.check()
		x.free()
		w.ok(smaller.Free())
		a.Survivors = survivors
	}
	if c != nil {
		w.ok(c.Free())
	}
	for _, x := range w.exchanges {
		w.same(junk(len(x.want)), w.read(x.recv, len(x.want)), "a buffer after its release")
		x.free()
	}
	w.exchanges = nil
	return a
}

// standBy does one operation of the job that no fault is aimed at.
func (w *worker) standBy(o order) {
	if w.comm.Load() == nil {
		c, err := w.process.Join("bystander", o.Rank, bystanders, w.config(0))
		w.ok(err)
		w.comm.Store(c)
	}
	p := chaosPaths[o.Path]
	x := w.prepareAs(o.Rank, bystanders, sumOf(100), p.memory, o.Seed)
	defer x.free()
	err := x.finish(w.comm.Load(), w.queue(p.order))
	if err == nil {
		x.check()
	}
	w.tell(account{}, err)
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
		if strings.Contains(link, "commsvc-") && strings.Contains(link, "memfd") || !realGPU && (strings.HasPrefix(link, "socket:") || strings.Contains(link, "pidfd")) {
			things = append(things, link)
		}
	}
	return things
}
