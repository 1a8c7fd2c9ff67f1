package doors

import (
	"io"
	"net"
	"net/netip"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func addresses(texts ...string) (all []netip.Addr) {
	for _, text := range texts {
		all = append(all, netip.MustParseAddr(text))
	}
	return all
}

func series(first string, count int) (all []netip.Addr) {
	for address := netip.MustParseAddr(first); len(all) < count; address = address.Next() {
		all = append(all, address)
	}
	return all
}

// listen opens a port as a C library does. Go's own default is Multipath TCP.
func listen(t *testing.T, address string) *net.TCPListener {
	var config net.ListenConfig
	config.SetMultipathTCP(false)
	l, err := config.Listen(t.Context(), "tcp", address)
	require.NoError(t, err)
	t.Cleanup(func() { _ = l.Close() })
	return l.(*net.TCPListener)
}

func guarded(t *testing.T, address string, hosts []netip.Addr) (l *net.TCPListener) {
	require.NoError(t, Guard(hosts, func() { l = listen(t, address) }))
	return l
}

func dial(from string, to net.Listener, patience time.Duration) (net.Conn, error) {
	return (&net.Dialer{Timeout: patience, LocalAddr: &net.TCPAddr{IP: net.ParseIP(from)}}).Dial("tcp", to.Addr().String())
}

func send(t *testing.T, from string, to net.Listener, text string) {
	conn, err := dial(from, to, time.Minute)
	require.NoError(t, err)
	_, err = io.WriteString(conn, text)
	require.NoError(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	require.NoError(t, conn.(*net.TCPConn).CloseWrite())
}

func accept(t *testing.T, l net.Listener) net.Conn {
	conn, err := l.Accept()
	require.NoError(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	require.NoError(t, conn.SetDeadline(time.Now().Add(time.Minute)))
	return conn
}

func hears(t *testing.T, l net.Listener, from string) {
	send(t, from, l, "from "+from)
	text, err := io.ReadAll(accept(t, l))
	require.NoError(t, err)
	assert.Equal(t, "from "+from, string(text))
}

func ignores(t *testing.T, l net.Listener, from string) {
	_, err := dial(from, l, 100*time.Millisecond)
	assert.ErrorContains(t, err, "timeout", from)
}

func TestOnlyTheHostsAreHeard(t *testing.T) {
	l := guarded(t, "127.0.0.1:0", addresses("127.0.0.3", "::ffff:127.0.0.5", "::1", "10.0.0.2"))
	ignores(t, l, "127.0.0.1")
	ignores(t, l, "127.0.0.2")
	hears(t, l, "127.0.0.3")
	hears(t, l, "127.0.0.5")
}

func TestIPv6(t *testing.T) {
	probe, err := net.Listen("tcp", "[::1]:0")
	if err != nil {
		t.Skip("this machine has no IPv6")
	}
	require.NoError(t, probe.Close())
	others := addresses("127.0.0.1", "::2", "::1:0:1", "::1:0:0:0:1", "1::1")
	ignores(t, guarded(t, "[::1]:0", others), "::1")
	hears(t, guarded(t, "[::1]:0", append(others, netip.IPv6Loopback())), "::1")
	hears(t, guarded(t, "[::1]:0", series("::2", 100)), "::1")
}

func TestManyHostsBecomeTheirNetworks(t *testing.T) {
	sixes := series("fd00::", 48)
	l := guarded(t, "127.0.0.1:0", append(series("127.0.1.1", 192), sixes...))
	hears(t, l, "127.0.1.192")
	ignores(t, l, "127.0.1.193")

	l = guarded(t, "127.0.0.1:0", append(series("127.0.1.1", 1024), sixes...))
	hears(t, l, "127.0.1.1")
	hears(t, l, "127.0.5.0")
	hears(t, l, "127.0.5.7")
	ignores(t, l, "127.0.5.8")
}

func TestThoseWhoCameEarlyAreNotHeard(t *testing.T) {
	var l net.Listener
	var accepted net.Conn
	require.NoError(t, Guard(addresses("127.0.0.3"), func() {
		l = listen(t, "127.0.0.1:0")
		send(t, "127.0.0.2", l, "accepted")
		accepted = accept(t, l)
		send(t, "127.0.0.2", l, "waiting")
	}))
	text, _ := io.ReadAll(accepted)
	assert.Empty(t, text)
	hears(t, l, "127.0.0.3")
}

func TestOtherPortsStayOpen(t *testing.T) {
	t.Setenv("GODEBUG", "multipathtcp=0")
	old, meanwhile := listen(t, "127.0.0.1:0"), make(chan net.Listener, 1)
	require.NoError(t, Guard(nil, func() {
		go func() {
			l, err := Listen("127.0.0.1:0")
			assert.NoError(t, err)
			meanwhile <- l
		}()
		time.Sleep(20 * time.Millisecond)
	}))
	hears(t, old, "127.0.0.2")
	l := <-meanwhile
	hears(t, l, "127.0.0.2")
	assert.NoError(t, l.Close())
}
