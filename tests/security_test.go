package tests

import (
	"fmt"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/internal/client"
	"github.com/commsvc/commsvc/internal/fault"
	"github.com/commsvc/commsvc/internal/scratch"
	"github.com/commsvc/commsvc/internal/wire"
	"github.com/commsvc/commsvc/streams"
)

func TestAnotherUserIsRefused(t *testing.T) {
	if os.Geteuid() != 0 {
		skip(t, "only root can act as another user")
	}
	s := newSite(t)
	s.serve()
	s.runRanks(1, func(r *rank) {
		asNobody := func(body func()) {
			r.ok(syscall.Seteuid(65534))
			defer func() { r.ok(syscall.Seteuid(0)) }()
			body()
		}
		join := func() error {
			_, err := r.process.Join("foreign", 0, 1, client.DefaultConfig())
			return err
		}
		r.ok(os.Chmod(s.dir, 0o755))
		asNobody(func() { r.fails(join(), fault.Sidecar, "permission denied", "serves only its own user") })

		// With the socket left open to all, each side still refuses the other.
		r.ok(os.Chmod(s.socket(), 0o666))
		asNobody(func() {
			r.fails(join(), fault.Sidecar, "belongs to another user (uid 0)")
			fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_SEQPACKET, 0)
			r.ok(err)
			r.ok(unix.Connect(fd, &unix.SockaddrUnix{Name: s.socket()}))
			eventually(r.T, "the sidecar hangs up", func() bool {
				n, _, err := unix.Recvfrom(fd, make([]byte, 1), unix.MSG_DONTWAIT)
				return n == 0 && err == nil
			})
		})
		r.ok(join())
	})
	eventually(t, "it says so", func() bool {
		log, _ := os.ReadFile(s.dir + "/log")
		return strings.Contains(string(log), "another user (uid 65534)")
	})
}

// inContainers makes each process of the site's ranks pid 1 of its own namespaces, with a /dev/shm of 1 MiB
// and the site's folder mounted elsewhere.
func (s *site) inContainers() {
	if inRank() {
		return
	}
	s.wrapper = []string{needTool(s.t, "unshare"), "--user", "--map-root-user", "--pid", "--ipc", "--net", "--mount-proc", "--fork", "--kill-child", "sh", "-c",
		`mount -t tmpfs -o size=1m shm /dev/shm && mkdir /dev/shm/run && mount --bind "$SUITE_DIR" /dev/shm/run &&
		 COMMSVC_SOCKET=/dev/shm/run/socket exec "$@"`, "container"}
	probe := exec.Command(s.wrapper[0], append(s.wrapper[1:], "true")...)
	probe.Env = s.env
	if output, err := probe.CombinedOutput(); err != nil {
		skip(s.t, fmt.Sprintf("this machine allows no user namespaces: %s", output))
	}
}

func TestContainersShareASidecar(t *testing.T) {
	needGPU(t)
	s := newSite(t, "COMMSVC_COMMAND=/nonexistent")
	s.inContainers()
	s.serve()
	s.runRanks(3, func(r *rank) {
		require.Equal(r, 1, os.Getpid())
		c := r.join("containers")
		for _, p := range []path{hostPaths[0], hostPaths[1], {lendable, scratch.Blocking}, mainPaths[0]} {
			x := r.prepare(sumOf(1<<20), p.memory, 1)
			r.ok(x.finish(c, r.stream(p.order)))
			x.check()
		}
		if stats := c.Stats(); stats.OnGPU == 0 {
			require.Contains(r, stats.Reason, "the sidecar cannot import it")
		}
		if r.meet("done"); r.me == 1 {
			fmt.Print(lastWords)
			syscall.Exit(1) // pid 1 cannot kill itself
		}
		r.fails(c.Issue(barrier, 0, 0, streams.Blocking{}), fault.PeerLost, "rank 1 (pid ", "or 1 in its container")
		r.allreduce(r.shrink(c, 0, 2), scratch.Host, streams.Blocking{})
	})
}

