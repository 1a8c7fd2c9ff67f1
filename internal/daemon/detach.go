package daemon

import (
	"errors"
	"io"
	"os"
	"os/exec"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/commsvc/commsvc/internal/confinement"
)

// A sidecar serves every job of its user, so it must not keep what one rank was confined by, or its secrets.
var droppedVariables = []string{
	"CUDA_VISIBLE_DEVICES", "CUDA_LAUNCH_BLOCKING", "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE", "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT",
	"LD_PRELOAD", "GOMEMLIMIT", "COMMSVC_SECRET", "COMMSVC_RENDEZVOUS",
}

// Detach starts this program again with the given arguments, free of the caller's session, output,
// descriptors, directory, CPU binding and soft limits. It returns when the new process has called Report.
//
// The caller should then exit, so that the sidecar is nobody's child.
func Detach(args ...string) error {
	self, err := os.Executable()
	if err != nil {
		return err
	}
	inherited, _ := os.ReadDir("/proc/self/fd")
	for _, entry := range inherited {
		if fd, err := strconv.Atoi(entry.Name()); err == nil && fd > 2 {
			unix.CloseOnExec(fd)
		}
	}
	news, report, err := os.Pipe()
	if err != nil {
		return err
	}
	cmd := exec.Command(self, args...)
	cmd.Dir, cmd.ExtraFiles, cmd.SysProcAttr = "/", []*os.File{report}, &syscall.SysProcAttr{Setsid: true}
	cmd.Env = slices.DeleteFunc(os.Environ(), func(entry string) bool {
		name, _, _ := strings.Cut(entry, "=")
		return slices.Contains(droppedVariables, name)
	})
	// Its streams do not wait for long, so it leaves the GPU's hardware queues to the ranks.
	cmd.Env = append(cmd.Env, "CUDA_DEVICE_MAX_CONNECTIONS=8")

	// A child inherits from the thread that starts it.
	runtime.LockOSThread()
	confinement.Shed()
	if err := errors.Join(cmd.Start(), report.Close()); err != nil {
		return err
	}

	switch text, _ := io.ReadAll(news); string(text) {
	case reportedSuccess:
		return nil
	case "":
		return errors.New("the sidecar died as it started: run `commsvc serve` to see why")
	default:
		return errors.New(string(text))
	}
}

const reportedSuccess = "\n"

// Report tells Detach how the start of its process went.
func Report(err error) {
	const firstExtraFile = 3
	text := reportedSuccess
	if err != nil {
		text = err.Error()
	}
	report := os.NewFile(firstExtraFile, "report")
	_, _ = report.WriteString(text)
	_ = report.Close()
}
