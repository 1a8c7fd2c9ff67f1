// An all-reduce of device memory from gorgonia.org/cu, in the order of one of its streams.
//
//	commsvc run -n 2 ./gorgonia
package main

import (
	"errors"
	"fmt"
	"log"
	"math"
	"runtime"
	"unsafe"

	"gorgonia.org/cu"

	commsvc "github.com/commsvc/commsvc/bindings/go"
)

const length = 1 << 20

func main() {
	if err := run(); err != nil {
		log.Fatal(err)
	}
}

// useGPU makes the first GPU's context current. It belongs to a thread, so the goroutine must stay there.
func useGPU() error {
	runtime.LockOSThread()
	context, err := cu.Device(0).RetainPrimaryCtx()
	if err != nil {
		return err
	}
	return cu.SetCurrentContext(context)
}

func run() (err error) {
	if err := useGPU(); err != nil {
		return err
	}
	memory, err := cu.MemAlloc(4 * length)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, cu.MemFree(memory)) }()
	cuStream, err := cu.MakeStream(cu.NonBlocking)
	if err != nil {
		return err
	}
	comm, err := commsvc.Init()
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, comm.Close()) }()

	buffer := commsvc.At[float32](memory, length)
	stream := commsvc.CUDAStream(uintptr(unsafe.Pointer(cuStream.C())))

	// Neither call waits: the stream fills the buffer, and then the ranks' buffers are summed.
	if err := cu.MemsetD32Async(memory, uint(math.Float32bits(float32(comm.Rank()+1))), length, cuStream); err != nil {
		return err
	}
	if err := comm.Allreduce(commsvc.InPlace, buffer, commsvc.Sum).Run(stream); err != nil {
		return err
	}
	if err := stream.Synchronize(); err != nil {
		return err
	}

	sums, want := make([]float32, length), float32(comm.Size()*(comm.Size()+1)/2)
	if err := cu.MemcpyDtoH(unsafe.Pointer(&sums[0]), memory, 4*length); err != nil {
		return err
	}
	for i, sum := range sums {
		if sum != want {
			return fmt.Errorf("element %d is %v, not %v", i, sum, want)
		}
	}
	fmt.Printf("rank %d of %d: right, %d all-reduce on the GPU\n", comm.Rank(), comm.Size(), comm.Stats().OnGPU)
	return nil
}
