package main

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"os"

	"github.com/spf13/cobra"

	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/internal/launch"
	"github.com/commsvc/commsvc/internal/run"
)

func runCommand() *cobra.Command {
	var o run.Options
	cmd := &cobra.Command{
		Use:   "run [flags] PROGRAM [ARGUMENT...]",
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
			if err := cmp.Or(checkRanks(o.Ranks), checkNodes(&o, cmd.Flags().Changed("node-rank"))); err != nil {
				return err
			}
			exitStatus, err = run.Job(o, argv)
			return err
		},
	}
	cmd.Flags().SetInterspersed(false)
	cmd.Flags().IntVarP(&o.Ranks, "ranks", "n", 1, "the number of ranks on this node")
	cmd.Flags().IntVar(&o.Nodes, "nodes", 1, "the number of nodes, on each of which this command is run")
	cmd.Flags().IntVar(&o.NodeRank, "node-rank", 0, "this node's number among them, from 0")
	cmd.Flags().StringVar(&o.Rendezvous, "rendezvous", "", "HOST:PORT on one of the nodes, where they meet (default $COMMSVC_RENDEZVOUS); they need the same $COMMSVC_SECRET")
	cmd.Flags().BoolVar(&o.MPS, "mps", false, "run under a private MPS server, so that ranks share a GPU without taking turns")
	cmd.Flags().BoolVar(&o.NCCL, "nccl", false, "put commsvc in NCCL's place, and give LOCAL_RANK modulo the number of GPUs")
	cmd.Flags().BoolVar(&o.MPI, "mpi", false, "take over the collectives of an MPI job: commsvc run --mpi mpirun -n 4 ./app")
	cmd.ValidArgsFunction = completeProgram
	return cmd
}

func checkNodes(o *run.Options, placed bool) error {
	if o.Nodes > 1 {
		o.Rendezvous = cmp.Or(o.Rendezvous, os.Getenv("COMMSVC_RENDEZVOUS"))
	}
	switch {
	case o.Nodes < 1 || o.Nodes > collectives.MaxRanks:
		return fmt.Errorf("--nodes takes 1 to %d, not %d", collectives.MaxRanks, o.Nodes)
	case o.NodeRank < 0 || o.NodeRank >= o.Nodes:
		return fmt.Errorf("--node-rank takes 0 to %d with --nodes %d, not %d", o.Nodes-1, o.Nodes, o.NodeRank)
	case o.Nodes == 1:
		return nil
	case o.MPI:
		return errors.New("with --mpi, the MPI's launcher places the ranks, as in: mpirun -H a,b commsvc run --mpi ./app")
	case !placed || o.Rendezvous == "":
		return errors.New("--nodes needs --node-rank and --rendezvous, as in: commsvc run --nodes 2 --node-rank 0 --rendezvous node0:29400 -n 4 ./app")
	}
	// The port is what tells two jobs' launchers apart.
	if r, err := launch.ParseRendezvous(o.Rendezvous); err != nil {
		return fmt.Errorf("--rendezvous %w", err)
	} else if r.Port == 0 {
		return fmt.Errorf("--rendezvous needs a free port too, as in %s", net.JoinHostPort(r.Host, "29400"))
	}
	return nil
}

func checkRanks(n int) error {
	if n < 1 || n > collectives.MaxRanks {
		return fmt.Errorf("-n takes 1 to %d ranks, not %d", collectives.MaxRanks, n)
	}
	return nil
}
