package cuda

// #include "driver.h"
import "C"

import "errors"

// Capture is the recording of a graph. The zero Capture is none.
type Capture struct {
	ID    uint64 // never reused in this process
	graph uintptr
}

// Active reports whether c is a capture.
func (c Capture) Active() bool { return c.graph != 0 }

// Capture returns the capture that takes the stream's work, if any. It is safe during one, which
// ID is not.
func (s Stream) Capture() (Capture, error) {
	const none, active = 0, 1
	var status C.int
	var id C.uint64_t
	var graph C.handle
	err := check("cuStreamGetCaptureInfo", C.drv_cuStreamGetCaptureInfo_v2(C.handle(s), &status, &id, &graph, nil, nil))
	switch {
	case err != nil || status == none:
		return Capture{}, err
	case status != active:
		return Capture{}, errors.New("the stream's capture has been invalidated by an earlier call: end it")
	}
	return Capture{uint64(id), uintptr(graph)}, nil
}

// GraphWatch tells when a graph can never run again.
type GraphWatch uintptr

// Watch starts to watch the graph that is being captured.
func (c Capture) Watch() (GraphWatch, error) {
	var watch C.handle
	err := check("cuGraphRetainUserObject", C.driver_watch_graph(C.handle(c.graph), &watch))
	return GraphWatch(watch), err
}

// Gone reports whether the graph, its instances and their launches are all gone. It makes no driver
// call. Once it has returned true, it must not be called again.
func (w GraphWatch) Gone() bool { return C.driver_graph_is_gone(C.handle(w)) != 0 }
