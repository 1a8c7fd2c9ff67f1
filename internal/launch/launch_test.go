package launch

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/commsvc/commsvc/internal/fault"
)

func detect(variables string) (World, error) {
	env := map[string]string{}
	for entry := range strings.FieldsSeq(variables) {
		name, value, _ := strings.Cut(entry, "=")
		env[name] = value
	}
	return Detect(func(name string) string { return env[name] })
}

const (
	srun    = " SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_PROCID=1 SLURM_NTASKS=8 SLURM_STEP_NUM_TASKS=2 "
	mpirun  = " OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=3 PMIX_NAMESPACE=a "
	byHand  = " RANK=4 WORLD_SIZE=5 MASTER_ADDR=localhost MASTER_PORT=1 "
	elastic = byHand + " TORCHELASTIC_RUN_ID=none TORCHELASTIC_RESTART_COUNT=0 "
)

func TestInnermostLauncherCounts(t *testing.T) {
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	require.NoError(t, err)
	pmi := fmt.Sprintf(" PMI_RANK=3 PMI_SIZE=4 PMI_FD=%d ", pair[0])
	for variables, want := range map[string][2]int{
		"":                                {0, 1},
		"RANK=3":                          {0, 1},
		srun + "SLURM_STEP_ID=":           {0, 1},
		srun + "SLURM_STEP_ID=4294967290": {0, 1},
		srun:                              {1, 2},
		srun + pmi:                        {1, 2},
		srun + pmi + "MPI_LOCALNRANKS=4":  {3, 4},
		pmi:                               {3, 4},
		srun + mpirun + byHand:            {2, 3},
		srun + mpirun + elastic:           {4, 5},
		byHand:                            {4, 5},
	} {
		world, err := detect(variables)
		require.NoError(t, err, variables)
		assert.Equal(t, want, [2]int{world.Rank, world.Size}, variables)
	}
}

func TestJobsAreToldApart(t *testing.T) {
	jobs := map[string]bool{}
	all := []string{
		srun, srun + "SLURM_STEP_ID=1", srun + "SLURM_JOB_ID=8", mpirun, mpirun + "PMIX_NAMESPACE=b",
		elastic, elastic + "MASTER_PORT=2", elastic + "TORCHELASTIC_RESTART_COUNT=1",
	}
	for _, variables := range all {
		world, err := detect(variables)
		require.NoError(t, err)
		jobs[world.Job] = true
	}
	assert.Len(t, jobs, len(all))
}

func TestRefusals(t *testing.T) {
	for variables, want := range map[string]struct {
		code fault.Code
		says string
	}{
		srun + "SLURM_STEP_NUM_NODES=2":         {fault.Unsupported, "several nodes"},
		mpirun + "OMPI_COMM_WORLD_LOCAL_SIZE=2": {fault.Unsupported, "several nodes"},
		elastic + "LOCAL_WORLD_SIZE=1":          {fault.Unsupported, "several nodes"},
		"PMI_PORT=localhost:1 PMI_ID=0":         {fault.Unsupported, "-pmi-port"},
		byHand + "RANK=first":                   {fault.Arg, `RANK is "first"`},
		"RANK=0 WORLD_SIZE=2":                   {fault.Arg, "MASTER_PORT"},
		"PMI_RANK=0 PMI_SIZE=2 PMI_FD=999":      {fault.Arg, "was not passed on"},
	} {
		_, err := detect(variables)
		assert.Equal(t, want.code, fault.CodeOf(err), variables)
		assert.ErrorContains(t, err, want.says)
	}
}
