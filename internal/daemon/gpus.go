package daemon

import (
	"fmt"
	"log/slog"
	"sync"

	"github.com/NVIDIA/go-nvml/pkg/nvml"

	"github.com/commsvc/commsvc/internal/cuda"
	"github.com/commsvc/commsvc/internal/engine"
	"github.com/commsvc/commsvc/internal/fault"
)

// gpus opens GPUs as clients name them. A context takes hundreds of MiB, so no other GPU gets one.
type gpus struct {
	log *slog.Logger
	// contexts maps a cuda.UUID to its *opening.
	contexts sync.Map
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
		var err error
		if o.ctx, err = start(uuid); err != nil {
			o.err = fault.New(fault.CUDA, "the sidecar cannot open %v: %v%s", uuid, err, diagnose(uuid))
			g.log.Warn("buffers will be staged", "error", o.err.Text)
			g.contexts.Delete(uuid)
		} else {
			g.log.Info("opened", "gpu", uuid)
		}
		close(o.done)
	}
	<-o.done
	return o.ctx, o.err
}

func start(uuid cuda.UUID) (cuda.Context, error) {
	if err := cuda.Init(); err != nil {
		return 0, err
	}
	device, err := cuda.FindDevice(uuid)
	if err != nil {
		return 0, err
	}
	ctx, err := device.Retain()
	if err == nil {
		_, err = engine.Prepare(ctx)
	}
	return ctx, err
}

// newExecutor returns an executor for one communicator.
func (g *gpus) newExecutor() *engine.Executor { return &engine.Executor{} }

// opened lists the UUIDs of the GPUs that are open or opening.
func (g *gpus) opened() (uuids [][]byte) {
	for key := range g.contexts.Range {
		uuid := key.(cuda.UUID)
		uuids = append(uuids, uuid[:])
	}
	return uuids
}

// Any other NVML call after a failed Init kills the process.
var haveNVML = sync.OnceValue(func() bool { return nvml.Init() == nvml.SUCCESS })

// diagnose asks NVML why a GPU gives no context. It returns a clause to append, or nothing.
func diagnose(uuid cuda.UUID) string {
	const contextBytes = 1 << 30 // generously
	if !haveNVML() {
		return ""
	}
	device, status := nvml.DeviceGetHandleByUUID(uuid.String())
	if status != nvml.SUCCESS {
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
