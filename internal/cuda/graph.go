package cuda

// #include "driver.h"
import "C"

// Capture is the recording of a graph. The zero Capture is none.
type Capture struct {
	ID    uint64 // never reused in this process
	graph uintptr
}

// Active reports whether c is a capture.
func (c Capture) Active() bool { return c.graph != 0 }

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
