package tests

import (
	"bufio"
	"encoding/json"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/commsvc/commsvc/internal/fault"
	"github.com/commsvc/commsvc/internal/scratch"
	"github.com/commsvc/commsvc/internal/wire"
)

// mishap is a kind of fault.
type mishap struct {
	name    string
	weight  int
	signal  syscall.Signal // or 0 for an abort
	sidecar bool           // is its target, instead of a rank
	// thaws says that a freeze is brief, and an abort follows. early says that it strikes during the join.
	thaws, early bool
	codes        []fault.Code // that survivors may get
}

var mishaps = []mishap{
	{name: "a rank aborts", weight: 50, codes: []fault.Code{fault.Aborted}},
	{name: "a rank is killed", weight: 40, signal: syscall.SIGKILL, codes: []fault.Code{fault.PeerLost}},
	{name: "a rank is frozen", weight: 24, signal: syscall.SIGSTOP, codes: []fault.Code{fault.Timeout}},
	{name: "a rank pauses", weight: 16, signal: syscall.SIGSTOP, thaws: true, codes: []fault.Code{fault.Aborted}},
	{name: "the sidecar is killed", weight: 20, signal: syscall.SIGKILL, sidecar: true, codes: []fault.Code{fault.Sidecar}},
	{name: "the sidecar is stopped", weight: 6, signal: syscall.SIGTERM, sidecar: true, codes: []fault.Code{fault.Sidecar}},
	{name: "the sidecar is frozen", weight: 2, signal: syscall.SIGSTOP, sidecar: true, codes: []fault.Code{fault.Timeout, fault.Sidecar}},
	{name: "the sidecar pauses", weight: 16, signal: syscall.SIGSTOP, sidecar: true, thaws: true, codes: []fault.Code{fault.Aborted}},
	{name: "a join is aborted", weight: 14, early: true, codes: []fault.Code{fault.Aborted}},
	{name: "a joining rank is killed", weight: 8, signal: syscall.SIGKILL, early: true, codes: []fault.Code{fault.Aborted, fault.PeerLost}},
	{name: "the sidecar is killed in a join", weight: 4, signal: syscall.SIGKILL, sidecar: true, early: true, codes: []fault.Code{fault.Aborted, fault.Sidecar}},
}

func (m mishap) kills() bool {
	return m.signal != 0 && !m.thaws && (m.sidecar || m.signal == syscall.SIGKILL)
}

// countFromEnv reads the size of a long run.
func countFromEnv(t *testing.T, name string, otherwise int) int {
	if os.Getenv(name) == "" {
		return otherwise
	}
	count, err := strconv.Atoi(os.Getenv(name))
	require.NoError(t, err, name)
	return count
}

// Faults strike a job at random moments, while another job shares its sidecar. Every wait must end with
// the right error, every success must be right, and nothing may be left. COMMSVC_TEST_FAULTS sets how many.
func TestChaos(t *testing.T) {
	needGPU(t)
	const perSite = 100
	faults := 60
	if testing.Short() || realGPU {
		faults = 2 * len(mishaps)
	}
	faults = countFromEnv(t, "COMMSVC_TEST_FAULTS", faults)
	var all tally
	if !inRank() {
		t.Parallel()
		t.Cleanup(func() { t.Log(&all) })
	}
	for first := 0; first < faults; first += perSite {
		t.Run(fmt.Sprint("from ", first), func(t *testing.T) {
			s := newSite(t)
			s.lifetime = 10 * patience
			if inRank() {
				s.runRanks(1, work)
			}
			c := &chaos{site: s, tally: &all, rng: rand.New(rand.NewPCG(seed(), uint64(first)))}
			for i := range victims + bystanders {
				c.hands = append(c.hands, c.hire(i%victims))
			}
			for round := first; round < min(first+perSite, faults); round++ {
				if c.round(round); round%25 == 24 {
					c.checkForLeaks()
				}
			}
			c.checkForLeaks()
			c.standBy(order{})
			for node := range s.nodes {
				if conn, err := wire.Dial(s.node(node).socket()); node == 0 || err == nil {
					require.NoError(t, err)
					require.NoError(t, syscall.Kill(conn.PID, syscall.SIGTERM))
					eventually(t, "the sidecar is gone", func() bool { return !alive(conn.PID) })
					conn.Close()
				}
			}
			eventually(t, "no file is left", func() bool { return len(s.leftovers()) == 0 })
		})
	}
}

