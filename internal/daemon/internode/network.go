// Package internode is the part of a communicator that concerns other nodes. It implements the interfaces of package
// progress on the links of package fabric, and runs the plans of package schedule.
//
// The sidecars of a communicator are equals. They send each other packets, in control messages that arrive in order, and
// data messages:
//
//	collectives.go  each node reduces its own ranks' data, and the nodes follow a schedule; host_collectives.go has the host path's
//	messages.go     the receiver's node matches: envelope, request to send, clear to send, data
//	accesses.go     the target's node checks and applies a put, a get or an accumulate, and confirms it
//	transfers.go    moves the data of all three in chunks, through workspaces
//	liveness.go     failures and departures, which each node passes on to its neighbours
//	status.go       how far the other nodes' ranks are, for timeouts and reports
//	shrink.go       the votes of a shrink
//
// Because news travels from neighbour to neighbour, a sidecar keeps a communicator until every rank has gone, also those
// of other nodes. The network touches only workspaces. So no rank's buffer is claimed while another node is awaited: a
// lost node delays no release, and two nodes cannot each hold what the other waits for.
//
// The communicator's goroutine owns everything here, and there is no lock. Other goroutines may use a Placement, which
// never changes, and the methods in shrink.go. Nothing that another node says is trusted.
package internode

import (
	"cmp"
	"runtime"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/commsvc/commsvc/internal/daemon/progress"
	"github.com/commsvc/commsvc/internal/fabric"
	"github.com/commsvc/commsvc/internal/fault"
	"github.com/commsvc/commsvc/internal/hostpath"
	"github.com/commsvc/commsvc/internal/wire"
)

// Membership is told of what concerns the forming and the shrinking of a communicator.
type Membership interface {
	// Formed says that every node has formed the communicator, so that the joins can be answered.
	Formed()
	// Gone says that a rank of another node has left or is lost.
	Gone(rank int)
	// Voted and Decided take another node's vote on a shrink, and its decision. Shrinks are numbered from 0.
	Voted(shrink int, called, out fault.Ranks)
	Decided(shrink int, survivors fault.Ranks)
}

// Network takes in the news from the other nodes of one communicator, and passes it to the part that it concerns.
type Network struct {
	*peers
	liveness
	transfers   transfers
	collectives collectiveSet
	messages    messageSet
	accesses    accessSet
	inquirer    inquirer

	polls       uint32
	rescheduled time.Time
}

// Attach gives a communicator that has yet to run its other nodes. It takes over a hold on the placement's links.
func Attach(c *progress.Communicator, p *Placement, membership Membership) *Network {
	return attach(c, p, membership, fabricPort{p.net, p.net.OpenComm(p.id, c.Ring)})
}

func attach(c *progress.Communicator, p *Placement, membership Membership, port port) *Network {
	n := &Network{peers: newPeers(c, p, port)}
	n.transfers.peers = n.peers
	n.liveness = liveness{peers: n.peers, membership: membership, transfers: &n.transfers, others: len(c.Members) - len(n.nodes.Ranks[n.me])}
	n.collectives = collectiveSet{peers: n.peers, transfers: &n.transfers, liveness: &n.liveness}
	n.messages = messageSet{peers: n.peers, transfers: &n.transfers, byFlow: map[wire.Flow]*remoteEnd{}, sentTo: make([][]bool, len(c.Local))}
	n.accesses = accessSet{peers: n.peers, transfers: &n.transfers}
	n.inquirer.peers = n.peers
	for rank, m := range c.Members {
		if m.Session == nil {
			n.ranks[rank] = &remoteRank{network: n}
			m.Remote = n.ranks[rank]
		}
	}
	c.Network = progress.Network{Links: n, Collectives: &n.collectives, Inquirer: &n.inquirer}
	return n
}

// remoteRank is what this node knows of a rank on another node.
type remoteRank struct {
	network *Network
	// left is the rank's last note, which may have come ahead of its messages.
	left   *wire.Left
	status status
}

func (r *remoteRank) Send(msg *progress.Message)   { r.network.messages.start(msg) }
func (r *remoteRank) Cancel(msg *progress.Message) { r.network.messages.cancel(msg) }
func (r *remoteRank) Access(origin *progress.Part) { r.network.accesses.start(origin) }

func (r *remoteRank) Forward(from, to *progress.Member, m *hostpath.Drained) {
	r.network.messages.forward(from, to, m)
}

// Open comes before the communicator runs. `shrunk` says that its ranks are the survivors of a shrink, who have agreed
// already and keep their communicator even if it fails at once. Otherwise a barrier tells when every node has formed it.
func (n *Network) Open(shrunk bool) {
	for _, node := range n.neighbours {
		n.port.Connect(n.inCluster(node))
	}
	if !shrunk {
		n.collectives.startOpeningBarrier()
		return
	}
	n.markOpen()
	for _, rank := range n.nodes.Ranks[n.me] {
		if m := n.comm.Members[rank]; m.Session == nil {
			n.comm.Fail(fault.New(fault.PeerLost, "%v died, or gave up, at the end of the shrink", m))
			n.Left(m)
		}
	}
}

