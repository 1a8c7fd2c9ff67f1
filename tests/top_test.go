package tests

import (
	"debug/buildinfo"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/internal/client"
	"github.com/commsvc/commsvc/internal/fault"
	"github.com/commsvc/commsvc/internal/observe"
	"github.com/commsvc/commsvc/internal/scratch"
)

// hostileName is a name with all that a terminal, a log, a label or a markup language could act on.
const hostileName, plainName = "a\x1b[2J\n\t\"\xff\u009b\u202e[red]b", `a\x1b[2J\n\t"\xff\u009b\u202e[red]b`

func requirePlain(t *testing.T, text string) {
	t.Helper()
	for line := range strings.SplitSeq(text, "\n") {
		require.Equal(t, fault.Plain(line), line)
	}
}

// top returns what `commsvc top --json` says.
func (s *site) top() (report observe.Report) {
	output := s.mustRun(command(), "top", "--once", "--json", "--interval", "10ms")
	requirePlain(s.t, output)
	require.NoError(s.t, json.Unmarshal([]byte(output), &report), output)
	return report
}

func (s *site) topText() string {
	output := s.mustRun(command(), "top", "--once", "--interval", "10ms")
	requirePlain(s.t, output)
	return output
}

func (s *site) log() string {
	text, _ := os.ReadFile(s.dir + "/log")
	return string(text)
}

func TestTopShowsWhoWaitsForWhom(t *testing.T) {
	newSite(t).runRanks(3, func(r *rank) {
		if r.me == 0 {
			// The others have not joined yet, and there may be no sidecar.
			go func() {
				defer r.signal("seen joining")
				eventually(r.T, "the join shows", func() bool {
					output, _ := r.site.run(command(), "top", "--once", "--interval", "10ms")
					return strings.Contains(output, `joining "`+plainName+`", 3 ranks: ranks 1, 2 not joined yet`)
				})
			}()
		} else {
			r.await("seen joining")
		}
		c, s := r.join(hostileName), r.stream(scratch.HostStream)
		x, release := r.prepare(sumOf(1000), scratch.Host, 1), func() {}
		if r.me == 1 {
			release = r.hold(s)
		}
		if r.me < 2 {
			r.ok(x.issue(c, s))
		}
		if r.meet("called"); r.me == 2 {
			var ranks []observe.Rank
			eventually(r.T, "the wait has a clock", func() bool {
				ranks = r.site.top().Communicators[0].Ranks
				return len(ranks[0].Pending) > 0 && ranks[0].Pending[0].WaitedSeconds > 0 && len(ranks[1].Pending) > 0
			})
			const reason = "rank 2: not called; rank 1: stream not there yet"
			ranks[0].Pending[0].WaitedSeconds = 0
			require.Equal(r, []observe.Pending{{Operation: "allreduce #1", Bytes: 4000, WaitsFor: []int{1, 2}, Reason: reason}}, ranks[0].Pending)
			require.Equal(r, "its own stream has not got there", ranks[1].Pending[0].Reason)
			require.Equal(r, []string{observe.Waiting, observe.Working, observe.Idle}, []string{ranks[0].State, ranks[1].State, ranks[2].State})
			require.Equal(r, os.Getpid(), ranks[2].PID)
			text := r.site.topText()
			require.Contains(r, text, `job 1, communicator 1 "`+plainName+`", 3 ranks`)
			require.Regexp(r, `rank 0 is in allreduce #1 for \S+s \(`+reason, text)

			r.ok(syscall.Kill(ranks[0].PID, syscall.SIGSTOP))
			eventually(r.T, "it shows as stopped", func() bool { return r.site.top().Communicators[0].Ranks[0].State == observe.Stopped })
			r.ok(syscall.Kill(ranks[0].PID, syscall.SIGCONT))
			r.ok(x.issue(c, s))
		}
		r.meet("seen")
		release()
		r.ok(r.synchronize(s))
		x.check()
	})
}

