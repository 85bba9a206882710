package main

import (
	"context"
	"time"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/leaderelection"
	"k8s.io/client-go/tools/leaderelection/resourcelock"
)

// electLeaders has two candidates lead one after the other, in protobuf, on the Lease default/GROUP.
// Each renews the Lease a few times. A candidate that still leads then appears in the report's cache.
func electLeaders(ctx context.Context, config *rest.Config, resource schema.GroupVersionResource, out *report) error {
	config.ContentType, config.AcceptContentTypes = runtime.ContentTypeProtobuf, runtime.ContentTypeProtobuf
	client := kubernetes.NewForConfigOrDie(config)
	for _, name := range []string{"first", "second"} {
		identity := resourcelock.ResourceLockConfig{Identity: name}
		lock, err := resourcelock.New(resourcelock.LeasesResourceLock, "default", resource.Group, client.CoreV1(), client.CoordinationV1(), identity)
		if err != nil {
			return err
		}
		term, resign := context.WithCancel(ctx)
		lead := func(leading context.Context) {
			time.Sleep(4 * pause)
			if leading.Err() == nil {
				out.change(func() { out.Cache[name] = "led" })
			}
			resign()
		}
		leaderelection.RunOrDie(term, leaderelection.LeaderElectionConfig{
			Lock:            lock,
			LeaseDuration:   time.Minute,
			RenewDeadline:   30 * time.Second,
			RetryPeriod:     pause,
			ReleaseOnCancel: true,
			Callbacks:       leaderelection.LeaderCallbacks{OnStartedLeading: lead, OnStoppedLeading: func() {}},
		})
	}
	return nil
}
