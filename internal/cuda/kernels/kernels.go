// Package kernels holds the sidecar's GPU kernels. It is apart from package cuda so that the
// library, which launches none of them, does not carry their PTX.
package kernels

import _ "embed" // for the PTX

// PTX is kernels.cu, compiled by `make generate`.
//
//go:embed kernels.ptx
var PTX string
