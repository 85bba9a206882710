// Keeps a cache of one resource with a real Kubernetes client, and prints it whenever it changes.
//
// Usage: clients KIND GROUP, with KUBECONFIG set. ../README.md has the output's format.
package main

import (
	"context"
	"fmt"
	"log"
	"net/http"
	"os"

	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
)

type client func(context.Context, *rest.Config, schema.GroupVersionResource, *report) error

var clients = map[string]client{
	"dynamic":       dynamicInformer,
	"metadata":      metadataInformer,
	"retry-watcher": retryWatcher,
	"pager":         pagedLists,
	"manager":       managerCache,
	"leader":        electLeaders,
}

func main() {
	if err := run(os.Args[1:]); err != nil {
		log.Fatal(err)
	}
}

func run(args []string) error {
	if len(args) != 2 || clients[args[0]] == nil {
		return fmt.Errorf("usage: clients KIND GROUP; got %q", args)
	}
	config, err := clientcmd.BuildConfigFromFlags("", os.Getenv("KUBECONFIG"))
	if err != nil {
		return err
	}
	out := newReport()
	config.Wrap(func(next http.RoundTripper) http.RoundTripper { return counter{next, out} })
	widgets := schema.GroupVersionResource{Group: args[1], Version: "v1", Resource: "widgets"}
	return clients[args[0]](context.Background(), config, widgets, out)
}
