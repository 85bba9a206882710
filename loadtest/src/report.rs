//! Collects samples, and prints their medians as tables or JSON.

use std::fmt::Write;

use anyhow::{Context, Result};
use serde_json::{Value, json};

#[derive(Default)]
pub struct Report {
    figures: Vec<Figure>,
    targets: Vec<Target>,
}

struct Figure {
    table: String,
    subject: String,
    measure: &'static str,
    /// In ascending order.
    samples: Vec<f64>,
}

struct Target {
    name: String,
    value: f64,
    bound: Bound,
}

#[derive(Clone, Copy)]
pub enum Bound {
    AtMost(f64),
    AtLeast(f64),
}

impl Report {
    pub fn add(&mut self, table: &str, subject: &str, measure: &'static str, value: f64) {
        let index = self.find(table, subject, measure).unwrap_or_else(|| {
            self.figures.push(Figure {
                table: table.into(),
                subject: subject.into(),
                measure,
                samples: Vec::new(),
            });
            self.figures.len() - 1
        });
        let samples = &mut self.figures[index].samples;
        samples.insert(samples.partition_point(|sample| *sample < value), value);
    }

    pub fn median(&self, table: &str, subject: &str, measure: &str) -> Result<f64> {
        let index =
            self.find(table, subject, measure).with_context(|| format!("no {measure} for {subject}"))?;
        Ok(self.figures[index].median())
    }

    pub fn target(&mut self, name: impl Into<String>, value: f64, bound: Bound) {
        self.targets.push(Target { name: name.into(), value, bound });
    }

    fn find(&self, table: &str, subject: &str, measure: &str) -> Option<usize> {
        self.figures.iter().position(|it| it.table == table && it.subject == subject && it.measure == measure)
    }

    /// Formats the figures and the targets as Markdown tables.
    pub fn tables(&self) -> String {
        let mut text = String::new();
        for table in distinct(self.figures.iter().map(|figure| &*figure.table)) {
            let figures = || self.figures.iter().filter(|figure| figure.table == table);
            let mut measures = distinct(figures().map(|figure| figure.measure));
            measures.sort_by_key(|measure| !measure.starts_with("CPU"));
            let mut rows = vec![[table].iter().chain(&measures).map(|text| text.to_string()).collect()];
            for subject in distinct(figures().map(|figure| &*figure.subject)) {
                let cell =
                    |measure: &&str| self.find(table, subject, measure).map(|at| self.figures[at].cell());
                rows.push(
                    [subject.to_owned()]
                        .into_iter()
                        .chain(measures.iter().map(cell).map(Option::unwrap_or_default))
                        .collect(),
                );
            }
            text += &aligned(&rows);
        }
        if self.targets.is_empty() {
            return text;
        }
        let mut rows = vec![["Target", "Bound", "Measured", "Met"].map(String::from).to_vec()];
        rows.extend(self.targets.iter().map(|target| {
            let bound = match target.bound {
                Bound::AtMost(bound) => format!("≤ {}", rounded(bound)),
                Bound::AtLeast(bound) => format!("≥ {}", rounded(bound)),
            };
            vec![
                target.name.clone(),
                bound,
                rounded(target.value),
                if target.is_met() { "yes" } else { "NO" }.into(),
            ]
        }));
        text + &aligned(&rows)
    }

    pub fn json(&self, machine: &str) -> Value {
        let figure = |it: &Figure| json!({"table": it.table, "subject": it.subject, "measure": it.measure, "median": it.median(), "samples": it.samples});
        let target = |it: &Target| {
            let (key, bound) = match it.bound {
                Bound::AtMost(bound) => ("atMost", bound),
                Bound::AtLeast(bound) => ("atLeast", bound),
            };
            json!({"name": it.name, "value": it.value, key: bound, "met": it.is_met()})
        };
        json!({
            "machine": machine,
            "figures": self.figures.iter().map(figure).collect::<Value>(),
            "targets": self.targets.iter().map(target).collect::<Value>(),
        })
    }
}

impl Figure {
    fn median(&self) -> f64 {
        (self.samples[(self.samples.len() - 1) / 2] + self.samples[self.samples.len() / 2]) / 2.0
    }

    /// Formats the median ± half the range of the samples.
    fn cell(&self) -> String {
        match self.samples[..] {
            [least, .., most] if most > least => {
                format!(
                    "{} ±{}",
                    rounded_like(self.median(), self.median()),
                    rounded_like((most - least) / 2.0, self.median())
                )
            }
            _ => rounded(self.median()),
        }
    }
}

impl Target {
    fn is_met(&self) -> bool {
        match self.bound {
            Bound::AtMost(bound) => self.value <= bound,
            Bound::AtLeast(bound) => self.value >= bound,
        }
    }
}

fn rounded(value: f64) -> String {
    if value.fract() == 0.0 { format!("{value}") } else { rounded_like(value, value) }
}

/// Formats `value` with the decimals that suit `reference`: two below 10, one below 100, otherwise none.
fn rounded_like(value: f64, reference: f64) -> String {
    let decimals = [10.0, 100.0].iter().filter(|limit| reference < **limit).count();
    format!("{value:.decimals$}")
}

fn distinct<'a>(all: impl Iterator<Item = &'a str>) -> Vec<&'a str> {
    let mut seen = std::collections::HashSet::new();
    all.filter(|text| seen.insert(*text)).collect()
}

/// Formats `rows` as a Markdown table with aligned columns. The first row is the header.
fn aligned(rows: &[Vec<String>]) -> String {
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let rule: Vec<String> = (0..rows[0].len()).map(|column| "-".repeat(width(column))).collect();
    let mut text = String::new();
    for row in [&rows[0], &rule].into_iter().chain(&rows[1..]) {
        for (column, cell) in row.iter().enumerate() {
            write!(text, "| {cell:0$} ", width(column)).expect("a String takes any text");
        }
        text += "|\n";
    }
    text + "\n"
}