func TestTopShowsADeadlock(t *testing.T) {
	newSite(t).runRanks(2, func(r *rank) {
		comms, s := []*client.Comm{r.join("first"), r.join("second")}, r.stream(scratch.HostStream)
		r.ok(comms[r.me].Issue(barrier, 0, 0, s))
		r.ok(comms[1-r.me].Issue(barrier, 0, 0, s))
		eventually(r.T, "it shows", func() bool { return strings.Contains(r.site.topText(), "This is a deadlock: ") })
		var deadlock string
		eventually(r.T, "it shows in JSON", func() bool { deadlock = r.site.top().Communicators[0].Deadlock; return deadlock != "" })
		require.Contains(r, deadlock, `"first" waits in barrier #1 for rank 1`)
		require.Contains(r, deadlock, `"second" waits in barrier #1 for rank 0`)
		r.meet("seen")
		comms[0].Abort()
		comms[1].Abort()
	})
}

// A call stays at the desks only for a moment, so the late rank looks until it has caught one there.
func TestTopShowsARankThatWaitsAtTheDesks(t *testing.T) {
	newSite(t, withShortcuts).runRanks(2, func(r *rank) {
		v := r.hostScene("desks", 0)
		watcher, err := observe.Open(r.site.socket(), false)
		r.ok(err)
		flag := v.room(1)
		for name, call := range []func(){
			func() {
				r.ok(v.c.Issue(collectives.Call{Kind: collectives.Bcast, Count: 1, Type: collectives.Byte, Root: 1}, flag.addr(), flag.addr(), blocking))
			},
			func() { v.call([]client.End{flag.from(1, 5), flag.to(0, 5)}[r.me]) },
		} {
			r.ok(flag.buffer.Write(parcelGuard, []byte{0}))
			eventually(r.T, "it is caught", func() bool {
				if r.me == 1 {
					report, err := watcher.Report()
					r.ok(err)
					if p := report.Communicators[0].Ranks[0].Pending; len(p) > 0 && p[0].Shortcut && len(p[0].WaitsFor) > 0 &&
						strings.HasPrefix(p[0].Operation, []string{"bcast #", "recv #"}[name]) {
						require.Equal(r, []int{1}, p[0].WaitsFor)
						r.ok(flag.buffer.Write(parcelGuard, []byte{1}))
					}
				}
				call()
				return r.read(flag.buffer, parcelGuard+1)[parcelGuard] == 1
			})
		}
	})
}

func TestEveryPathIsCountedOnce(t *testing.T) {
	needGPU(t)
	newSite(t, withShortcuts).runRanks(1, func(r *rank) {
		const count = 1 << 18
		c := r.join("paths")
		for _, p := range []path{
			{scratch.Device, scratch.HostStream}, {lendable, scratch.HostStream}, {scratch.Managed, scratch.HostStream},
			{scratch.Host, scratch.Blocking},
		} {
			x, s := r.prepare(sumOf(count), p.memory, 1), r.stream(p.order)
			r.ok(x.finish(c, s))
			r.ok(x.finish(c, s))
		}
		v := &scene{rank: r, path: hostPaths[0], c: c, s: blocking}
		v.call(v.letter(1, 100).to(0, 3), v.room(200).from(0, 3))

		var endpoints []*client.Comm
		w, err := c.CreateEndpoints(2, func(made []*client.Comm) { endpoints = made })
		r.ok(err)
		r.ok(w.Run())
		r.ok(endpoints[0].SetName("renamed"))
		var group client.Group
		s := r.stream(scratch.CUDAStream)
		for i, e := range endpoints {
			x := r.prepareAs(i, 2, sumOf(count), scratch.Device, 1)
			w, err := e.Collective(x.call, collectives.Arguments{Addrs: [2]uintptr{x.send.Addr, x.recv.Addr}}, s)
			r.ok(err)
			r.ok(group.Add(w))
		}
		r.ok(group.End())
		r.ok(r.synchronize(s))

		two := observe.Count{Operations: 2, Bytes: 2 * 4 * count}
		want := observe.Totals{
			observe.GPU: two, observe.CPU: two, observe.ProcessShortcut: two,
			observe.Staged:       two.Plus(observe.Count{Operations: 1, Bytes: 144}), // create_endpoints
			observe.HostShortcut: two.Plus(observe.Count{Operations: 2, Bytes: 200}),
		}
		report := r.site.top()
		require.Equal(r, want, report.Totals)
		require.Equal(r, 1, report.Processes)
		child := report.Communicators[1]
		require.Equal(r, []any{"renamed", uint64(1), observe.Totals{observe.ProcessShortcut: two}}, []any{child.Name, child.Job, child.Totals})

		// The totals outlast their communicators, and a reused mailbox starts afresh.
		for _, ended := range append(endpoints, c) {
			r.ok(ended.Free())
		}
		r.join("next")
		eventually(r.T, "they have ended", func() bool { report = r.site.top(); return len(report.Communicators) == 1 })
		require.Equal(r, want, report.Totals)
	})
}

