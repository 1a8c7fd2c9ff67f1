package daemon

import (
	"fmt"
	"log/slog"
	"os"
	"sync"

	"github.com/NVIDIA/go-nvml/pkg/nvml"

	"github.com/commsvc/commsvc/internal/cuda"
	"github.com/commsvc/commsvc/internal/engine"
	"github.com/commsvc/commsvc/internal/fault"
	"github.com/commsvc/commsvc/internal/settings"
)

// sliceByRank lets one GPU run the code for several. See docs/gpus.md. The command has refused a wrong value.
var sliceByRank, _ = settings.Env(os.Getenv).Switch("COMMSVC_SLICE_BY_RANK")

// gpus opens GPUs as clients name them. A context takes hundreds of MiB, so no other GPU gets one.
type gpus struct {
	log *slog.Logger
	// contexts maps a cuda.UUID to its *opening.
	contexts sync.Map
	topology topology
}

type opening struct {
	done chan struct{}
	ctx  cuda.Context
	err  *fault.Error
}

// open returns the GPU's context, with the kernels loaded. A failure is not remembered, because its
// cause, such as a full GPU, may pass.
func (g *gpus) open(name []byte) (cuda.Context, *fault.Error) {
	if len(name) != len(cuda.UUID{}) {
		return 0, fault.New(fault.Internal, "a GPU's UUID has %d bytes", len(name))
	}
	uuid := cuda.UUID(name)
	entry, begun := g.contexts.LoadOrStore(uuid, &opening{done: make(chan struct{})})
	o := entry.(*opening)
	if !begun {
		if gpu, err := start(uuid); err != nil {
			o.err = fault.New(fault.CUDA, "the sidecar cannot open %v: %v%s", uuid, err, diagnose(uuid))
			g.log.Warn("buffers will be staged", "error", o.err.Text)
			g.contexts.Delete(uuid)
		} else {
			g.log.Info("opened", "gpu", uuid, "slice_by_rank", sliceByRank)
			g.topology.add(gpu, g.log)
			o.ctx = gpu.ctx
		}
		close(o.done)
	}
	<-o.done
	return o.ctx, o.err
}

func start(uuid cuda.UUID) (openGPU, error) {
	if err := cuda.Init(); err != nil {
		return openGPU{}, err
	}
	device, err := cuda.FindDevice(uuid)
	if err != nil {
		return openGPU{}, err
	}
	ctx, err := device.Retain()
	if err == nil {
		_, err = engine.Prepare(ctx)
	}
	return openGPU{uuid, device, ctx}, err
}

// check returns the error of a context that has failed for good, if one has.
func (g *gpus) check() error {
	for key, entry := range g.contexts.Range {
		o := entry.(*opening)
		select {
		case <-o.done:
		default:
			continue
		}
		if o.err != nil {
			continue
		}
		if err := o.ctx.Check(); err != nil {
			return fmt.Errorf("its context on %v has failed: %w", key, err)
		}
	}
	return nil
}

// newExecutor returns an executor for one communicator.
func (g *gpus) newExecutor(members []*member) *engine.Executor {
	var warned sync.Once
	return &engine.Executor{
		Peers:       g.topology.peersOf(members, g.log),
		SliceByRank: sliceByRank,
		Unmapped: func(err error) {
			warned.Do(func() { g.log.Warn("a peer cannot map a buffer: data will go through the host", "error", err) })
		},
	}
}

// opened lists the UUIDs of the GPUs that are open or opening.
func (g *gpus) opened() (uuids [][]byte) {
	for key := range g.contexts.Range {
		uuid := key.(cuda.UUID)
		uuids = append(uuids, uuid[:])
	}
	return uuids
}

// diagnose asks NVML why a GPU gives no context. It returns a clause to append, or nothing.
func diagnose(uuid cuda.UUID) string {
	const contextBytes = 1 << 30 // generously
	device, known := nvmlDevice(uuid)
	if !known {
		return ""
	}
	if mode, status := device.GetComputeMode(); status == nvml.SUCCESS && mode != nvml.COMPUTEMODE_DEFAULT {
		return " (its compute mode admits no second process: use MPS, or the default mode)"
	}
	if memory, status := device.GetMemoryInfo(); status == nvml.SUCCESS && memory.Free < contextBytes {
		return fmt.Sprintf(" (it has only %d MiB free)", memory.Free>>20)
	}
	return ""
}
