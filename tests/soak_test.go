package tests

import (
	"fmt"
	"os"
	"regexp"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/commsvc/commsvc/collectives"
	"github.com/commsvc/commsvc/internal/client"
	"github.com/commsvc/commsvc/internal/scratch"
)

func (r *rank) residentMiB(pid int) float64 {
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
	r.ok(err)
	kib, err := strconv.ParseFloat(string(regexp.MustCompile(`VmRSS:\s*(\d+)`).FindSubmatch(status)[1]), 64)
	r.ok(err)
	return kib / 1024
}

// Each of two ranks takes COMMSVC_TEST_SOAK operations through the sidecar: all-reduces, sends and receives.
func TestSoak(t *testing.T) {
	const batch, samples, slackMiB = 300, 10, 32
	operations := countFromEnv(t, "COMMSVC_TEST_SOAK", map[bool]int{false: 60000, true: 6000}[testing.Short()])
	site := newSite(t, viaSidecar)
	site.lifetime = time.Duration(operations) * time.Millisecond
	outputs := site.runRanks(2, func(r *rank) {
		c, s, start := r.join("soak"), r.stream(scratch.HostStream), time.Now()
		pids := []int{os.Getpid(), r.site.sidecarPID()}
		var xs []*exchange
		for i := range batch / 3 {
			xs = append(xs, r.prepare(sumOf(uint64(1+i)), scratch.Host, uint64(i)))
		}
		inbox := r.alloc(scratch.Host, make([]byte, len(xs)))
		outbox := r.alloc(scratch.Host, noise(1, len(xs)))
		var sizes [2][]float64
		for done := 0; done < operations; {
			r.ok(inbox.Write(0, make([]byte, len(xs))))
			var group client.Group
			add := func(w *client.Work, err error) {
				r.ok(err)
				r.ok(group.Add(w))
			}
			for i, x := range xs {
				r.ok(x.recv.Write(0, make([]byte, len(x.want))))
				send, recv := signalEnd(collectives.Sends, 1-r.me), signalEnd(collectives.Receives, 1-r.me)
				send.Addr, recv.Addr, send.Count, recv.Count = outbox.Addr+uintptr(i), inbox.Addr+uintptr(i), 1, 1
				send.Tag, recv.Tag = int32(done+i), int32(done+i)
				add(c.Collective(x.call, collectives.Arguments{Addrs: [2]uintptr{x.send.Addr, x.recv.Addr}}, s))
				if add(c.Messages(s, send, recv)); i%10 == 9 {
					r.ok(group.End())
				}
			}
			r.ok(r.synchronize(s))
			for _, x := range xs {
				x.check()
			}
			r.same(noise(1, len(xs)), r.read(inbox, len(xs)), "the messages")
			if done += batch; done*samples/operations > len(sizes[0]) {
				for i, pid := range pids {
					sizes[i] = append(sizes[i], r.residentMiB(pid))
				}
			}
		}
		fmt.Printf("soak: %d operations in %v; MiB at each tenth: the rank %.0f, the sidecar %.0f\n",
			c.Stats().Issued, time.Since(start).Round(time.Second), sizes[0], sizes[1])
		// The race detector's own memory grows for long.
		for i := 0; i < len(sizes) && !raceEnabled; i++ {
			require.Less(r, sizes[i][len(sizes[i])-1], sizes[i][len(sizes[i])/4]+slackMiB)
		}
	})
	for line := range strings.Lines(strings.Join(outputs, "")) {
		if strings.HasPrefix(line, "soak: ") {
			t.Log(line)
		}
	}
}
