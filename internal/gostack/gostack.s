// The prologue doubles the stack until this frame of 4 MiB fits. The compiler would put so large a variable on the heap.
TEXT ·Grow(SB), 0, $4194304-0
	RET
