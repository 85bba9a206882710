//! Warnings for faults that every retry of every client would otherwise repeat.

use std::{
    collections::HashSet,
    sync::Mutex,
    time::{Duration, Instant},
};

use crate::sync::lock;

const WINDOW: Duration = Duration::from_secs(60);
const MAX_PER_WINDOW: usize = 100;

static SAID: Mutex<Option<(Instant, HashSet<String>)>> = Mutex::new(None);

/// Logs `message` unless it was logged within the minute. Text from users and servers stays on one line.
pub fn warn_once(message: &str) {
    let mut said = lock(&SAID);
    said.take_if(|(since, _)| since.elapsed() > WINDOW);
    let (_, messages) = said.get_or_insert_with(|| (Instant::now(), HashSet::new()));
    if messages.len() < MAX_PER_WINDOW && messages.insert(message.to_owned()) {
        tracing::warn!("{}", message.replace(char::is_control, " "));
    }
}
