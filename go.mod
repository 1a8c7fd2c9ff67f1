module github.com/commsvc/commsvc

go 1.26.0

require (
	github.com/NVIDIA/go-nvml v0.13.5-0
	github.com/spf13/cobra v1.10.2
	github.com/spf13/pflag v1.0.9
	golang.org/x/sys v0.50.0
	google.golang.org/protobuf v1.36.12
)

require github.com/inconshreveable/mousetrap v1.1.0 // indirect

tool google.golang.org/protobuf/cmd/protoc-gen-go
