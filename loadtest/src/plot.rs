//! Line charts in SVG.

use std::path::Path;

use anyhow::Result;
use plotters::prelude::*;

use crate::peer::Peer;

/// One colour for each peer, and a last one for a replica. They stay distinct with red-green colour
/// blindness.
const COLORS: [RGBColor; Peer::ALL.len() + 1] = [
    RGBColor(120, 120, 120),
    RGBColor(0, 114, 178),
    RGBColor(86, 180, 233),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(213, 94, 0),
    RGBColor(230, 159, 0),
];

pub struct Plot {
    pub file: &'static str,
    pub title: String,
    pub x: &'static str,
    pub y: &'static str,
    pub x_label: fn(&f64) -> String,
    pub lines: Vec<(String, Vec<(f64, f64)>)>,
}

impl Plot {
    pub fn integer_label(x: &f64) -> String {
        format!("{x:.0}")
    }

    pub fn draw(&self, folder: &Path) -> Result<()> {
        let points = || self.lines.iter().flat_map(|(_, points)| points);
        let (right, top) = points().fold((0.0, 0.0), |(right, top), (x, y)| (x.max(right), y.max(top)));
        let path = folder.join(self.file);
        let area = SVGBackend::new(&path, (720, 380)).into_drawing_area();
        area.fill(&WHITE)?;
        let mut chart = ChartBuilder::on(&area)
            .caption(&self.title, ("sans-serif", 20))
            .margin(20)
            .margin_right(40)
            .x_label_area_size(40)
            .y_label_area_size(65)
            .build_cartesian_2d(0.0..right, 0.0..top * 1.05)?;
        let mut mesh = chart.configure_mesh();
        mesh.max_light_lines(0).x_labels(5).x_label_formatter(&self.x_label).label_style(("sans-serif", 15));
        mesh.x_desc(self.x).y_desc(self.y).draw()?;
        for (name, points) in &self.lines {
            let peer = Peer::ALL.iter().position(|peer| peer.name() == name);
            let style = COLORS[peer.unwrap_or(Peer::ALL.len())].stroke_width(2);
            let line = chart.draw_series(LineSeries::new(points.iter().copied(), style))?;
            line.label(name).legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style));
        }
        let mut legend = chart.configure_series_labels();
        legend.position(SeriesLabelPosition::UpperLeft).label_font(("sans-serif", 15));
        legend.background_style(WHITE).draw()?;
        Ok(area.present()?)
    }
}
