package daemon

import (
	"runtime"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestOnlyRealCoresAreSpare(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(runtime.NumCPU() + 16))
	s := &Server{sessions: map[*session]bool{{}: true, {}: true}}
	assert.Equal(t, runtime.NumCPU()-2, s.spareCores(&formation{members: []*member{{}, nil}}))
	assert.Equal(t, -1, s.spareCores(&formation{members: []*member{{}, {quota: 1}}}))
}
