package client

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
)

func TestLayersHaveNoTimeoutButStillWarn(t *testing.T) {
	for setting, want := range map[string]terms{"": {0, true}, "7": {7 * time.Second, true}, "off": {0, false}} {
		got, err := readTerms(NoDefaultTimeout, func(string) string { return setting })
		assert.NoError(t, err)
		assert.Equal(t, want, *got, setting)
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
