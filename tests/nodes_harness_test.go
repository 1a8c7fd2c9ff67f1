package tests

import (
	"bytes"
	"cmp"
	"crypto/sha256"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/commsvc/commsvc/internal/fault"
)

const secret = "a secret of the tests"

// ucx is the library that sidecars load: $COMMSVC_TEST_UCX, or the tools', or with "" the system's.
var ucx = func() string {
	own := filepath.Join(root, "build/tools/lib/libucp.so.0")
	if _, err := os.Stat(own); err != nil {
		own = ""
	}
	return cmp.Or(os.Getenv("COMMSVC_TEST_UCX"), own)
}()

func needUCX(t *testing.T) {
	if ucx != "" {
		return
	}
	if system, _ := exec.Command("/sbin/ldconfig", "-p").Output(); !bytes.Contains(system, []byte("libucp.so.0")) {
		missing(t, "UCX")
	}
}

// on sets the number of nodes, which are sidecars that meet on loopback.
func (s *site) on(nodes int) *site {
	if s.nodes = nodes; nodes > 1 && !inRank() {
		needUCX(s.t)
		s.env = append(s.env, "COMMSVC_SECRET="+secret)
	}
	return s
}

// homes returns the node of each of n ranks, unevenly and not in order; or nil for one node.
func (s *site) homes(n int) (homes []int) {
	pattern := []int{0, 2, 1, 1, 0, 1, 2, 1}
	if s.nodes > 3 {
		pattern = []int{0, 4, 1, 3, 3, 2, 5, 6}
	}
	for rank := 0; rank < n && s.nodes > 1; rank++ {
		homes = append(homes, min(pattern[rank%len(pattern)], s.nodes-1))
	}
	return homes
}

// node returns the site as a node's ranks see it.
func (s *site) node(number int) *site {
	node := *s
	if node.suffix = ""; number > 0 {
		node.suffix = strconv.Itoa(number)
	}
	if s.apart {
		node.wrapper = s.enter(strconv.Itoa(number))
	}
	node.env = append(slices.Clone(s.env), "COMMSVC_SOCKET="+node.socket())
	return &node
}

func (s *site) homeOf(rank int) *site {
	if s.nodes == 1 {
		return s
	}
	return s.node(s.homes(rank + 1)[rank])
}

// rendezvous is at an address of the site's own.
func (s *site) rendezvous() string {
	switch digest := sha256.Sum256([]byte(s.dir)); {
	case s.apart:
		return hostOf(0) + ":19400"
	case s.nodes > 1:
		return fmt.Sprintf("127.%d.%d.%d:19400", 1+digest[0]%250, digest[1], 1+digest[2]%250)
	}
	return ""
}

func hostOf(node int) string { return fmt.Sprint("10.77.0.", node+1) }

// network is the script that makes and changes a site's namespaces.
var network = filepath.Join(root, "bench/network")

func (s *site) enter(node string) []string {
	return []string{network, "enter", filepath.Base(s.dir), node}
}

// inNamespaces gives each node a network namespace and a name of its own. They are linked by a switch.
func (s *site) inNamespaces() *site {
	if s.apart = true; inRank() {
		return s
	}
	name := filepath.Base(s.dir)
	s.t.Cleanup(func() { _ = exec.Command(network, "remove", name).Run() })
	if output, err := exec.Command(network, "make", name, strconv.Itoa(s.nodes)).CombinedOutput(); err != nil {
		skip(s.t, "it cannot make network namespaces: "+strings.TrimSpace(string(output)))
	}
	s.env = append(s.env, "COMMSVC_INTERFACE=")
	return s
}

// orLost adds what the ranks of other nodes get when a sidecar ends, or drops out of a join at its last moment.
func (s *site) orLost(codes ...fault.Code) []fault.Code {
	if s.nodes > 1 {
		return append(slices.Clone(codes), fault.PeerLost)
	}
	return codes
}
