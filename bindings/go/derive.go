package commsvc

import "github.com/commsvc/commsvc/internal/client"

// Shrink makes a communicator of the ranks that survive, and also returns their old numbers. It works
// after a failure. It waits until every rank has called it, died or closed c, and at the timeout goes
// on without the rest.
func (c *Comm) Shrink() (smaller *Comm, survivors []int, _ error) {
	made, old, err := c.client.Shrink()
	for _, rank := range old {
		survivors = append(survivors, int(rank))
	}
	smaller, err = newComm(made, err)
	return smaller, survivors, err
}

// Dup makes an independent communicator of the same ranks. It is collective.
func (c *Comm) Dup() (*Comm, error) { return first(derive(c.client.Dup)) }

// Undefined is the color of a rank that wants no communicator from Split.
const Undefined = client.Undefined

// Split makes a communicator for each color, in the order of `key`. It is collective. For the color
// Undefined it returns nil.
func (c *Comm) Split(color, key int) (*Comm, error) {
	return first(derive(func(deliver client.Deliver) (*client.Work, error) {
		if err := fitInt32(color, key); err != nil {
			return nil, err
		}
		return c.client.Split(int32(color), int32(key), deliver)
	}))
}

// CreateEndpoints makes one communicator in which this rank has `count` ranks. It is collective. Give
// each a goroutine, or Run the calls of all together.
func (c *Comm) CreateEndpoints(count int) ([]*Comm, error) {
	return derive(func(deliver client.Deliver) (*client.Work, error) {
		if err := fitInt32(count); err != nil {
			return nil, err
		}
		return c.client.CreateEndpoints(int32(count), deliver)
	})
}

func derive(check func(client.Deliver) (*client.Work, error)) (comms []*Comm, _ error) {
	work, err := check(func(made []*client.Comm) {
		for _, c := range made {
			comms = append(comms, &Comm{client: c})
		}
	})
	if err == nil {
		err = work.Run()
	}
	return comms, convert(err)
}

func first(comms []*Comm, err error) (*Comm, error) {
	if len(comms) == 0 {
		return nil, err
	}
	return comms[0], err
}
