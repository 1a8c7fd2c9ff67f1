#include "textflag.h"

// func streamLines(to, from, ahead uintptr, lines uint64)
TEXT ·streamLines(SB), NOSPLIT, $0-32
	MOVQ to+0(FP), DI
	MOVQ from+8(FP), SI
	MOVQ ahead+16(FP), DX
	MOVQ lines+24(FP), CX

line:
	PREFETCHT1 (DX)

	MOVOU  (SI), X0
	MOVOU  16(SI), X1
	MOVOU  32(SI), X2
	MOVOU  48(SI), X3
	MOVNTO X0, (DI)
	MOVNTO X1, 16(DI)
	MOVNTO X2, 32(DI)
	MOVNTO X3, 48(DI)
	ADDQ   $64, SI
	ADDQ   $64, DI
	ADDQ   $64, DX
	DECQ   CX
	JNZ    line

	// Unlike other stores, these could pass the one that publishes them.
	SFENCE
	RET

// func Publish(word *atomic.Uint64, value uint64)
TEXT ·Publish(SB), NOSPLIT, $0-16
	MOVQ  word+0(FP), AX
	MOVQ  value+8(FP), BX
	MOVQ  BX, (AX)
	XCHGQ BX, value+8(FP) // a full fence
	RET

// func Prefetch(addr uintptr)
TEXT ·Prefetch(SB), NOSPLIT, $0-8
	MOVQ       addr+0(FP), AX
	PREFETCHT0 (AX)
	RET

// func PrefetchForWrite(addr uintptr)
TEXT ·PrefetchForWrite(SB), NOSPLIT, $0-8
	MOVQ addr+0(FP), AX
	BYTE $0x0f; BYTE $0x0d; BYTE $0x08 // PREFETCHW (AX), which the assembler lacks
	RET

// func vendor() uint32
TEXT ·vendor(SB), NOSPLIT, $0-4
	XORL AX, AX
	CPUID
	MOVL BX, ret+0(FP)
	RET

// func Relax()
TEXT ·Relax(SB), NOSPLIT, $0-0
	PAUSE
	RET
