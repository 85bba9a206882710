// Package kcp keeps the dependencies of kcp's end-to-end tests in go.mod, which `go mod tidy` would remove otherwise.
package kcp

import _ "github.com/kcp-dev/kcp/test/e2e/framework"
