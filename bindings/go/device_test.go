package commsvc_test

import (
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	commsvc "github.com/commsvc/commsvc/bindings/go"
	"github.com/commsvc/commsvc/internal/cuda"
)

var inDeviceTest = os.Getenv("IN_DEVICE_TEST") != ""

// Two processes on the fake driver, which must be chosen before they start.
func TestDeviceMemoryOnAStream(t *testing.T) {
	if inDeviceTest {
		require.NoError(t, cuda.Init())
		context, err := cuda.Device(0).Retain()
		require.NoError(t, err)
		require.NoError(t, context.Do(func() error { sumOnDevice(t); return nil }))
		return
	}
	fake, _ := filepath.Abs("../../build/test/fakecuda")
	if _, err := os.Stat(fake + "/libcuda.so.1"); err != nil && os.Getenv("COMMSVC_TEST_STRICT") == "" {
		t.Skip("the fake driver is missing")
	}
	job := exec.CommandContext(t.Context(), os.Getenv("COMMSVC_COMMAND"), "run", "-n", "2", os.Args[0], "-test.v", "-test.run", t.Name())
	job.Env = append(os.Environ(), "IN_DEVICE_TEST=1", "LD_LIBRARY_PATH="+fake, "COMMSVC_TIMEOUT=60",
		// The other tests' sidecar has no driver.
		"COMMSVC_SOCKET="+os.Getenv("COMMSVC_SOCKET")+"-device")
	output, err := job.CombinedOutput()
	assert.NoError(t, err, "%s", output)
	assert.Equal(t, 2, strings.Count(string(output), "--- PASS"), "%s", output)
}

func sumOnDevice(t *testing.T) {
	const length = 1 << 19
	c, err := commsvc.Init()
	require.NoError(t, err)
	memory, err := cuda.Alloc(4 * length)
	require.NoError(t, err)
	cuStream, err := cuda.NewStream()
	require.NoError(t, err)
	stream, values := commsvc.CUDAStream(uintptr(cuStream)), slices.Repeat([]float32{float32(c.Rank() + 1)}, length)
	var pin runtime.Pinner
	pin.Pin(&values[0])
	defer pin.Unpin()

	buffer := commsvc.At[float32](memory, length)
	require.NoError(t, cuStream.Copy(memory, uintptr(unsafe.Pointer(&values[0])), 4*length))
	require.NoError(t, c.Allreduce(commsvc.InPlace, buffer, commsvc.Sum).Run(stream))
	require.NoError(t, c.Allreduce(buffer, commsvc.Slice(values), commsvc.Sum).Run(stream))
	require.NoError(t, stream.Synchronize())
	assert.Equal(t, []float32{6, 6}, []float32{slices.Min(values), slices.Max(values)})
	assert.EqualValues(t, 1, c.Stats().OnGPU)
	assert.NoError(t, c.Close())

	maps, err := os.ReadFile("/proc/self/maps")
	require.NoError(t, err)
	assert.NotContains(t, string(maps), "libcommsvc", "there is one Go runtime")
}
