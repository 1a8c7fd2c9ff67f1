// Package kernels holds the GPU's code, as `make generate` has compiled it.
package kernels

import _ "embed" // for the PTX

// PTX is kernels.cu, which runs plans.
//
//go:embed kernels.ptx
var PTX string

// RankPTX is rank.cu.
//
//go:embed rank.ptx
var RankPTX string
