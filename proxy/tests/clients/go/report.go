package main

import (
	"encoding/json"
	"log"
	"net/http"
	"os"
	"strings"
	"sync"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/tools/cache"
)

// report holds the client's cache, and the number of lists and streaming lists that it has made.
type report struct {
	mutex      sync.Mutex
	Cache      map[string]string `json:"cache"`
	Lists      int               `json:"lists"`
	WatchLists int               `json:"watchLists"`
}

func newReport() *report {
	return &report{Cache: map[string]string{}}
}

func (r *report) change(edit func()) {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	edit()
	if err := json.NewEncoder(os.Stdout).Encode(r); err != nil {
		log.Fatal(err)
	}
}

func (r *report) put(object any) {
	r.change(func() { r.Cache[key(object)] = colour(object) })
}

func (r *report) remove(object any) {
	r.change(func() { delete(r.Cache, key(object)) })
}

func (r *report) handler() cache.ResourceEventHandler {
	return cache.ResourceEventHandlerFuncs{
		AddFunc:    r.put,
		UpdateFunc: func(_, object any) { r.put(object) },
		DeleteFunc: r.remove,
	}
}

func key(object any) string {
	key, err := cache.DeletionHandlingMetaNamespaceKeyFunc(object)
	if err != nil {
		log.Fatal(err)
	}
	return key
}

// The colour is a label, so that metadata-only clients see it too.
func colour(object any) string {
	return object.(metav1.Object).GetLabels()["colour"]
}

// counter counts list requests in the HTTP transport, because informers do not report when they list again.
// A list counts once, however many pages it has.
type counter struct {
	next http.RoundTripper
	out  *report
}

func (c counter) RoundTrip(request *http.Request) (*http.Response, error) {
	response, err := c.next.RoundTrip(request)
	if err != nil || response.StatusCode != http.StatusOK || !strings.HasSuffix(request.URL.Path, "/widgets") {
		return response, err
	}
	if query := request.URL.Query(); query.Get("sendInitialEvents") == "true" {
		c.out.change(func() { c.out.WatchLists++ })
	} else if !query.Has("watch") && !query.Has("continue") {
		c.out.change(func() { c.out.Lists++ })
	}
	return response, nil
}
