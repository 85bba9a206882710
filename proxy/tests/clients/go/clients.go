package main

import (
	"context"
	"log"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/dynamic/dynamicinformer"
	"k8s.io/client-go/metadata"
	"k8s.io/client-go/metadata/metadatainformer"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/cache"
	"k8s.io/client-go/tools/pager"
	watchtools "k8s.io/client-go/tools/watch"
	"k8s.io/klog/v2"
	logf "sigs.k8s.io/controller-runtime/pkg/log"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	metrics "sigs.k8s.io/controller-runtime/pkg/metrics/server"
)

const pause = 500 * time.Millisecond

func dynamicInformer(ctx context.Context, config *rest.Config, resource schema.GroupVersionResource, out *report) error {
	factory := dynamicinformer.NewDynamicSharedInformerFactory(dynamic.NewForConfigOrDie(config), 0)
	return inform(ctx, factory.ForResource(resource).Informer(), out)
}

func metadataInformer(ctx context.Context, config *rest.Config, resource schema.GroupVersionResource, out *report) error {
	factory := metadatainformer.NewSharedInformerFactory(metadata.NewForConfigOrDie(config), 0)
	return inform(ctx, factory.ForResource(resource).Informer(), out)
}

func inform(ctx context.Context, informer cache.SharedIndexInformer, out *report) error {
	if _, err := informer.AddEventHandler(out.handler()); err != nil {
		return err
	}
	informer.RunWithContext(ctx)
	return nil
}

// A RetryWatcher stops for good on a 410, so its user lists again.
func retryWatcher(ctx context.Context, config *rest.Config, resource schema.GroupVersionResource, out *report) error {
	client := dynamic.NewForConfigOrDie(config).Resource(resource)
	for ; ; time.Sleep(pause) {
		version, err := listPages(ctx, client, out)
		if err != nil {
			log.Print(err)
			continue
		}
		watcher, err := watchtools.NewRetryWatcherWithContext(ctx, version, &cache.ListWatch{WatchFuncWithContext: client.Watch})
		if err != nil {
			return err
		}
		for event := range watcher.ResultChan() {
			switch event.Type {
			case watch.Added, watch.Modified:
				out.put(event.Object)
			case watch.Deleted:
				out.remove(event.Object)
			default:
				log.Print(event)
			}
		}
	}
}

func pagedLists(ctx context.Context, config *rest.Config, resource schema.GroupVersionResource, out *report) error {
	client := dynamic.NewForConfigOrDie(config).Resource(resource)
	for ; ; time.Sleep(pause) {
		if _, err := listPages(ctx, client, out); err != nil {
			log.Print(err)
		}
	}
}

// listPages asks for two objects at a time, and replaces the cache with all of them.
func listPages(ctx context.Context, client dynamic.ResourceInterface, out *report) (string, error) {
	var version string
	pages := pager.New(func(ctx context.Context, options metav1.ListOptions) (runtime.Object, error) {
		page, err := client.List(ctx, options)
		if err == nil {
			version = page.GetResourceVersion()
		}
		return page, err
	})
	pages.PageSize = 2
	listed := map[string]string{}
	err := pages.EachListItem(ctx, metav1.ListOptions{}, func(object runtime.Object) error {
		listed[key(object)] = colour(object)
		return nil
	})
	if err == nil {
		out.change(func() { out.Cache = listed })
	}
	return version, err
}

// The manager finds the type by its kind, through the consumer's discovery.
func managerCache(ctx context.Context, config *rest.Config, resource schema.GroupVersionResource, out *report) error {
	logf.SetLogger(klog.Background())
	mgr, err := manager.New(config, manager.Options{Metrics: metrics.Options{BindAddress: "0"}})
	if err != nil {
		return err
	}
	widget := &unstructured.Unstructured{}
	widget.SetGroupVersionKind(resource.GroupVersion().WithKind("Widget"))
	informer, err := mgr.GetCache().GetInformer(ctx, widget)
	if err != nil {
		return err
	}
	if _, err := informer.AddEventHandler(out.handler()); err != nil {
		return err
	}
	return mgr.Start(ctx)
}
