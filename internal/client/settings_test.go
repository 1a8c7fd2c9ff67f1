package client

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
)

func TestParseTimeout(t *testing.T) {
	for text, want := range map[string]time.Duration{
		"": 10 * time.Minute, "30": 30 * time.Second, "30s": 30 * time.Second, " 0.5 ": 500 * time.Millisecond,
		"1M30S": 90 * time.Second, "250ms": 250 * time.Millisecond, "off": 0, "OFF": 0, "inf": 0, "1e30": 0,
	} {
		got, err := parseTimeout(text)
		assert.NoError(t, err, text)
		assert.Equal(t, want, got, text)
	}
	for _, text := range []string{"0", "0s", "-1", "nan", "soon", "1,5", "30 seconds"} {
		_, err := parseTimeout(text)
		assert.ErrorContains(t, err, "COMMSVC_TIMEOUT is", text)
	}
}

func TestConfigComesBeforeTheEnvironment(t *testing.T) {
	getenv := func(name string) string { return map[string]string{"COMMSVC_TIMEOUT": "7"}[name] }
	for configured, want := range map[float64]time.Duration{0: 7 * time.Second, 2: 2 * time.Second, NoTimeout: 0} {
		s, err := readTerms(configured, getenv)
		assert.NoError(t, err)
		assert.Equal(t, want, s.timeout)
	}
	_, err := readSettings(func(string) string { return "yes" })
	assert.ErrorContains(t, err, "COMMSVC_STAGING")
}
