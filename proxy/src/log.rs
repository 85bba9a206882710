//! The log's format, and warnings that every retry of every client would otherwise repeat.

use std::{
    collections::{HashMap, HashSet},
    fmt,
    io::IsTerminal,
    panic::Location,
    sync::{
        Mutex,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use tracing::{Event, Subscriber, level_filters::LevelFilter};
use tracing_subscriber::{
    EnvFilter,
    fmt::{FmtContext, FormatEvent, FormatFields, format, format::Writer},
    registry::LookupSpan,
};

use crate::sync::lock;

const WINDOW: Duration = Duration::from_secs(60);
const MAX_PER_WINDOW: usize = 100;
const MAX_MESSAGE_BYTES: usize = 4 << 10;
const MAX_FIELD_BYTES: usize = 1 << 10;

/// The messages that each call site has logged in the current window.
type Logged = HashMap<&'static Location<'static>, HashSet<String>>;
static LOGGED: Mutex<Option<(Instant, Logged)>> = Mutex::new(None);

static IS_JSON: AtomicBool = AtomicBool::new(false);

/// `RUST_LOG` overrides `level`.
pub fn start(level: LevelFilter) {
    let filter = EnvFilter::builder().with_default_directive(level.into()).from_env_lossy();
    let logs = tracing_subscriber::fmt().with_env_filter(filter).with_ansi(std::io::stderr().is_terminal());
    logs.event_format(ConfiguredFormat).with_writer(std::io::stderr).init();
}

pub fn use_json(is_json: bool) {
    IS_JSON.store(is_json, Ordering::Relaxed);
}

/// Looks up `log.format` for each event, since the config is read after the log starts and can be reloaded.
struct ConfiguredFormat;

impl<S, N> FormatEvent<S, N> for ConfiguredFormat
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
{
    fn format_event(
        &self,
        context: &FmtContext<'_, S, N>,
        out: Writer<'_>,
        event: &Event<'_>,
    ) -> fmt::Result {
        let text = format().with_target(false);
        match IS_JSON.load(Ordering::Relaxed) {
            true => text.json().flatten_event(true).format_event(context, out, event),
            false => text.format_event(context, out, event),
        }
    }
}

/// Logs `message` on one line, at most once a minute. Each call site has its own limit on
/// distinct messages, so that a flood of one kind cannot hide the others.
#[track_caller]
pub fn warn_once(message: &str) {
    let message = &message[..message.floor_char_boundary(MAX_MESSAGE_BYTES)];
    let mut logged = lock(&LOGGED);
    logged.take_if(|(since, _)| since.elapsed() > WINDOW);
    let (_, call_sites) = logged.get_or_insert_with(|| (Instant::now(), HashMap::new()));
    let messages = call_sites.entry(Location::caller()).or_default();
    if messages.len() < MAX_PER_WINDOW && messages.insert(message.to_owned()) {
        tracing::warn!("{}", message.replace(char::is_control, " "));
    }
}

/// Bounds a caller's text before it becomes a field of a log line.
pub fn truncate(text: &str) -> &str {
    &text[..text.floor_char_boundary(MAX_FIELD_BYTES)]
}