// Close comes after the communicator has run.
func (n *Network) Close() { n.port.Close() }

// Rest implements progress.Links.
func (n *Network) Rest() { n.port.StopPolling() }

// Busy implements progress.Links.
func (n *Network) Busy() bool { return len(n.transfers.byFlow)+len(n.lazy) > 0 }

// Check implements progress.Links.
func (n *Network) Check() *fault.Error {
	n.flushLazy()
	return n.collectives.desertion()
}

// Abandon implements progress.Links.
func (n *Network) Abandon(err *fault.Error) {
	n.transfers.abandon()
	clear(n.messages.byFlow)
	n.flushLazy()
	n.announceFailure(err)
}

// Poll implements progress.Links. It goes on after a failure, for the sake of shrinks and of leaving.
func (n *Network) Poll() bool {
	started := n.collectives.startOffered()
	n.reschedule()
	news, moved := n.port.Poll()
	for i := range news {
		n.handle(&news[i])
		n.comm.Fail(n.comm.DueFailure())
	}
	n.comm.Fail(cmp.Or(n.comm.DueFailure(), n.overdueFailure(), n.checkOpening()))
	return started || moved || len(news) > 0
}

// reschedule comes before Go's runtime would preempt the goroutine, after 10 ms. If the runtime finds the goroutine in
// UCX or in a system call then, its monitor wakes 50 times in a row, on a core that may be the only one.
func (n *Network) reschedule() {
	if n.polls++; n.polls%8 == 0 && time.Since(n.rescheduled) > 5*time.Millisecond {
		runtime.Gosched()
		n.rescheduled = time.Now()
	}
}

func (n *Network) handle(e *fabric.Event) {
	node, known := n.numbers[e.Node]
	switch heeded := known && !n.lost[node]; {
	case e.Kind == fabric.DataArrived && (!heeded || n.comm.Failed()):
		n.port.Discard(e.Data)
	case !known:
	case e.Err != nil:
		n.lose(node, e.Err.Error(), e.Kind == fabric.TransferDone)
	case e.Kind == fabric.ControlArrived && heeded:
		n.read(node, e.Control)
	case e.Kind == fabric.DataArrived:
		n.transfers.take(node, e.Data)
	case e.Kind == fabric.TransferDone && !n.comm.Failed():
		e.Token.(*countdown).done()
	}
}

// read acts on a control message.
func (n *Network) read(node int, message []byte) {
	for len(message) > 0 {
		packet, payload, rest, err := wire.NextPacket(message)
		switch message = rest; {
		case err != nil:
		case packet.Kind == wire.PacketNote:
			err = n.takeNote(node, payload)
		case !n.comm.Failed():
			err = n.messages.take(node, &packet, payload)
		}
		if n.comm.Fail(n.comm.DueFailure()); err != nil {
			n.comm.Fail(n.malformed(node, err))
			return
		}
	}
}

// takeNote returns what is wrong with the note itself.
func (n *Network) takeNote(node int, payload []byte) error {
	var note wire.Note
	if err := proto.Unmarshal(payload, &note); err != nil {
		return err
	}
	switch body := note.GetBody().(type) {
	case *wire.Note_Failure:
		n.takeFailure(body.Failure)
	case *wire.Note_Finished:
		n.takeFinished(body.Finished.GetLast(), body.Finished.GetRuns())
	case *wire.Note_Opened:
		n.markOpen()
	case *wire.Note_Left:
		return n.takeLeft(node, body.Left)
	case *wire.Note_LostNode:
		return n.takeLostNode(int(body.LostNode))
	case *wire.Note_StatusRequest:
		n.inquirer.reply(node, body.StatusRequest)
	case *wire.Note_StatusReply:
		return n.inquirer.takeReply(node, body.StatusReply)
	case *wire.Note_ShrinkVote:
		return n.takeVote(body.ShrinkVote)
	case *wire.Note_ShrinkDecision:
		return n.takeDecision(body.ShrinkDecision)
	default:
		if !n.comm.Failed() {
			return n.takeTraffic(node, &note)
		}
	}
	return nil
}

func (n *Network) takeTraffic(node int, note *wire.Note) error {
	switch body := note.GetBody().(type) {
	case *wire.Note_Access:
		return n.accesses.serve(node, body.Access)
	case *wire.Note_Accessed:
		n.accesses.confirm(body.Accessed)
	case *wire.Note_Lengths:
		return n.collectives.takeLengths(node, body.Lengths)
	}
	return nil
}
