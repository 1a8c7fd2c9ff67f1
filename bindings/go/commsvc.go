// Package commsvc gives Go programs MPI's messages and collectives, in the order of a CUDA stream.
//
// The semantics are those of commsvc.h. The package is the library's own client, so a program does
// not load libcommsvc.so, and must not: that would be a second Go runtime.
//
//	comm, err := commsvc.Init()
//	...
//	defer comm.Close()
//	sum := commsvc.Slice(values)
//	err = comm.Allreduce(commsvc.InPlace, sum, commsvc.Sum).Run(commsvc.Blocking)
//
// Everything may be used from any goroutine. Operations on one communicator match in the order in
// which each rank runs or starts them.
package commsvc

import (
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"time"

	"github.com/commsvc/commsvc/internal/client"
	"github.com/commsvc/commsvc/internal/fault"
)

var process = func() *client.Process {
	env := client.GoEnv("")
	env.Command = findCommand
	return client.NewProcess(env)
}()

func findCommand() (string, error) {
	if self, err := os.Executable(); err == nil {
		if path, err := exec.LookPath(filepath.Join(filepath.Dir(self), "commsvc")); err == nil {
			return path, nil
		}
	}
	if path, err := exec.LookPath("commsvc"); err == nil {
		return path, nil
	}
	return "", errors.New("the commsvc program is neither beside this one nor on PATH: set COMMSVC_COMMAND")
}

// Comm is one rank's handle on a communicator. Close it before the program ends: Go runs nothing at
// exit, so the other ranks would take that for a death.
type Comm struct {
	client *client.Comm
	keeper keeper
}

func newComm(c *client.Comm, err error) (*Comm, error) {
	if err != nil || c == nil {
		return nil, convert(err)
	}
	return &Comm{client: c}, nil
}

// Init joins the processes that `commsvc run`, mpirun, srun or torchrun started, and waits for them
// all. Without a launcher the world has one rank. Each call joins a new communicator.
func Init() (*Comm, error) { return newComm(process.JoinWorld()) }

// NoTimeout is the timeout of a communicator that waits for ever.
const NoTimeout time.Duration = -1

// Join joins the communicator with this name as `rank` of `size`, and waits for the others: any
// processes or goroutines of this user. The timeout bounds every wait for other ranks; 0 means
// $COMMSVC_TIMEOUT, or else ten minutes.
func Join(name string, rank, size int, timeout time.Duration) (*Comm, error) {
	return JoinAt("", name, rank, size, timeout)
}

// JoinAt is Join for ranks on several nodes. The rendezvous is "SECRET@HOST" or "SECRET@HOST:PORT", where
// HOST has one of the ranks. Without a secret it takes $COMMSVC_SECRET.
func JoinAt(rendezvous, name string, rank, size int, timeout time.Duration) (*Comm, error) {
	limit, err := seconds(timeout)
	if err != nil {
		return nil, convert(err)
	}
	return newComm(process.Join(name, rank, size, client.Config{Timeout: limit, Device: client.NoDevice, Rendezvous: rendezvous}))
}

// NewRendezvous returns one on this node, with a new secret, to be given to the other ranks.
func NewRendezvous() (string, error) {
	text, err := process.NewRendezvous()
	return text, convert(err)
}

// Rendezvous returns one for joining again, on the node of a rank; or "" if all ranks are on one node.
func (c *Comm) Rendezvous(rank int) (string, error) {
	text, err := c.client.Rendezvous(rank)
	return text, convert(err)
}

func seconds(timeout time.Duration) (float64, error) {
	switch {
	case timeout == NoTimeout:
		return client.NoTimeout, nil
	case timeout < 0:
		return 0, fault.New(fault.Arg, "the timeout %v is negative, and not NoTimeout", timeout)
	}
	return timeout.Seconds(), nil
}

