//! Compiles and runs the regular expressions of `matches`.

use std::{cell::RefCell, collections::HashMap, error::Error};

use regex_automata::{Input, hybrid::dfa::DFA, nfa::thompson, util::syntax};

use super::{limits, re2};

const MAX_SOURCE: usize = 4_096;
const MAX_COMPILED: usize = 10 << 20;
/// For the states that one search builds. They are dropped when it ends.
const SEARCH_MEMORY: usize = 1 << 20;
/// A search checks the deadline once for this many bytes of text.
const STRIDE: usize = 64;
/// When the patterns that one request has computed reach either limit, their cache is emptied.
const CACHE_ENTRIES: usize = 64;
const CACHE_BYTES: usize = 4 << 20;

thread_local! {
    /// The patterns that are not constants. The cache ends with the thread of its request.
    static COMPUTED: RefCell<HashMap<String, Pattern>> = RefCell::default();
}

#[derive(Debug)]
pub struct Pattern(DFA);

impl Pattern {
    /// `source` has the syntax of Go's `regexp` package.
    pub fn compile(source: &str) -> Result<Self, String> {
        Self::build(source, re2::translate)
            .map_err(|why| format!("{source:?} is not a regular expression: {why}"))
    }

    /// A constant that Go refuses may have the syntax of the `regex` crate, which released configs use.
    pub fn compile_constant(source: &str) -> Result<Self, String> {
        Self::compile(source).or_else(|why| Self::build(source, |source| Ok(source.into())).or(Err(why)))
    }

    fn build(source: &str, translate: fn(&str) -> Result<String, String>) -> Result<Self, String> {
        if source.len() > MAX_SOURCE {
            return Err(format!("it has more than {MAX_SOURCE} bytes"));
        }
        // The parser's message quotes the translated pattern first, and gives the cause on its last line.
        let cause = |error: &dyn Error| {
            error.to_string().lines().last().unwrap_or_default().trim_start_matches("error: ").to_owned()
        };
        let tree = syntax::parse(&translate(source)?).map_err(|error| cause(&error))?;
        let config = thompson::Config::new().nfa_size_limit(Some(MAX_COMPILED));
        let nfa = thompson::Compiler::new()
            .configure(config.which_captures(thompson::WhichCaptures::None))
            .build_from_hir(&tree)
            .map_err(|error| cause(&error))?;
        let config = DFA::config().cache_capacity(SEARCH_MEMORY).skip_cache_capacity_check(true);
        DFA::builder().configure(config).build_from_nfa(nfa).map(Self).map_err(|error| cause(&error))
    }

    /// Steps through the text itself, since a search by the crate cannot be stopped at the deadline.
    pub fn is_match(&self, text: &str) -> Result<bool, String> {
        let (dfa, cache) = (&self.0, &mut self.0.create_cache());
        let mut state =
            dfa.start_state_forward(cache, &Input::new(text)).map_err(|error| error.to_string())?;
        for chunk in text.as_bytes().chunks(STRIDE) {
            limits::check()?;
            for byte in chunk {
                state = dfa.next_state(cache, state, *byte).map_err(|error| error.to_string())?;
                if state.is_match() || state.is_dead() {
                    return Ok(state.is_match());
                }
            }
        }
        Ok(dfa.next_eoi_state(cache, state).map_err(|error| error.to_string())?.is_match())
    }
}

/// Matches against a pattern that was not known when the config loaded.
pub fn is_match(text: &str, source: &str) -> Result<bool, String> {
    COMPUTED.with_borrow_mut(|cache| {
        if let Some(pattern) = cache.get(source) {
            return pattern.is_match(text);
        }
        let bytes: usize = cache.values().map(|pattern| pattern.0.get_nfa().memory_usage()).sum();
        if cache.len() >= CACHE_ENTRIES || bytes >= CACHE_BYTES {
            cache.clear();
        }
        cache.entry(source.to_owned()).or_insert(Pattern::compile(source)?).is_match(text)
    })
}
