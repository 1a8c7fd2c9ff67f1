// Command capi is libcommsvc.so: the C interface of include/commsvc.h, on top of internal/client.
//
// Each function of the header is a few lines of C (api.c, operations.c) that call an exported Go function. That checks
// the C arguments, translates handles, and calls the client. The other C files keep Go's runtime from disturbing the
// program.
package main

// #cgo LDFLAGS: -ldl -lpthread
// #include <stdlib.h>
// #include "shim.h"
import "C"

import (
	"errors"
	"os/exec"
	"path/filepath"
	"unsafe"

	"github.com/commsvc/commsvc/internal/client"
	"github.com/commsvc/commsvc/internal/client/program"
	"github.com/commsvc/commsvc/internal/fault"
)

func main() {}

var process = client.NewProcess(client.Env{
	Getenv:      getenv,
	Environ:     environ,
	Print:       func(line string) { C.shim_print(cText(line + "\n")) },
	Interrupted: func() bool { return C.shim_interrupted() != 0 },
	Thread:      func() program.Thread { return program.Thread(C.shim_thread()) },
	Command:     findCommand,
	CloseOnFork: func(fd int, closes bool) { C.shim_close_on_fork(C.int(fd), C.bool(closes)) },
})

func cText(text string) (*C.char, C.size_t) {
	return (*C.char)(unsafe.Pointer(unsafe.StringData(text))), C.size_t(len(text))
}

// array returns a C array, or nil for NULL.
func array[T any](first *T, count int) []T {
	if first == nil {
		return nil
	}
	return unsafe.Slice(first, count)
}

// arrayAt returns a C array without reading it, since a rank that does not use the array may pass any pointer.
func arrayAt[T any](first C.uintptr_t, count int) []T {
	const firstPage = 4096 // Go takes a lower pointer for a corrupt stack
	if first < firstPage {
		return nil
	}
	return array(*(**T)(unsafe.Pointer(&first)), count)
}

func addressOf[T any](first *T) C.uintptr_t { return C.uintptr_t(uintptr(unsafe.Pointer(first))) }

func getenv(name string) string {
	text := C.CString(name)
	defer C.free(unsafe.Pointer(text))
	return C.GoString(C.getenv(text))
}

func environ() []string {
	entries := []string{}
	for {
		entry := C.shim_environment(C.size_t(len(entries)))
		if entry == nil {
			return entries
		}
		entries = append(entries, C.GoString(entry))
	}
}

// findCommand prefers the program that was built or installed with this library.
func findCommand() (string, error) {
	var folders []string
	if library := C.GoString(C.shim_library_path()); library != "" {
		folders = []string{filepath.Join(library, "../../bin"), filepath.Dir(library)}
	}
	for _, folder := range append(folders, filepath.SplitList(getenv("PATH"))...) {
		if path, err := exec.LookPath(filepath.Join(folder, "commsvc")); err == nil && filepath.IsAbs(folder) {
			return path, nil
		}
	}
	return "", errors.New("the commsvc program is neither beside the library nor on PATH")
}

// guard runs the body of a C function. It turns the body's error into a code and the thread's last error, and lets no
// panic reach the caller.
func guard(body func() error) (code C.int) {
	defer catch(&code)
	return codeOf(body())
}

// catch is deferred by guard, and by the shortest calls in place of guard. A processor predicts the returns of only some 16
// nested calls, and Go's runtime takes half of those, so each further level costs as much as an atomic operation.
func catch(code *C.int) {
	if cause := recover(); cause != nil {
		*code = setError(fault.New(fault.Internal, "a bug in commsvc: %v", cause))
	}
}

func codeOf(err error) C.int {
	if err == nil {
		return C.COMMSVC_SUCCESS
	}
	return setError(err)
}

func setError(err error) C.int {
	C.shim_set_error(cText(err.Error()))
	return C.int(fault.CodeOf(err))
}

func errNull(argument string) error { return fault.New(fault.Arg, "%s is NULL", argument) }

// readConfig accepts a shorter structure from an earlier header, and a longer one as long as its unknown fields are
// zero.
func readConfig(given *C.commsvc_config_t) (client.Config, error) {
	const shortest, known, plausible = 24, C.sizeof_commsvc_config_t, 4096
	if given == nil {
		return client.DefaultConfig(), nil
	}
	size := *(*C.size_t)(unsafe.Pointer(given))
	if size < shortest || size > plausible || size%8 != 0 {
		return client.Config{}, fault.New(fault.Arg, "the configuration's size is %d: start from COMMSVC_CONFIG_INIT", size)
	}
	var c C.commsvc_config_t
	all := unsafe.Slice((*byte)(unsafe.Pointer(given)), size)
	for _, b := range all[copy(unsafe.Slice((*byte)(unsafe.Pointer(&c)), known), all):] {
		if b != 0 {
			return client.Config{}, fault.New(fault.Unsupported, "the configuration sets fields that this library lacks: upgrade it")
		}
	}
	return client.Config{Timeout: float64(c.timeout), Device: int(c.device), Rendezvous: C.GoString(c.rendezvous), Name: C.GoString(c.name)}, nil
}
