package shm

// Stream is Move for ranges that do not overlap, with stores that go past the caches. They need not
// fetch the lines that they overwrite. Meanwhile it fetches as many bytes at `ahead`, which may be any address.
func Stream(to, from, ahead uintptr, bytes uint64) {
	head := min(uint64(-to%line), bytes)
	lines := (bytes - head) / line
	if Move(to, from, head); lines > 0 {
		streamLines(to+uintptr(head), from+uintptr(head), ahead, lines)
	}
	done := head + lines*line
	Move(to+uintptr(done), from+uintptr(done), bytes-done)
}

// streamLines needs at least one line, and `to` at the start of one.
func streamLines(to, from, ahead uintptr, lines uint64)