// tally has, for each kind of fault, how long it took until the last survivor had its error and its stream back.
type tally struct {
	sync.Mutex
	delays           map[string][]time.Duration
	checked, bystood int
}

func (a *tally) String() string {
	text, total := "", 0
	for _, m := range mishaps {
		if d := slices.Sorted(slices.Values(a.delays[m.name])); len(d) > 0 {
			text += fmt.Sprintf("\n%-32s %5d times: median %v, 99%% %v, most %v", m.name, len(d), d[len(d)/2], d[len(d)*99/100], d[len(d)-1])
			total += len(d)
		}
	}
	return fmt.Sprintf("%d faults; %d results checked, and %d of the bystander%s", total, a.checked, a.bystood, text)
}

// hand is the supervisor's end of a worker.
type hand struct {
	*exec.Cmd
	in       io.Writer
	accounts chan account
	said     []string // its last other lines, once accounts is closed
}

type chaos struct {
	*site
	*tally
	rng   *rand.Rand
	hands []*hand // the victims, and then the bystanders
	now   string
}

func (c *chaos) hire(rank int) *hand {
	h := &hand{Cmd: c.homeOf(rank).rankCommand(0), accounts: make(chan account, 4)}
	in, err := h.StdinPipe()
	require.NoError(c.t, err)
	out, err := h.StdoutPipe()
	require.NoError(c.t, err)
	h.in, h.Stderr = in, h.Stdout
	require.NoError(c.t, h.Start())
	go func() {
		defer close(h.accounts)
		for lines := bufio.NewScanner(out); lines.Scan(); {
			a := account{arrived: time.Now()}
			if text, ok := strings.CutPrefix(lines.Text(), accountPrefix); ok && json.Unmarshal([]byte(text), &a) == nil {
				h.accounts <- a
			} else {
				h.said = append(h.said[max(0, len(h.said)-400):], lines.Text())
			}
		}
		_ = h.Wait()
	}()
	c.t.Cleanup(h.dismiss)
	return h
}

func (h *hand) dismiss() {
	_ = h.Process.Kill()
	for open := true; open; {
		_, open = <-h.accounts
	}
}

func (h *hand) tell(o order) { _ = json.NewEncoder(h.in).Encode(o) }

// hear returns a worker's next account. `nag`, if set, is called while there is none.
func (c *chaos) hear(h *hand, nag func()) account {
	for start, quit := time.Now(), false; ; {
		select {
		case a, ok := <-h.accounts:
			if !ok {
				require.FailNow(c.t, "a worker has failed or hung", "%s: %v\n%s", c.now, h.ProcessState, strings.Join(h.said, "\n"))
			}
			return a
		case <-time.After(20 * time.Millisecond):
		}
		if nag != nil {
			nag()
		}
		if time.Since(start) > patience/2 && !quit {
			quit = h.Process.Signal(syscall.SIGQUIT) == nil // which prints its stacks
		}
	}
}

// ask gives each of the workers an order, with its place among them as the rank, and returns their accounts.
func (c *chaos) ask(hands []*hand, o order) (accounts []account) {
	for o.Rank = range len(hands) {
		hands[o.Rank].tell(o)
	}
	for _, h := range hands {
		accounts = append(accounts, c.hear(h, nil))
	}
	return accounts
}