func TestLimitsOfAProcess(t *testing.T) {
	s := newSite(t)
	s.serve()
	p := s.greet()
	defer p.Close()
	untilRefused := func(limit int, phrase string, ask func(i int) *wire.Reply) {
		for i := range limit {
			require.Nil(t, ask(i+1).GetFailure(), i)
		}
		assertRefused(t, ask(limit+1), fault.Unsupported, phrase)
	}

	mailbox := newMailbox(t)
	for i := range 4096 {
		waiting := joinRequest(fmt.Sprint(i), 0, 2)
		waiting.GetJoin().Member = uint64(i + 2)
		require.NoError(t, p.Send(waiting, mailbox.Extent.FD()))
	}
	assertRefused(t, p.ask(joinRequest("more", 0, 1), mailbox.Extent.FD()), fault.Unsupported, "at most 4096 communicators")

	const large = 1 << 39
	segment := newSegment(t, large)
	share := func(region int) *wire.Reply {
		return p.ask(&wire.Request{Body: &wire.Request_Share{Share: &wire.Share{Region: uint32(region), Size: large}}}, segment.FD())
	}
	if !raceEnabled { // whose address space is too small
		untilRefused(8, "at most 4096 GiB", share)
		p.ask(&wire.Request{Body: &wire.Request_Unshare{Unshare: &wire.Unshare{Region: 1}}}, wire.NoFD)
		assert.Nil(t, share(9).GetFailure())
	}

	s.runRanks(1, func(r *rank) { r.allreduce(r.join("another job"), scratch.Host, r.stream(scratch.HostStream)) })
}

func TestTooManyConnections(t *testing.T) {
	s := newSite(t)
	s.serve()
	for held := 0; ; held++ {
		p := s.dial()
		defer p.Close()
		reply := p.ask(&wire.Request{Body: &wire.Request_Hello{Hello: &wire.Hello{Version: wire.Version}}}, wire.NoFD)
		if reply.GetFailure() != nil || held == 64 {
			assertRefused(t, reply, fault.Unsupported, "at most 64 connections")
			assert.GreaterOrEqual(t, held, 63)
			return
		}
	}
}

func TestTooManyRequests(t *testing.T) {
	if testing.Short() {
		t.Skip("it is long")
	}
	newSite(t).runRanks(1, func(r *rank) {
		c := r.join("greedy")
		start := func() error {
			w, err := c.Messages(streams.Blocking{}, signalEnd(collectives.Receives, 0))
			r.ok(err)
			w.Detach()
			return w.Run()
		}
		for range wire.Slots {
			r.ok(start())
		}
		r.fails(start(), fault.Unsupported, "at most 65536 operations pending")
	})
}

// One never says hello, one never reads, and one has a ring that never empties.
func TestUnrulyClientsStallNoOtherJob(t *testing.T) {
	s := newSite(t, viaSidecar)
	if s.serve(); !inRank() {
		mute, deaf, busy := s.dial(), s.greet(), s.greet()
		defer mute.Close()
		defer deaf.Close()
		for sent := 0; deaf.Send(&wire.Request{Id: 1, Body: &wire.Request_Ping{Ping: &wire.Ping{}}}, wire.NoFD) == nil; sent++ {
			require.Less(t, sent, 1<<20, "it is dropped")
		}
		mailbox := newMailbox(t)
		for range mailbox.Posted.Items {
			mailbox.Posted.Push(wire.Cancel)
		}
		mailbox.Posted.Tail.Store(1<<32 - 1)
		require.NotNil(t, busy.ask(joinRequest("busy", 0, 1), mailbox.Extent.FD()).GetJoined())
		defer func() {
			busy.Close()
			eventually(t, "all is given back", func() bool { return s.status().GetCommunicators() == 0 })
		}()
	}
	s.runRanks(2, func(r *rank) { r.allreduce(r.join("calm"), scratch.Host, streams.Blocking{}) })
}

func TestAnotherRanksTextStaysPlain(t *testing.T) {
	s := newSite(t)
	s.serve()
	p, mailbox := s.greet(), newMailbox(t)
	defer p.Close()
	mailbox.Failure.Set(fault.New(fault.Aborted, "\x1b]0;é\a\n\u202e\xff"))
	require.NotNil(t, p.ask(joinRequest("x", 0, 1), mailbox.Extent.FD()).GetJoined())
	assertRefused(t, p.next(), fault.Aborted, `\x1b]0;é\a\n\u202e\xff`)
}
