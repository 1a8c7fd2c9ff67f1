package client

import (
	"math"
	"strconv"
	"strings"
	"time"

	"github.com/commsvc/commsvc/internal/fault"
)

const (
	defaultTimeout = 10 * time.Minute
	// Longer timeouts mean none, which keeps sums of durations from overflowing.
	longestTimeout = 100 * 365 * 24 * time.Hour

	// NoTimeout is the Config.Timeout of a communicator that waits for ever.
	NoTimeout = -1
	// NoDevice is the Config.Device of a rank that names no GPU.
	NoDevice = -1
)

// Config is commsvc_config_t.
type Config struct {
	Timeout    float64 // seconds; 0 for the default
	Device     int
	Rendezvous string // "" for one node
}

// DefaultConfig is COMMSVC_CONFIG_INIT.
func DefaultConfig() Config { return Config{Device: NoDevice} }

// terms is a communicator's timeout, which can change.
type terms struct {
	timeout time.Duration // 0 for none
	isSet   bool          // by the user
}

// settings is what else a communicator keeps of the environment.
type settings struct {
	forceStaging bool
	// shortcuts lets ranks do without the sidecar, and kernels lets them launch some.
	shortcuts, kernels bool
}

func readTerms(seconds float64, getenv func(string) string) (_ *terms, err error) {
	t := &terms{isSet: seconds != 0 || strings.TrimSpace(getenv("COMMSVC_TIMEOUT")) != ""}
	switch {
	case seconds == 0:
		t.timeout, err = parseTimeout(getenv("COMMSVC_TIMEOUT"))
	case seconds > 0:
		t.timeout = fromSeconds(seconds)
	case seconds != NoTimeout:
		err = fault.New(fault.Arg, "the timeout %v is not a number of seconds, 0 or COMMSVC_NO_TIMEOUT", seconds)
	}
	return t, err
}

func readSettings(getenv func(string) string) (s settings, _ error) {
	switch staging := getenv("COMMSVC_STAGING"); strings.ToLower(strings.TrimSpace(staging)) {
	case "", "auto":
	case "always":
		s.forceStaging = true
	default:
		return s, fault.New(fault.Arg, "COMMSVC_STAGING is %q: set it to auto or always", staging)
	}
	switch executor := getenv("COMMSVC_EXECUTOR"); strings.ToLower(strings.TrimSpace(executor)) {
	case "", "auto":
		s.shortcuts = true
	case "sidecar":
	default:
		return s, fault.New(fault.Arg, "COMMSVC_EXECUTOR is %q: set it to auto or sidecar", executor)
	}
	// With that setting a launch would block the caller until its stream has stopped waiting.
	blocking := strings.TrimSpace(getenv("CUDA_LAUNCH_BLOCKING"))
	s.kernels = s.shortcuts && (blocking == "" || blocking == "0")
	return s, nil
}

func parseTimeout(setting string) (time.Duration, error) {
	switch strings.ToLower(strings.TrimSpace(setting)) {
	case "":
		return defaultTimeout, nil
	case "off":
		return 0, nil
	}
	timeout, ok := parseTime(setting)
	if !ok {
		return 0, fault.New(fault.Arg, "COMMSVC_TIMEOUT is %q: set it to a time above zero, such as 30, 30s or 5m, or to off", setting)
	}
	return timeout, nil
}

// parseTime reads one above zero, in seconds unless it has a unit.
func parseTime(setting string) (_ time.Duration, ok bool) {
	text := strings.ToLower(strings.TrimSpace(setting))
	seconds, err := strconv.ParseFloat(text, 64)
	if d, unitErr := time.ParseDuration(text); unitErr == nil {
		seconds, err = d.Seconds(), nil
	}
	return fromSeconds(seconds), err == nil && !math.IsNaN(seconds) && seconds > 0
}

func fromSeconds(seconds float64) time.Duration {
	if seconds > longestTimeout.Seconds() {
		return 0
	}
	return max(time.Duration(seconds*float64(time.Second)), 1)
}
