import io.fabric8.kubernetes.api.model.GenericKubernetesResource;
import io.fabric8.kubernetes.client.KubernetesClient;
import io.fabric8.kubernetes.client.KubernetesClientBuilder;
import io.fabric8.kubernetes.client.dsl.base.ResourceDefinitionContext;
import io.fabric8.kubernetes.client.http.AsyncBody;
import io.fabric8.kubernetes.client.http.HttpRequest;
import io.fabric8.kubernetes.client.http.HttpResponse;
import io.fabric8.kubernetes.client.http.Interceptor;
import io.fabric8.kubernetes.client.informers.ResourceEventHandler;
import io.fabric8.kubernetes.client.informers.SharedIndexInformer;
import io.fabric8.kubernetes.client.informers.cache.Cache;
import io.fabric8.kubernetes.client.utils.KubernetesSerialization;
import java.nio.ByteBuffer;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.Objects;
import java.util.TreeMap;
import java.util.concurrent.CompletableFuture;
import java.util.function.Function;

/**
 * Keeps caches of widgets and of APIBindings with fabric8's informers, and prints them whenever they change.
 *
 * <p>Usage: Informer GROUP, with KUBECONFIG set. ../README.md has the output's format.
 */
public final class Informer implements Interceptor {
  private final KubernetesSerialization json = new KubernetesSerialization();
  private final Map<String, String> widgets = new TreeMap<>();
  private final Map<String, String> bindings = new TreeMap<>();
  private int lists;
  private int watchLists;
  private int plainWatches;

  private Informer() {}

  public static void main(String[] arguments) {
    var self = new Informer();
    var builder = new KubernetesClientBuilder();
    builder.withHttpClientBuilderConsumer(http -> http.addOrReplaceInterceptor("counter", self));
    try (KubernetesClient client = builder.build()) {
      var widgets = informer(client, arguments[0], "v1", "Widget", true);
      var bindings = informer(client, "apis.kcp.io", "v1alpha1", "APIBinding", false);
      CompletableFuture.anyOf(
              self.follow(widgets, self.widgets, it -> it.getMetadata().getLabels().get("colour")),
              self.follow(bindings, self.bindings, it -> it.getMetadata().getAnnotations().get("kcp.io/path")))
          .join();
    }
  }

  private static SharedIndexInformer<GenericKubernetesResource> informer(
      KubernetesClient client, String group, String version, String kind, boolean namespaced) {
    var type =
        new ResourceDefinitionContext.Builder()
            .withGroup(group)
            .withVersion(version)
            .withKind(kind)
            .withNamespaced(namespaced)
            .build();
    return client.genericKubernetesResources(type).inAnyNamespace().runnableInformer(0);
  }

  /** Starts the informer, and returns a future that completes when it stops. */
  private CompletableFuture<Void> follow(
      SharedIndexInformer<GenericKubernetesResource> informer,
      Map<String, String> cache,
      Function<GenericKubernetesResource, String> value) {
    informer.addEventHandler(
        new ResourceEventHandler<GenericKubernetesResource>() {
          @Override
          public void onAdd(GenericKubernetesResource object) {
            String text = Objects.toString(value.apply(object), "");
            change(() -> cache.put(Cache.metaNamespaceKeyFunc(object), text));
          }

          @Override
          public void onUpdate(GenericKubernetesResource old, GenericKubernetesResource object) {
            onAdd(object);
          }

          @Override
          public void onDelete(GenericKubernetesResource object, boolean isFinalStateUnknown) {
            change(() -> cache.remove(Cache.metaNamespaceKeyFunc(object)));
          }
        });
    informer.start();
    return informer.stopped().toCompletableFuture();
  }

  /** Counts the successful requests, because an informer reports neither its lists nor how it watches. */
  @Override
  public void after(HttpRequest request, HttpResponse<?> response, AsyncBody.Consumer<List<ByteBuffer>> body) {
    String query = Objects.toString(request.uri().getQuery(), "");
    boolean isWatch = query.contains("watch=true");
    boolean isWidgets = request.uri().getPath().endsWith("/widgets");
    if (response.code() == 200 && isWatch) {
      change(() -> plainWatches++);
    } else if (response.code() == 200 && isWidgets) {
      change(() -> lists++);
    } else if (response.code() == 101 && isWidgets && query.contains("sendInitialEvents=true")) {
      change(() -> watchLists++);
    }
  }

  private synchronized void change(Runnable edit) {
    edit.run();
    var report = new LinkedHashMap<String, Object>();
    report.put("cache", widgets);
    report.put("lists", lists);
    report.put("watchLists", watchLists);
    report.put("bindings", bindings);
    report.put("plainWatches", plainWatches);
    System.out.println(json.asJson(report));
  }
}