// SetTimeout changes this rank's timeout, also for the waits that have begun. It takes what Join does.
func (c *Comm) SetTimeout(timeout time.Duration) error {
	limit, err := seconds(timeout)
	if err == nil {
		err = c.client.SetTimeout(limit)
	}
	return convert(err)
}

// Shrink makes a communicator of the ranks that survive, and also returns their old numbers. It works
// after a failure. It waits until every rank has called it, died or closed c, and at the timeout goes
// on without the rest.
func (c *Comm) Shrink() (smaller *Comm, survivors []int, _ error) {
	made, old, err := c.client.Shrink()
	for _, rank := range old {
		survivors = append(survivors, int(rank))
	}
	smaller, err = newComm(made, err)
	return smaller, survivors, err
}

// AbortJoin ends this process's waiting joins of a name; with "", all of them and Init.
func AbortJoin(name string) { process.AbortJoins(name) }

// Rank returns this rank's number.
func (c *Comm) Rank() int { return c.client.Rank() }

// Size returns the number of ranks.
func (c *Comm) Size() int { return c.client.Size() }

// Dup makes an independent communicator of the same ranks. It is collective.
func (c *Comm) Dup() (*Comm, error) { return first(derive(c.client.Dup)) }

// Undefined is the color of a rank that wants no communicator from Split.
const Undefined = client.Undefined

// Split makes a communicator for each color, in the order of `key`. It is collective. For the color
// Undefined it returns nil.
func (c *Comm) Split(color, key int) (*Comm, error) {
	return first(derive(func(deliver client.Deliver) (*client.Work, error) {
		if err := fitInt32(color, key); err != nil {
			return nil, err
		}
		return c.client.Split(int32(color), int32(key), deliver)
	}))
}

// Endpoints makes one communicator in which this rank has `count` ranks. It is collective. Give
// each a goroutine, or Run the calls of all together.
func (c *Comm) Endpoints(count int) ([]*Comm, error) {
	return derive(func(deliver client.Deliver) (*client.Work, error) {
		if err := fitInt32(count); err != nil {
			return nil, err
		}
		return c.client.CreateEndpoints(int32(count), deliver)
	})
}

func derive(check func(client.Deliver) (*client.Work, error)) (comms []*Comm, _ error) {
	work, err := check(func(made []*client.Comm) {
		for _, c := range made {
			comms = append(comms, &Comm{client: c})
		}
	})
	if err == nil {
		err = work.Run()
	}
	return comms, convert(err)
}

func first(comms []*Comm, err error) (*Comm, error) {
	if len(comms) == 0 {
		return nil, err
	}
	return comms[0], err
}

func fitInt32(values ...int) error {
	for _, value := range values {
		if value != int(int32(value)) {
			return fault.New(fault.Arg, "%d is out of range", value)
		}
	}
	return nil
}

// Err returns the error that has stuck to the communicator, if any, without waiting.
func (c *Comm) Err() error { return convert(c.client.Err()) }

// Synchronize waits for this rank's operations so far, and returns an error if one has failed.
func (c *Comm) Synchronize() error {
	defer c.tidy()
	return convert(c.client.Synchronize())
}

// Abort fails the communicator on every rank, which ends all waits on it. It must still be closed.
// To tie it to a context: defer context.AfterFunc(ctx, comm.Abort)().
func (c *Comm) Abort() { c.client.Abort() }

// Close waits for this rank's operations, and leaves. It returns the error of a failed operation if
// no call has yet.
func (c *Comm) Close() error {
	defer c.tidy()
	return convert(c.client.Free())
}

// Stats counts a rank's operations.
type Stats struct {
	Issued       uint64
	OnGPU, OnCPU uint64 // those that have finished, by what ran them
	Staged       uint64 // those whose data this rank copies through shared memory
	Reason       string // why the latest of those was staged
}

// Stats returns what the rank's operations have done so far.
func (c *Comm) Stats() Stats {
	s := c.client.Stats()
	return Stats{s.Issued, s.OnGPU, s.OnCPU, s.Staged, s.Reason}
}
