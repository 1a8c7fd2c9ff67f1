package wire

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/commsvc/commsvc/internal/fault"
	"github.com/commsvc/commsvc/shm"
)

// If this fails, the layout has changed, and Version must too.
func TestLayoutOfThisVersion(t *testing.T) {
	assert.Equal(t,
		[]int{2, 248, 1024, 117800, 337248256, 260},
		[]int{Version, shm.SizeOf[Description](), shm.SizeOf[Slot](), shm.SizeOf[mailboxHead](), int(MailboxBytes()), shm.SizeOf[BoardHead]()})
}

func TestFailureNoteIsCutToFit(t *testing.T) {
	var note FailureNote
	assert.Nil(t, note.Get())
	note.Set(fault.New(fault.Aborted, "x%s", strings.Repeat("é", 1000)))
	assert.Equal(t, "x"+strings.Repeat("é", 509)+`\xc3`, NewFailure(note.Get()).GetText())
	note.Set(fault.New(fault.Timeout, "short"))
	assert.Equal(t, fault.New(fault.Timeout, "short"), note.Get())
}

func TestScope(t *testing.T) {
	for cgroups, want := range map[string]string{
		"0::/user.slice/user-1000.slice/session-3.scope\n":                      "/user.slice/user-1000.slice",
		"0::/system.slice/slurmstepd.scope/job_9/step_0/user/task_3\n":          "/system.slice/slurmstepd.scope/job_9/step_0",
		"5:devices:/slurm/uid_1/job_9/step_1/task_0\n4:memory:/own\n0::/init\n": "/slurm/uid_1/job_9/step_1\n/init",
		"0::/system.slice/trainer.service\n":                                    "/system.slice/trainer.service",
	} {
		assert.Equal(t, want, scope(cgroups))
	}
}

func TestFolderMustBePrivate(t *testing.T) {
	folder := filepath.Join(t.TempDir(), "sockets")
	require.NoError(t, makePrivate(folder))
	require.NoError(t, os.Symlink(folder, folder+"-link"))
	assert.Error(t, makePrivate(folder+"-link"))
	require.NoError(t, os.Chmod(folder, 0o750))
	assert.ErrorContains(t, makePrivate(folder), "not a private folder")
}

func TestTryLock(t *testing.T) {
	path := filepath.Join(t.TempDir(), "lock")
	unlock, err := TryLock(path)
	require.NoError(t, err)
	_, err = TryLock(path)
	assert.ErrorIs(t, err, ErrLocked)
	unlock()
	assert.NoFileExists(t, path)
}

func TestDesksFillWholeCacheLines(t *testing.T) {
	assert.Equal(t, []int{128, 512, 64, 270848}, []int{shm.SizeOf[Cell](), shm.SizeOf[Desk](), shm.SizeOf[Letter](), shm.SizeOf[Chute]()})
}

func TestLastRoundFollowsTradedCells(t *testing.T) {
	for _, ranks := range []int{2, 3} {
		d := Desks{Desks: make([]Desk, ranks)}
		for round := uint64(1); round < 9; round++ {
			for rank := range ranks {
				assert.Equal(t, round-1, d.LastRound(rank))
				d.Cell(rank, round).Mark.Store(round*Phases + Reached)
				assert.Equal(t, round, d.LastRound(rank))
			}
		}
	}
}
