package tests

import (
	"encoding/binary"
	"io"
	"net"
	"os"
	"strconv"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/commsvc/commsvc/internal/client"
	"github.com/commsvc/commsvc/internal/fault"
	"github.com/commsvc/commsvc/internal/scratch"
)

// serveStore stands in for the TCPStore of torchrun's agent, and returns its port. It answers each
// compare-and-set with the first value that was proposed.
func serveStore(t *testing.T) string {
	listener, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	require.NoError(t, err)
	t.Cleanup(func() { _ = listener.Close() })
	go func() {
		var first []byte
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			field := make([]byte, 6) // the validation, and the request's kind
			_, _ = io.ReadFull(conn, field)
			for range 3 {
				var length uint64
				_ = binary.Read(conn, binary.LittleEndian, &length)
				field = make([]byte, length)
				_, _ = io.ReadFull(conn, field)
			}
			if first == nil {
				first = field
			}
			_, _ = conn.Write(append(binary.LittleEndian.AppendUint64(nil, uint64(len(first))), first...))
			_ = conn.Close()
		}
	}()
	return strconv.Itoa(listener.Addr().(*net.TCPAddr).Port)
}

// refusesStranger has rank 0 wait in a join while a process with other knowledge, and then rank 1, tries it.
func (r *rank) refusesStranger(join func() (*client.Comm, error), stranger func() (*client.Comm, error)) {
	if r.meet("again"); r.me == 1 {
		eventually(r.T, "rank 0's node is the host", func() bool {
			conn, err := net.Dial("tcp", r.site.rendezvous())
			return err == nil && conn.Close() == nil
		})
		_, err := stranger()
		r.fails(err, fault.Mismatch, "different secrets")
	}
	c, err := join()
	r.ok(err)
	r.allreduce(c, scratch.Host, blocking)
	r.ok(c.Free())
}

func TestSecretInTorchrunsStoreServesOnlyOnce(t *testing.T) {
	s := newSite(t).on(2)
	if !inRank() {
		s.env = append(s.env, "COMMSVC_SECRET=", "COMMSVC_RENDEZVOUS="+s.rendezvous(), "MASTER_ADDR=127.0.0.1", "MASTER_PORT="+serveStore(t),
			"TORCHELASTIC_RUN_ID=none", "TORCHELASTIC_USE_AGENT_STORE=True", "WORLD_SIZE=2", "LOCAL_WORLD_SIZE=1")
	}
	s.runRanks(2, func(r *rank) {
		r.ok(os.Setenv("RANK", strconv.Itoa(r.me)))
		world, err := r.process.JoinWorld()
		r.ok(err)
		r.ok(world.Free())
		r.refusesStranger(r.process.JoinWorld, client.NewProcess(client.GoEnv(command())).JoinWorld)
	})
}

// NCCL's unique id and the PyTorch backend's rendezvous travel through PyTorch's store.
func TestSecretOfTheEnvironmentGuardsEveryJoin(t *testing.T) {
	newSite(t).on(2).runRanks(2, func(r *rank) {
		config := r.config(0)
		config.Rendezvous = "a secret that anyone can read@" + config.Rendezvous
		join := func() (*client.Comm, error) { return r.process.Join("job", r.me, r.n, config) }
		r.refusesStranger(join, func() (*client.Comm, error) {
			r.ok(os.Unsetenv("COMMSVC_SECRET"))
			defer func() { r.ok(os.Setenv("COMMSVC_SECRET", secret)) }()
			return join()
		})
	})
}
