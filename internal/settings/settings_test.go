package settings

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
)

// spellings returns the forms in which a value reaches a process from scripts, unit files and container files.
func spellings(value string) []Env {
	var envs []Env
	for _, form := range []string{"%s", " %s ", "%s\r", "\t%s\r\n", `"%s"`, "'%s'\r", `" %s "`, "\ufeff%s\u00a0"} {
		envs = append(envs, func(string) string { return fmt.Sprintf(form, value) })
	}
	return envs
}

func TestTimeouts(t *testing.T) {
	for value, want := range map[string]time.Duration{
		"": time.Minute, "10": 10 * time.Second, "010": 10 * time.Second, "10s": 10 * time.Second, "10 s": 10 * time.Second,
		"10 Seconds": 10 * time.Second, "0.5": 500 * time.Millisecond, "1e3": 1000 * time.Second, "1.5 min": 90 * time.Second,
		"1h30m": 90 * time.Minute, "1H 30MIN": 90 * time.Minute, "250ms": 250 * time.Millisecond, "0.1 ms": 100 * time.Microsecond,
		"2 days": 48 * time.Hour, "1e-12": 1, "off": 0, "OFF": 0, "None": 0, "inf": 0, "1e30": 0, "99999999999 d": 0,
	} {
		for _, env := range spellings(value) {
			got, err := env.Timeout("LIMIT", time.Minute)
			assert.NoError(t, err)
			assert.Equal(t, want, got, "%q", env(""))
		}
	}
	for _, value := range []string{"0", "0s", "-1", "-1s", "nan", "soon", "1,5", "10:00", "1m30", "1 0", "s", "10 parsecs", "1h-5m"} {
		for _, env := range spellings(value) {
			_, err := env.Timeout("LIMIT", time.Minute)
			assert.ErrorContains(t, err, fmt.Sprintf("LIMIT is %q: set it to a time", env("")))
		}
	}
}

func TestDurationHasALeastValue(t *testing.T) {
	zero := spellings("0")[0]
	got, err := zero.Duration("DRAIN", time.Minute, 0)
	assert.NoError(t, err)
	assert.Zero(t, got)
	_, err = zero.Duration("DRAIN", time.Minute, time.Second)
	assert.ErrorContains(t, err, `DRAIN is "0": set it to a time of 1s or more`)
}

func TestWords(t *testing.T) {
	for value, want := range map[string]string{"": "hold", "hold": "hold", "Release": "release"} {
		for _, env := range spellings(value) {
			got, err := env.Choice("MODE", "hold", "release")
			assert.NoError(t, err)
			assert.Equal(t, want, got)
		}
	}
	_, err := spellings("go on")[2].Choice("MODE", "hold", "release")
	assert.EqualError(t, err, `MODE is "go on\r": set it to hold or release`)

	for value, want := range map[string]bool{"": false, "0": false, "False": false, "1": true, "ON": true, "yes": true} {
		for _, env := range spellings(value) {
			got, err := env.Switch("FLAG")
			assert.NoError(t, err)
			assert.Equal(t, want, got)
		}
	}
	for _, env := range spellings("/My Folder/it's") {
		assert.Equal(t, "/My Folder/it's", env.Text("PATH"))
	}
}

func TestUnknownNames(t *testing.T) {
	assert.Empty(t, unknown([]string{"COMMSVC_TIMEOUT=1", "COMMSVC_GPUS_SEEN=1", "COMMSVC_TEST_GPU=real", "COMMSVC=1", "HOME=COMMSVC_X"}))
	for name, nearest := range map[string]string{
		"COMMSVC_TIMOUT": "COMMSVC_TIMEOUT", "commsvc_socket": "COMMSVC_SOCKET", "COMMSVC_SECRET ": "COMMSVC_SECRET",
		"COMMSVC_GPU": "COMMSVC_GPUS", "COMMSVC_LOGFORMAT": "COMMSVC_LOG_FORMAT", "COMMSVC_FAILURE": "COMMSVC_ON_FAILURE",
	} {
		want := fmt.Sprintf("%q is not a setting, and is ignored; the nearest is %s", name, nearest)
		assert.Equal(t, want, strings.Join(unknown([]string{name + "=private"}), "\n"))
	}
}
