package main

import (
	"cmp"
	"fmt"
	"os"
	"os/signal"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/commsvc/commsvc/internal/fault"
	"github.com/commsvc/commsvc/internal/top"
	"github.com/commsvc/commsvc/internal/wire"
)

const socketUsage = "the sidecar's socket (default $COMMSVC_SOCKET, or the one that ranks look for)"

func findSocket(flag string) (string, error) {
	return wire.SocketPath(cmp.Or(flag, os.Getenv("COMMSVC_SOCKET")), os.Getenv)
}

// otherSockets returns a hint at the sidecars of other cgroups and MPS servers, or nothing.
func otherSockets(socket string) string {
	beside, _ := filepath.Glob(filepath.Join(filepath.Dir(socket), "v*.sock"))
	underMPS, _ := filepath.Glob("/tmp/commsvc-mps-*/sidecar")
	others := slices.DeleteFunc(slices.Concat(beside, underMPS), func(path string) bool { return path == socket })
	if len(others) == 0 {
		return ""
	}
	return "; try --socket with " + fault.Plain(strings.Join(others, " or "))
}

func topCommand() *cobra.Command {
	var o top.Options
	cmd := &cobra.Command{
		Use:   "top",
		Short: "Show jobs, ranks, and who waits for whom",
		Long:  "Show jobs, ranks, and who waits for whom. Without a terminal, print a view in each interval.",
		Args:  cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) (err error) {
			if o.Interval < 10*time.Millisecond {
				return fmt.Errorf("--interval takes a time of 10ms or more, not %v", o.Interval)
			}
			if o.Once && !cmd.Flags().Changed("interval") {
				o.Interval = 200 * time.Millisecond
			}
			if o.Socket, err = findSocket(o.Socket); err != nil {
				return err
			}
			o.Hint = func() string { return otherSockets(o.Socket) }
			ctx, stop := signal.NotifyContext(cmd.Context(), syscall.SIGINT, syscall.SIGTERM, syscall.SIGHUP)
			defer stop()
			if !o.Once && !o.JSON && term.IsTerminal(int(os.Stdout.Fd())) {
				return top.Live(ctx, o)
			}
			return top.Print(ctx, os.Stdout, o)
		},
	}
	flags := cmd.Flags()
	flags.StringVar(&o.Socket, "socket", "", socketUsage)
	flags.DurationVar(&o.Interval, "interval", time.Second, "the time between views, over which throughput is measured; 200ms with --once")
	flags.BoolVar(&o.Once, "once", false, "print one view and exit")
	flags.BoolVar(&o.JSON, "json", false, "print each view as a line of JSON")
	return cmd
}
