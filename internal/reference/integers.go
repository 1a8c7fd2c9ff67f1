package reference

import (
	"math/big"

	"github.com/commsvc/commsvc/collectives"
)

func unsigned(b []byte) uint64 {
	var v uint64
	for i, x := range b {
		v |= uint64(x) << (8 * i)
	}
	return v
}

func signed(b []byte) int64 {
	unused := 64 - 8*len(b)
	return int64(unsigned(b)) << unused >> unused
}

func put(out []byte, v uint64) {
	for i := range out {
		out[i] = byte(v >> (8 * i))
	}
}

func truth(b bool) uint64 {
	if b {
		return 1
	}
	return 0
}

func reduceIntegers(op collectives.Op, isSigned bool, in [][]byte, out []byte) {
	value := func(b []byte) *big.Int {
		if isSigned {
			return big.NewInt(signed(b))
		}
		return new(big.Int).SetUint64(unsigned(b))
	}
	if op == collectives.LAnd || op == collectives.LOr || op == collectives.LXor {
		reduceBools(op, in, out)
		return
	}
	total := value(in[0])
	for _, b := range in[1:] {
		switch x := value(b); {
		case op == collectives.Sum, op == collectives.Avg, op == collectives.WrappedAvg:
			total.Add(total, x)
		case op == collectives.Prod:
			total.Mul(total, x)
		case op == collectives.BAnd:
			total.And(total, x)
		case op == collectives.BOr:
			total.Or(total, x)
		case op == collectives.BXor:
			total.Xor(total, x)
		case op == collectives.Min && x.Cmp(total) < 0, op == collectives.Max && x.Cmp(total) > 0:
			total = x
		}
	}
	wrap := func() { put(out, total.And(total, new(big.Int).SetUint64(^uint64(0))).Uint64()) }
	if op == collectives.WrappedAvg {
		wrap()
		total = value(out)
	}
	if op == collectives.Avg || op == collectives.WrappedAvg {
		total.Quo(total, big.NewInt(int64(len(in))))
	}
	wrap()
}

func reduceBools(op collectives.Op, in [][]byte, out []byte) {
	trues := 0
	for _, b := range in {
		trues += int(truth(unsigned(b) != 0))
	}
	switch op {
	case collectives.LOr, collectives.BOr, collectives.Sum, collectives.Max:
		put(out, truth(trues > 0))
	case collectives.LXor, collectives.BXor:
		put(out, truth(trues%2 == 1))
	default:
		put(out, truth(trues == len(in)))
	}
}