func TestLastCallsAreShownOnFailure(t *testing.T) {
	s := newSite(t, withShortcuts, "COMMSVC_LOG_FORMAT=json")
	s.serve()
	outputs := s.runRanks(2, func(r *rank) {
		c := r.join(hostileName)
		for range 20 {
			r.ok(c.Issue(barrier, 0, 0, blocking))
		}
		r.fails(r.prepare(sumOf(uint64(10+r.me)), scratch.Host, 1).finish(c, blocking), fault.Mismatch)
	})
	eventually(t, "it has ended", func() bool { return strings.Contains(s.log(), `"msg":"ended"`) })
	report, text := s.top(), s.topText()
	require.Equal(t, map[string]uint64{"mismatch": 1}, report.Failed)
	require.Contains(t, text, `failed: job 1, communicator 1 "`+plainName+`": in operation #21 the ranks disagree`)

	requirePlain(t, s.log())
	logged := map[any]any{}
	for line := range strings.Lines(s.log()) {
		var entry map[string]any
		require.NoError(t, json.Unmarshal([]byte(line), &entry), line)
		if entry["msg"] == "last calls" {
			require.Equal(t, []any{plainName, "WARN"}, []any{entry["name"], entry["level"]})
			logged[entry["of"]] = entry["calls"]
		}
	}
	for rank, output := range outputs {
		end := fmt.Sprintf("barrier #19; barrier #20; allreduce #21 of %d B", 40+4*rank)
		requirePlain(t, strings.ReplaceAll(output, "\t", ""))
		require.Regexp(t, "\n  this rank's last calls: barrier #14; .*"+end+"\n", output)
		require.Regexp(t, "^barrier #6; .*"+end+"$", logged[fmt.Sprint("rank ", rank)])
		require.Regexp(t, fmt.Sprintf("rank %d last called: .*%s\n", rank, end), text)
	}
}

func TestTopShowsGPUs(t *testing.T) {
	needFakeGPU(t)
	newSite(t, "LD_LIBRARY_PATH="+filepath.Join(root, "build/test/fakenvml")).runRanks(1, func(r *rank) {
		r.join("gpus")
		r.Setenv("FAKE_NVML_PROCESS", fmt.Sprint(os.Getpid()))
		text := r.site.topText()
		require.Regexp(r, `0 +fake GPU 0 +1.0 GiB of 16.0 GiB +25%\n1 +fake GPU 1 +2.0 GiB of 16.0 GiB +-\n`, text)
		require.Regexp(r, fmt.Sprintf(`0 +%d +suite +idle .* 300.0 MiB on 0`, os.Getpid()), text)
		r.Setenv("FAKE_NVML_NO_INIT", "1")
		require.NotContains(r, r.site.topText(), "fake GPU")
	})
}

// terminal returns the program's end of a new one, its keyboard, and what has been written to it.
func terminal(t *testing.T) (tty, keyboard *os.File, screen func() string) {
	keyboard, err := os.OpenFile("/dev/ptmx", os.O_RDWR|unix.O_NOCTTY, 0)
	require.NoError(t, err)
	fd := int(keyboard.Fd())
	require.NoError(t, unix.IoctlSetPointerInt(fd, unix.TIOCSPTLCK, 0))
	require.NoError(t, unix.IoctlSetWinsize(fd, unix.TIOCSWINSZ, &unix.Winsize{Row: 40, Col: 160}))
	number, err := unix.IoctlGetInt(fd, unix.TIOCGPTN)
	require.NoError(t, err)
	tty, err = os.OpenFile(fmt.Sprint("/dev/pts/", number), os.O_RDWR|unix.O_NOCTTY, 0)
	require.NoError(t, err)
	var written []byte
	var mu sync.Mutex
	go func() {
		for chunk := make([]byte, 4096); ; {
			n, err := keyboard.Read(chunk)
			if err != nil {
				return
			}
			mu.Lock()
			written = append(written, chunk[:n]...)
			mu.Unlock()
		}
	}()
	return tty, keyboard, func() string {
		mu.Lock()
		defer mu.Unlock()
		return string(written)
	}
}

