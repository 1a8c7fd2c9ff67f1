module github.com/commsvc/commsvc/examples/gorgonia

go 1.26.0

require (
	github.com/commsvc/commsvc v0.0.0
	gorgonia.org/cu v0.9.6
)

require (
	github.com/google/uuid v1.1.1 // indirect
	github.com/pkg/errors v0.9.1 // indirect
	golang.org/x/sys v0.50.0 // indirect
	google.golang.org/protobuf v1.36.12 // indirect
)

replace github.com/commsvc/commsvc => ../..
