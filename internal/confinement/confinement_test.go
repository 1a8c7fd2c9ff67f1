package confinement

import (
	"bufio"
	"os/exec"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestTighter(t *testing.T) {
	for confine, want := range map[string]string{
		"true":              "",
		"ulimit -S -t 100":  "",
		"ulimit -t 100":     "ulimit -t",
		"ulimit -v 4000000": "ulimit -v",
		"ulimit -d 4000000": "ulimit -d",
		"ulimit -f 1000":    "ulimit -f",
		"ulimit -l 1":       "ulimit -l",
		"ulimit -n 100":     "ulimit -n",
		"ulimit -s 1000":    "ulimit -s",
		"renice -n 19 $$":   "nice",
		"chrt -i -p 0 $$":   "nice",
	} {
		if strings.HasPrefix(confine, "renice") && niceness(0) >= 19 {
			continue
		}
		cmd := exec.Command("sh", "-c", confine+" >/dev/null && echo && read line")
		in, _ := cmd.StdinPipe()
		out, _ := cmd.StdoutPipe()
		require.NoError(t, cmd.Start())
		_, err := bufio.NewReader(out).ReadByte()
		require.NoError(t, err, confine)
		assert.Equal(t, want, Tighter(cmd.Process.Pid), confine)
		require.NoError(t, in.Close())
		_ = cmd.Wait()
	}
}
