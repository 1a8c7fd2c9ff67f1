package wire

import (
	"cmp"
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/commsvc/commsvc/internal/settings"
	"github.com/commsvc/commsvc/internal/stdfd"
)

// The longest path that fits a sockaddr_un.
const maxSocketPath = 107

// SocketPath returns where this process meets its sidecar, and makes the folder if need be.
// `chosen` is a flag's value, which comes before $COMMSVC_SOCKET.
// The default is one sidecar for each user, protocol version, MPS server and group of processes that the system stops together.
func SocketPath(chosen string, env settings.Env) (string, error) {
	defer stdfd.Reserve()()
	if chosen = cmp.Or(chosen, env.Text("COMMSVC_SOCKET")); chosen != "" {
		path, err := filepath.Abs(chosen)
		if err != nil {
			return "", err
		}
		if len(path) > maxSocketPath {
			return "", fmt.Errorf("the socket path %q is longer than %d bytes: choose a shorter one", path, maxSocketPath)
		}
		return path, os.MkdirAll(filepath.Dir(path), 0o700)
	}
	// Not $TMPDIR or $XDG_RUNTIME_DIR, which differ between processes that must find each other.
	folder := fmt.Sprintf("/tmp/commsvc-%d", os.Geteuid())
	if err := makePrivate(folder); err != nil {
		return "", fmt.Errorf("%w: remove it, or set COMMSVC_SOCKET", err)
	}
	cgroups, _ := os.ReadFile("/proc/self/cgroup")
	key := sha256.Sum256([]byte(scope(string(cgroups)) + "\n" + env.Text("CUDA_MPS_PIPE_DIRECTORY")))
	return fmt.Sprintf("%s/v%d-%x.sock", folder, Version, key[:6]), nil
}

func makePrivate(folder string) error {
	if err := os.Mkdir(folder, 0o700); err != nil && !errors.Is(err, fs.ErrExist) {
		return err
	}
	info, err := os.Lstat(folder)
	if err != nil {
		return err
	}
	if !info.IsDir() || info.Mode().Perm()&0o077 != 0 || int(info.Sys().(*syscall.Stat_t).Uid) != os.Geteuid() {
		return fmt.Errorf("%s is not a private folder of this user", folder)
	}
	return nil
}

// Slurm gives each task of a step a cgroup, and systemd each of a user's terminals. Those
// processes expect to meet.
var sharedCgroup = regexp.MustCompile(`^.*?/(step_[^/]+|user-\d+\.slice)(/|$)`)

// scope reduces /proc/self/cgroup to the groups that decide a process's lifetime and its GPUs.
func scope(cgroups string) string {
	var kept []string
	for line := range strings.Lines(cgroups) {
		fields := strings.SplitN(strings.TrimSpace(line), ":", 3)
		if len(fields) < 3 || fields[1] != "" && fields[1] != "devices" {
			continue
		}
		path := fields[2]
		if prefix := sharedCgroup.FindString(path); prefix != "" {
			path = strings.TrimSuffix(prefix, "/")
		}
		kept = append(kept, path)
	}
	return strings.Join(kept, "\n")
}

// ErrLocked is TryLock's error while another process holds the lock.
var ErrLocked = errors.New("locked by another process")

// TryLock takes an exclusive lock, which ends with unlock or with the process. Its file exists only
// while it is held, or after its holder was killed.
func TryLock(path string) (unlock func(), err error) {
	defer stdfd.Reserve()()
	for {
		file, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE|unix.O_NOFOLLOW, 0o600)
		if err != nil {
			return nil, err
		}
		if err := unix.Flock(int(file.Fd()), unix.LOCK_EX|unix.LOCK_NB); err != nil {
			_ = file.Close()
			if errors.Is(err, unix.EWOULDBLOCK) {
				return nil, ErrLocked
			}
			return nil, fmt.Errorf("cannot lock %s: %w", path, err)
		}
		// The previous holder may have removed the file since it was opened.
		held, _ := file.Stat()
		if named, err := os.Stat(path); err == nil && os.SameFile(held, named) {
			return func() {
				_ = os.Remove(path)
				_ = file.Close()
			}, nil
		}
		_ = file.Close()
	}
}

// Abandoned reports whether path is a socket that nothing listens on.
func Abandoned(path string) bool {
	if info, err := os.Lstat(path); err != nil || info.Mode().Type() != fs.ModeSocket {
		return false
	}
	conn, err := net.Dial(Network, path)
	if err == nil {
		_ = conn.Close()
	}
	return errors.Is(err, syscall.ECONNREFUSED)
}

// Claim takes the lock under which alone a socket is made or removed. It waits a moment for a holder
// that is not serving, such as a sidecar that is dying.
func Claim(path string) (unlock func(), err error) {
	const pause, tries = 2 * time.Millisecond, 50
	for range tries {
		if unlock, err = TryLock(path + ".lock"); !errors.Is(err, ErrLocked) {
			break
		}
		if _, missing := os.Lstat(path); missing == nil && !Abandoned(path) {
			break
		}
		time.Sleep(pause)
	}
	return unlock, err
}

// Sweep removes the files of a sidecar that was killed, and touches no others.
func Sweep(path string) {
	if unlock, err := Claim(path); err == nil {
		if Abandoned(path) {
			_ = os.Remove(path)
		}
		SweepStart(path)
		unlock()
	}
}

// LockStart takes the lock of the one process that starts a socket's sidecar.
func LockStart(path string) (unlock func(), err error) { return TryLock(path + ".start") }

// SweepStart removes that lock if its holder was killed.
func SweepStart(path string) {
	if unlock, err := LockStart(path); err == nil {
		unlock()
	}
}
