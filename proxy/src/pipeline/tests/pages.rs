//! `limit` and `continue`, with and without a copy.

use std::time::Duration;

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use fastrand::Rng;
use serde_json::{Value, json};
use tokio::time::sleep;

use super::{Kcp, Proxy, WIDGETS, json_of, widgets_for};

/// A server lists `a-b` before `a`.
const NAMESPACES: [&str; 5] = ["a", "a-b", "b-hidden", "c", "z-hidden"];

fn scene() -> Kcp {
    let kcp = Kcp::new();
    for namespace in NAMESPACES.iter().filter(|name| !name.contains("hidden")) {
        kcp.store.write("consumer", "namespaces", &format!("/{namespace}"), Some(json!({})));
    }
    kcp
}

fn instance(kcp: &Kcp, cache: bool) -> Proxy {
    let mut replica = widgets_for(json!({"paths": ["root:*"]}));
    replica["cache"] = cache.into();
    kcp.proxy(json!({"replicas": [replica]}))
}

fn change(kcp: &Kcp, rng: &mut Rng) {
    let at = format!("{}/w{}", NAMESPACES[rng.usize(..5)], rng.u8(..12));
    let labels = if rng.bool() { json!({"odd": ""}) } else { json!({}) };
    let widget = json!({"metadata": {"labels": labels}, "spec": rng.u32(..)});
    kcp.store.write("provider", "widgets", &at, (rng.u8(..4) > 0).then_some(widget));
}

async fn read(proxy: &Proxy, url: &str) -> Value {
    json_of(proxy.get("root:consumer", url).await).await
}

fn token(list: &Value) -> Option<String> {
    list["metadata"]["continue"].as_str().map(str::to_owned)
}

#[tokio::test(start_paused = true)]
async fn pages_are_full_and_add_up_to_the_first_pages_snapshot_on_any_instance() {
    for seed in 0..120 {
        let (kcp, rng) = (scene(), &mut Rng::with_seed(seed));
        // With the last two, the source misreads the tokens that the proxy makes.
        kcp.store.state().token_prefix = ["", "", "/", "~"][rng.usize(..4)];
        (0..rng.u8(..60)).for_each(|_| change(&kcp, rng));
        let instances = [instance(&kcp, true), instance(&kcp, false)];
        let within = ["", "", "/namespaces/a", "/namespaces/b-hidden"][rng.usize(..4)];
        let url =
            format!("/apis/example.io/v1{within}/widgets?labelSelector={}", ["", "odd"][rng.usize(..2)]);
        let (whole, limit) = (read(&instances[0], &url).await, rng.usize(1..6));

        let (mut items, mut next) = (Vec::new(), Some(String::new()));
        while let Some(last) = next {
            let page =
                read(&instances[rng.usize(..2)], &format!("{url}&limit={limit}&continue={last}")).await;
            let on_page = page["items"].as_array().unwrap_or_else(|| panic!("seed {seed}: {page}"));
            next = token(&page);
            let sizes = if next.is_some() { limit..=limit } else { usize::from(!last.is_empty())..=limit };
            assert!(sizes.contains(&on_page.len()), "seed {seed}: {page}");
            assert_eq!(
                page["metadata"]["resourceVersion"], whole["metadata"]["resourceVersion"],
                "seed {seed}"
            );
            let decoded = URL_SAFE_NO_PAD.decode(next.as_deref().unwrap_or_default()).unwrap();
            assert!(!String::from_utf8(decoded).unwrap().contains("hidden"), "seed {seed}");
            items.extend_from_slice(on_page);

            (0..3).for_each(|_| change(&kcp, rng));
            let toggled = format!("/{}", NAMESPACES[rng.usize(..5)]);
            kcp.store.write("consumer", "namespaces", &toggled, rng.bool().then(|| json!({})));
            sleep(Duration::from_millis(10)).await;
        }
        assert_eq!(Value::from(items), whole["items"], "seed {seed}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_later_page_costs_the_source_one_small_request_or_none() {
    for cache in [false, true] {
        let (kcp, write) = (scene(), |kcp: &Kcp, index: u32| {
            kcp.store.write("provider", "widgets", &format!("a/w{index:02}"), Some(json!({})));
        });
        (0..50).for_each(|index| write(&kcp, index));
        let proxy = instance(&kcp, cache);
        let (mut next, mut pages) = (Some(String::new()), 0);
        while let Some(last) = next {
            next = token(&read(&proxy, &format!("{WIDGETS}?limit=10&continue={last}")).await);
            pages += 1;
            write(&kcp, 49);
            sleep(Duration::from_millis(10)).await;
        }
        let expected = if cache { (2, 0) } else { (5, 5) };
        assert_eq!((pages, (kcp.seen("/widgets").len(), kcp.seen("limit=12").len())), (5, expected));
    }
}

#[tokio::test(start_paused = true)]
async fn a_token_expires_with_its_revision_or_its_replicas_config() {
    for cache in [false, true] {
        let kcp = scene();
        let write = |at: &str, size| {
            kcp.store.write("provider", "widgets", at, Some(json!({"spec": "x".repeat(size)})))
        };
        ["a/1", "a/2"].into_iter().for_each(|at| write(at, 1));
        let proxy = instance(&kcp, cache);
        let later = format!(
            "{WIDGETS}?continue={}",
            token(&read(&proxy, &format!("{WIDGETS}?limit=1")).await).unwrap()
        );
        assert_eq!(read(&proxy, &later).await["items"][0]["metadata"]["name"], "2");

        let mut renamed = widgets_for(json!({"paths": ["root:*"]}));
        renamed["name"] = "other".into();
        assert_eq!(read(&kcp.proxy(json!({"replicas": [renamed]})), &later).await["code"], 410);

        // These changes are more than a copy of this size remembers.
        (0..3).for_each(|_| write("a/3", 50_000));
        kcp.store.compact();
        sleep(Duration::from_millis(10)).await;
        assert_eq!(read(&proxy, &later).await["reason"], "Expired");
    }
}