// standBy has the bystanders do one operation, which must succeed.
func (c *chaos) standBy(o order) {
	o.Do = "stand by"
	for _, a := range c.ask(c.hands[victims:], o) {
		require.Equal(c.t, fault.Success, a.Code, "the bystander, when %s: %s", c.now, a.Text)
	}
}

func (c *chaos) choose(round int) mishap {
	if round < len(mishaps) {
		return mishaps[round]
	}
	var urn []mishap
	for _, m := range mishaps {
		urn = append(urn, slices.Repeat([]mishap{m}, m.weight)...)
	}
	return pick(c.rng, urn)
}

// start gives the victims their orders. Half the time they all take one path, as the shortcuts need.
func (c *chaos) start(round int, m mishap) {
	o := order{Do: "run", Name: fmt.Sprint("round ", round), Seed: c.rng.Uint64()}
	alike := c.rng.IntN(2) == 0
	if o.Path = c.rng.IntN(len(chaosPaths)); alike && c.rng.IntN(2) == 0 {
		o.Path = slices.Index(chaosPaths, hostPaths[0])
	}
	for o.Rank = range victims {
		if !alike {
			o.Path = c.rng.IntN(len(chaosPaths))
		}
		// The shortcuts would not notice.
		if m.sidecar && m.signal == syscall.SIGSTOP && !m.thaws && chaosPaths[o.Path].order == scratch.Blocking {
			o.Path = slices.Index(chaosPaths, hostPaths[1])
		}
		c.now += fmt.Sprint(" ", chaosPaths[o.Path])
		c.hands[o.Rank].tell(o)
	}
}

func (c *chaos) round(round int) {
	m, culprit := c.choose(round), c.rng.IntN(victims)
	delay, pause := time.Duration(c.rng.IntN(1<<c.rng.IntN(14)))*time.Microsecond, time.Duration(c.rng.IntN(20000))*time.Microsecond
	aside := order{Do: "stand by", Seed: c.rng.Uint64(), Path: c.rng.IntN(len(chaosPaths))}
	c.now = fmt.Sprintf("in round %d %s (rank %d)", round, m.name, culprit)
	// Its target must be the sidecar of some ranks that have joined.
	if c.nodes > 1 && m.early {
		culprit %= bystanders
	}
	c.standBy(aside)
	job, victim := c.hands[:victims], c.hands[culprit]
	target, survivors := victim.Process.Pid, slices.Clone(job)
	if !m.sidecar && m.signal != 0 && !m.thaws {
		survivors = slices.Delete(survivors, culprit, culprit+1)
	}
	if m.sidecar && m.early {
		target = c.homeOf(culprit).sidecarPID()
	}

	c.start(round, m)
	for i := 0; i < victims && !m.early; i++ {
		joined := c.hear(job[i], nil)
		require.Equal(c.t, fault.Success, joined.Code, "%s: %s", c.now, joined.Text)
	}
	if m.sidecar && !m.early {
		target = c.homeOf(culprit).sidecarPID()
	}
	time.Sleep(delay)
	// One bystander waits in an operation while the fault strikes, or else both are in it.
	late := c.rng.IntN(2) == 0
	callAside := func(rank int) { aside.Rank = rank; c.hands[victims+rank].tell(aside) }
	if callAside(0); !late {
		callAside(1)
	}
	struck := c.strike(m, victim, target, survivors, pause)
	c.awaitErrors(m, survivors, struck)
	if late {
		callAside(1)
	}
	lost := m.sidecar && m.kills()
	for _, h := range c.hands[victims:] {
		a := c.hear(h, nil)
		require.True(c.t, a.Code == fault.Success || lost && slices.Contains(c.orLost(fault.Sidecar), a.Code), "the bystander, when %s: %s", c.now, a.Text)
	}

	switch {
	case lost:
		eventually(c.t, "the sidecar is gone", func() bool { return !alive(target) })
		c.ask(c.hands[victims:], order{Do: "leave"})
	case m.kills():
		victim.dismiss()
		c.hands[culprit] = c.hire(culprit)
	case len(survivors) < victims:
		require.NoError(c.t, syscall.Kill(target, syscall.SIGCONT))
		require.Equal(c.t, fault.Timeout, c.hear(victim, nil).Code, c.now)
		survivors = job
	}
	if lost || m.early {
		c.ask(survivors, order{Do: "leave"})
		return
	}
	want := slices.DeleteFunc([]int32{0, 1, 2}, func(rank int32) bool { return m.kills() && int(rank) == culprit })
	for _, a := range c.ask(survivors, order{Do: "shrink"}) {
		require.Equal(c.t, want, a.Survivors, c.now)
	}
}

