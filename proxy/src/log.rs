//! The log's format, and warnings that every retry of every client would otherwise repeat.

use std::{
    collections::HashSet,
    fmt,
    io::IsTerminal,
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
const MAX_BYTES: usize = 4 << 10;

static SAID: Mutex<Option<(Instant, HashSet<String>)>> = Mutex::new(None);

static IS_JSON: AtomicBool = AtomicBool::new(false);

/// `RUST_LOG` overrides `level`.
pub fn start(level: LevelFilter) {
    let filter = EnvFilter::builder().with_default_directive(level.into()).from_env_lossy();
    let logs = tracing_subscriber::fmt().with_env_filter(filter).with_ansi(std::io::stderr().is_terminal());
    logs.event_format(Chosen).with_writer(std::io::stderr).init();
}

pub fn use_json(is_json: bool) {
    IS_JSON.store(is_json, Ordering::Relaxed);
}

/// The format that the config has chosen, which is read after the log starts and can be reloaded.
struct Chosen;

impl<S, N> FormatEvent<S, N> for Chosen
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

/// Logs `message` unless it was logged within the minute. Text from users and servers stays on one line.
pub fn warn_once(message: &str) {
    let message = &message[..message.floor_char_boundary(MAX_BYTES)];
    let mut said = lock(&SAID);
    said.take_if(|(since, _)| since.elapsed() > WINDOW);
    let (_, messages) = said.get_or_insert_with(|| (Instant::now(), HashSet::new()));
    if messages.len() < MAX_PER_WINDOW && messages.insert(message.to_owned()) {
        tracing::warn!("{}", message.replace(char::is_control, " "));
    }
}
