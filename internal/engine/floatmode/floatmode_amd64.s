#include "textflag.h"

// func Usual() bool
TEXT ·Usual(SB), NOSPLIT, $8-1
	STMXCSR (SP)
	MOVL    (SP), AX
	ANDL    $0xffc0, AX
	CMPL    AX, $0x1f80
	SETEQ   ret+0(FP)
	RET
