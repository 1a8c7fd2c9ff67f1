package main

import (
	"errors"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/internal/run"
)

func runCommand() *cobra.Command {
	var ranks int
	cmd := &cobra.Command{
		Use:   "run -n N PROGRAM [ARGUMENT...]",
		Short: "Start N ranks of a program on this node",
		Long: "Start N ranks of a program on this node, with torchrun's variables set. Their output and the\n" +
			"signals sent to this command are forwarded. When a rank fails, the rest are stopped and its\n" +
			"exit status is returned.",
		RunE: func(_ *cobra.Command, argv []string) (err error) {
			if len(argv) == 0 {
				return errors.New("name a program, as in: commsvc run -n 4 python train.py")
			}
			if err := checkRanks(ranks); err != nil {
				return err
			}
			exitStatus, err = run.Ranks(ranks, argv)
			return err
		},
	}
	cmd.Flags().SetInterspersed(false)
	cmd.Flags().IntVarP(&ranks, "ranks", "n", 1, "the number of ranks")
	return cmd
}

func checkRanks(n int) error {
	if n < 1 || n > collectives.MaxRanks {
		return fmt.Errorf("-n takes 1 to %d ranks, not %d", collectives.MaxRanks, n)
	}
	return nil
}