func TestLiveTopWaitsForASidecarAndTakesKeys(t *testing.T) {
	newSite(t, "TERM=xterm", "LC_ALL=C.UTF-8").runRanks(1, func(r *rank) {
		tty, keyboard, screen := terminal(r.T)
		cmd := r.site.command(command(), "top", "--interval", "20ms")
		cmd.Stdin, cmd.Stdout, cmd.Stderr, cmd.SysProcAttr = tty, tty, tty, &syscall.SysProcAttr{Setsid: true, Setctty: true}
		r.ok(cmd.Start())
		// Only the cells that change are drawn, so these are single words on lines that were blank.
		shows := func(word string) { eventually(r.T, word, func() bool { return strings.Contains(screen(), word) }) }
		press := func(key string) {
			_, err := io.WriteString(keyboard, key)
			r.ok(err)
		}
		shows("running")
		r.ok(r.join(hostileName).Issue(barrier, 0, 0, blocking))
		shows(`\xff\u009b\u202e[red]b`)
		press("c")
		shows("called:")
		press("q")
		r.ok(cmd.Wait())
	})
}

func TestWatchersAreBoundedAndKeepNoSidecar(t *testing.T) {
	s := newSite(t)
	sidecar := s.serve()
	var err error
	for watchers := 0; err == nil; watchers++ {
		require.LessOrEqual(t, watchers, 32)
		var stream *observe.Stream
		if stream, err = observe.Open(s.socket(), watchers == 0); err == nil {
			defer stream.Close()
		}
		if watchers == 0 {
			output, status := s.run(command(), "trace", "-o", s.dir+"/trace")
			require.Equal(t, []any{1, "commsvc trace: another trace of this sidecar is running\n"}, []any{status, output})
		}
	}
	require.ErrorContains(t, err, "32 watchers already")
	eventually(t, "they are not clients", func() bool { return s.status().GetSessions() == 1 })

	require.NoError(t, sidecar.Process.Signal(syscall.SIGSTOP))
	eventually(t, "it stops", func() bool { return state(sidecar.Process.Pid) == "T" })
	output, status := s.run(command(), "top", "--once")
	require.NoError(t, sidecar.Process.Signal(syscall.SIGCONT))
	assert.Equal(t, 1, status)
	assert.Contains(t, output, "it is stopped or frozen")

	require.NoError(t, sidecar.Process.Signal(syscall.SIGTERM))
	require.NoError(t, sidecar.Wait())
}

func TestObservingCommandsRefuseBadInput(t *testing.T) {
	s := newSite(t)
	for args, want := range map[string]string{
		"top --once":                "no sidecar is running at " + s.socket(),
		"top --interval 0":          "--interval takes a time of 10ms or more",
		"trace":                     "start the job first",
		"trace -d -1s":              "--duration takes a time of 0 or more",
		"trace no-such-program":     "not found",
		"doctor --skip everything":  "--skip takes some of limits, ",
		"serve --log-format xml":    "set it to text or json",
		"serve --metrics localhost": "is not a port such as 9464",
	} {
		output, status := s.run(command(), strings.Fields(args)...)
		assert.Equal(t, 1, status, args)
		assert.Contains(t, output, want)
	}
	assert.Empty(t, s.leftovers())
}

func TestLibraryHasNoneOfTheToolsDependencies(t *testing.T) {
	info, err := buildinfo.ReadFile(filepath.Join(root, "build/lib/libcommsvc.so"))
	require.NoError(t, err)
	var modules []string
	for _, m := range info.Deps {
		modules = append(modules, m.Path)
	}
	require.ElementsMatch(t, []string{"golang.org/x/sys", "google.golang.org/protobuf"}, modules)
}