// strike returns the moment from which errors are due.
func (c *chaos) strike(m mishap, victim *hand, target int, survivors []*hand, pause time.Duration) time.Time {
	at := time.Now()
	if m.signal != 0 {
		require.NoError(c.t, syscall.Kill(target, m.signal))
	}
	switch {
	case m.thaws:
		time.Sleep(pause)
		at = time.Now()
		victim.tell(order{Do: "abort"})
		require.NoError(c.t, syscall.Kill(target, syscall.SIGCONT))
	case m.signal == 0:
		victim.tell(order{Do: "abort"})
	case m.signal == syscall.SIGSTOP:
		for _, h := range survivors {
			h.tell(order{Do: "hurry"})
		}
	}
	return at
}

func (c *chaos) awaitErrors(m mishap, survivors []*hand, struck time.Time) {
	var delay time.Duration
	checked := 0
	for _, h := range survivors {
		var nag func()
		// A rank that starts its join after the fault waits for the others, as it should.
		if m.early {
			nag = func() { h.tell(order{Do: "abort"}) }
			c.hear(h, nag)
		}
		a := c.hear(h, nag)
		require.Contains(c.t, map[bool][]fault.Code{false: m.codes, true: c.orLost(m.codes...)}[m.early || m.sidecar && m.kills()], a.Code, "%s: %s", c.now, a.Text)
		delay, checked = max(delay, a.arrived.Sub(struck)), checked+a.Checked
	}
	c.Lock()
	defer c.Unlock()
	if c.delays == nil {
		c.delays = map[string][]time.Duration{}
	}
	c.delays[m.name] = append(c.delays[m.name], delay.Round(100*time.Microsecond))
	c.checked, c.bystood = c.checked+checked, c.bystood+2*bystanders
}

// checkForLeaks has every worker leave, and looks at what each process then holds.
func (c *chaos) checkForLeaks() {
	c.standBy(order{})
	watchers := map[*site]*peer{}
	for rank := range min(c.nodes, bystanders) {
		home := c.homeOf(rank)
		watchers[home] = home.greet()
		defer watchers[home].Close()
	}
	c.ask(c.hands[victims:], order{Do: "leave"})
	settles := func(what string, left func() []string) {
		assert.EventuallyWithT(c.t, func(t *assert.CollectT) { assert.Empty(t, left(), what) }, patience/4, 10*time.Millisecond)
	}
	for home, watcher := range watchers {
		settles("the sidecar", func() []string {
			things := held(watcher.PID)
			if status := home.status(); status.GetCommunicators() != 0 || status.GetImportedBytes() != 0 {
				return append(things, status.String())
			}
			// Its listener, and this connection with its watch.
			if len(things) <= 3 && !strings.Contains(fmt.Sprint(things), "memfd") {
				return nil
			}
			return things
		})
	}
	for _, h := range c.hands {
		var things []string
		for start := time.Now(); ; time.Sleep(10 * time.Millisecond) {
			things = c.ask([]*hand{h}, order{Do: "count"})[0].Held
			// A pinned mailbox is kept for the next communicator, open and mapped.
			mailboxes := strings.Count(fmt.Sprint(things), "mailbox")
			if mailboxes == len(things) && mailboxes <= 2*3 {
				break
			}
			require.Less(c.t, time.Since(start), patience/4, "a rank holds %v", things)
		}
	}
}
