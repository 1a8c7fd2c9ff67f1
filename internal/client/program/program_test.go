package program

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestOnlyThreadsOfACProgramAreToldApart(t *testing.T) {
	const own Thread = 7
	goroutines, threads := GoEnv(""), Env{Thread: func() Thread { return own }}
	assert.Equal(t, NoThread, goroutines.CurrentThread())
	assert.Equal(t, own, threads.CurrentThread())
}
