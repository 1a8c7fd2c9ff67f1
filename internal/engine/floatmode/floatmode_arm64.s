#include "textflag.h"

// func Usual() bool
TEXT ·Usual(SB), NOSPLIT, $0-1
	MRS  FPCR, R0
	TST  $0x7ffffff, R0
	CSET EQ, R0
	MOVB R0, ret+0(FP)
	RET
