package main

import (
	"errors"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/internal/run"
)

func runCommand() *cobra.Command {
	var o run.Options
	cmd := &cobra.Command{
		Use:   "run [-n N] PROGRAM [ARGUMENT...]",
		Short: "Start N ranks of a program on this node",
		Long: "Start N ranks of a program on this node, with torchrun's variables set. Their output and the\n" +
			"signals sent to this command are forwarded. When a rank fails, the rest are stopped and its\n" +
			"exit status is returned.",
		RunE: func(cmd *cobra.Command, argv []string) (err error) {
			if len(argv) == 0 {
				return errors.New("name a program, as in: commsvc run -n 4 python train.py")
			}
			if o.MPI && cmd.Flags().Changed("ranks") {
				return errors.New("with --mpi, the MPI's launcher starts the ranks, as in: commsvc run --mpi mpirun -n 4 ./app")
			}
			if err := checkRanks(o.Ranks); err != nil {
				return err
			}
			exitStatus, err = run.Job(o, argv)
			return err
		},
	}
	cmd.Flags().SetInterspersed(false)
	cmd.Flags().IntVarP(&o.Ranks, "ranks", "n", 1, "the number of ranks")
	cmd.Flags().BoolVar(&o.MPS, "mps", false, "run under a private MPS server, so that ranks share a GPU without taking turns")
	cmd.Flags().BoolVar(&o.NCCL, "nccl", false, "put commsvc in NCCL's place, and give LOCAL_RANK modulo the number of GPUs")
	cmd.Flags().BoolVar(&o.MPI, "mpi", false, "take over the collectives of an MPI job: commsvc run --mpi mpirun -n 4 ./app")
	return cmd
}

func checkRanks(n int) error {
	if n < 1 || n > collectives.MaxRanks {
		return fmt.Errorf("-n takes 1 to %d ranks, not %d", collectives.MaxRanks, n)
	}
	return nil
}
