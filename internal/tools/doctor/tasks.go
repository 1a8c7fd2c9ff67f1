package doctor

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/internal/client"
	"github.com/commsvc/commsvc/internal/cuda"
	"github.com/commsvc/commsvc/internal/engine"
	"github.com/commsvc/commsvc/internal/reference"
	"github.com/commsvc/commsvc/internal/scratch"
)

// bufferBytes is enough for an allocation to have pages of its own.
const bufferBytes = 2 << 20

// taskKind says what a worker is to do. Each comment names the fields of the task that it uses.
type taskKind int

const (
	countGPUs  taskKind = iota
	openGPU             // open GPU, and load the kernels
	askPeers            // ask whether GPU and Other have peer access
	allocate            // allocate a buffer on GPU, or on the host, and fill it with Fill
	openHandle          // open Handle in GPU's context
	verify              // check that a kernel on GPU reads Fill from Addr
	overwrite           // write Fill to Addr, by a kernel on GPU
	release             // free Addr
	closeHandle
	attach // read Fill from Addr in process Other
	reduce // all-reduce as rank Other, through the sidecar at Socket
)

const onHost = -1

type task struct {
	Kind       taskKind
	GPU, Other int
	Addr       uintptr
	Fill       byte
	Handle     cuda.IPCHandle
	Socket     string
}

type result struct {
	Error, Text string
	Number      int
	Yes         bool
	Addr        uintptr
	Handle      cuda.IPCHandle
}

// Work is the main loop of a worker process: it runs tasks until its input ends.
func Work(in io.Reader, out io.Writer) error {
	// The doctor handles Ctrl-C, and then stops its workers.
	signal.Ignore(syscall.SIGINT)
	for tasks := json.NewDecoder(in); ; {
		var t task
		var r result
		if err := tasks.Decode(&t); errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		if err := t.run(&r); err != nil {
			r.Error = err.Error()
		}
		if err := json.NewEncoder(out).Encode(r); err != nil {
			return err
		}
	}
}

func (t task) run(r *result) (err error) {
	var gpu *scratch.GPU
	if t.GPU != onHost && t.Kind != countGPUs {
		if gpu, err = scratch.OpenGPU(t.GPU); err != nil {
			return err
		}
	}
	switch t.Kind {
	case countGPUs:
		r.Yes = cuda.Load() == nil
		if err = cuda.Init(); err == nil {
			r.Number, err = cuda.DeviceCount()
		}
	case openGPU:
		device, deviceErr := gpu.Context.Device()
		_, err = engine.Prepare(gpu.Context)
		r.Text, r.Yes, err = gpu.Name, device.UnderMPS(), cmp.Or(deviceErr, err)
	case askPeers:
		a, errA := cuda.DeviceAt(t.GPU)
		b, errB := cuda.DeviceAt(t.Other)
		r.Yes, err = a.Reaches(b) && b.Reaches(a), cmp.Or(errA, errB)
	case allocate:
		var b *scratch.Buffer
		if b, err = filled(gpu, bytes.Repeat([]byte{t.Fill}, bufferBytes)); err != nil {
			return err
		}
		if r.Addr, r.Number = b.Addr, os.Getpid(); gpu != nil {
			err = gpu.Context.Do(func() (err error) { r.Handle, err = cuda.Export(b.Addr); return err })
		}
	case openHandle:
		err = gpu.Context.Do(func() (err error) { r.Addr, err = cuda.Import(t.Handle); return err })
	case verify, overwrite:
		err = t.copyByKernel(gpu)
	case release:
		err = gpu.Context.Do(func() error { return cuda.Free(t.Addr) })
	case closeHandle:
		err = gpu.Context.Do(func() error { return cuda.CloseImport(t.Addr) })
	case attach:
		got := make([]byte, bufferBytes)
		local := []unix.Iovec{{Base: &got[0], Len: bufferBytes}}
		if _, err = unix.ProcessVMReadv(t.Other, local, []unix.RemoteIovec{{Base: t.Addr, Len: bufferBytes}}, 0); err == nil {
			err = t.expect(got)
		}
	case reduce:
		r.Text, err = t.reduce(gpu)
	}
	return err
}

func filled(gpu *scratch.GPU, data []byte) (*scratch.Buffer, error) {
	memory := scratch.Device
	if gpu == nil {
		memory = scratch.Host
	}
	b, err := gpu.Alloc(memory, uint64(len(data)))
	if err != nil {
		return nil, err
	}
	return b, b.Write(0, data)
}

const wrongBytes = "bytes are wrong"

func (t task) expect(got []byte) error {
	if right := bytes.Count(got, []byte{t.Fill}); right != len(got) {
		return fmt.Errorf("%d of %d %s", len(got)-right, len(got), wrongBytes)
	}
	return nil
}

// copyByKernel reads or writes the task's buffer with the sidecar's own kernel.
func (t task) copyByKernel(gpu *scratch.GPU) error {
	data := bytes.Repeat([]byte{^t.Fill}, bufferBytes)
	if t.Kind == overwrite {
		data = bytes.Repeat([]byte{t.Fill}, bufferBytes)
	}
	own, err := filled(gpu, data)
	if err != nil {
		return err
	}
	defer func() { _ = own.Free() }()
	from, to := t.Addr, own.Addr
	if t.Kind == overwrite {
		from, to = to, from
	}
	whole := func(addr uintptr) engine.Buffer {
		return engine.Buffer{Addr: addr, Context: gpu.Context, Blocks: collectives.Uniform(1, bufferBytes)}
	}
	var executor engine.Executor
	defer executor.Close()
	_, err = executor.Run(&engine.Job{
		Call:    collectives.Call{Kind: collectives.Bcast},
		Buffers: [][2]engine.Buffer{{collectives.Send: whole(from)}, {collectives.Recv: whole(to)}},
	})
	if err == nil {
		err = own.Read(0, data)
	}
	if err != nil {
		return err
	}
	return t.expect(data)
}

// reduce runs one of the two ranks of a checked all-reduce. It returns the reason, if a buffer was staged.
func (t task) reduce(gpu *scratch.GPU) (string, error) {
	env := client.GoEnv("")
	env.Print = func(string) {}
	env.Getenv = func(name string) string {
		if name == "COMMSVC_SOCKET" {
			return t.Socket
		}
		return os.Getenv(name)
	}
	call := collectives.Call{Kind: collectives.Allreduce, Count: bufferBytes / 4, Type: collectives.Float32, Op: collectives.Sum}
	data, want := reference.Example(call, t.Other, 2, 1)
	order := scratch.CUDAStream
	if gpu == nil {
		order = scratch.HostStream
	}
	process := client.NewProcess(env)
	c, err := process.Join(fmt.Sprint("doctor ", t.GPU), t.Other, 2, client.Config{Timeout: taskLimit.Seconds() / 4, Device: t.GPU})
	if err != nil {
		return "", err
	}
	defer func() { _ = c.Free() }()
	b, err := filled(gpu, data)
	if err != nil {
		return "", err
	}
	stream, err := gpu.NewStream(order)
	if err == nil {
		err = c.Issue(call, collectives.InPlace, b.Addr, stream)
	}
	if err == nil {
		_, err = process.Synchronize(stream)
	}
	if err == nil {
		err = b.Read(0, data)
	}
	if err == nil && !bytes.Equal(data, want) {
		err = errors.New("the result is wrong")
	}
	return c.LastPath().Reason, err
}
