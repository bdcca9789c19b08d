//! Draws line charts, one above another, as SVG.

use std::error::Error;
use std::ops::Range;

use plotters::coord::Shift;
use plotters::coord::ranged1d::{KeyPointHint, NoDefaultFormatting, ValueFormatter};
use plotters::coord::types::RangedCoordf64;
use plotters::prelude::*;

const WIDTH: u32 = 1000;
const TITLE_HEIGHT: u32 = 40;
const CHART_HEIGHT: u32 = 420;
const FONT: &str = "sans-serif";
/// Okabe and Ito's, which stay apart for colour-blind readers.
const COLOURS: [RGBColor; 7] = [
    RGBColor(0, 114, 178),
    RGBColor(230, 159, 0),
    RGBColor(0, 158, 115),
    RGBColor(213, 94, 0),
    RGBColor(204, 121, 167),
    RGBColor(86, 180, 233),
    RGBColor(0, 0, 0),
];

pub struct Chart {
    pub title: &'static str,
    pub x: Axis,
    pub y: Axis,
    pub lines: Vec<Line>,
    /// Whether each point is a measurement of its own.
    pub marked: bool,
}

/// A linear axis with its labels. Whoever wants a logarithmic one gives it logarithms.
#[derive(Clone)]
pub struct Axis {
    pub span: Range<f64>,
    pub ticks: Vec<(f64, String)>,
}

pub struct Line {
    pub name: String,
    pub points: Vec<(f64, f64)>,
}

pub fn to_svg(title: &str, charts: &[Chart]) -> Result<String, Box<dyn Error>> {
    let mut svg = String::new();
    let height = TITLE_HEIGHT + CHART_HEIGHT * charts.len() as u32;
    {
        let page = SVGBackend::with_string(&mut svg, (WIDTH, height)).into_drawing_area();
        page.fill(&WHITE)?;
        let (top, rest) = page.split_vertically(TITLE_HEIGHT);
        // A character is about 0.45 of the font's size wide, and a title can have 170.
        let size = (f64::from(WIDTH) / 0.45 / title.len() as f64).min(22.0);
        top.margin(12, 0, 0, 0).titled(title, (FONT, size))?;
        for (chart, area) in charts.iter().zip(rest.split_evenly((charts.len(), 1))) {
            chart.draw(&area)?;
        }
        page.present()?;
    }
    Ok(svg)
}

impl Chart {
    fn draw(&self, area: &DrawingArea<SVGBackend<'_>, Shift>) -> Result<(), Box<dyn Error>> {
        // The legend has a column of its own, where it hides no line.
        let (area, legend) = area.split_horizontally(WIDTH - 130);
        let mut chart = ChartBuilder::on(&area)
            .caption(self.title, (FONT, 20))
            .margin(16)
            .margin_right(40)
            .x_label_area_size(28)
            .y_label_area_size(88)
            .build_cartesian_2d(self.x.clone(), self.y.clone())?;
        let mut mesh = chart.configure_mesh();
        mesh.label_style((FONT, 16)).bold_line_style(BLACK.mix(0.12)).max_light_lines(0).draw()?;
        for (index, line) in self.lines.iter().enumerate() {
            // Once the colours run out, they return in thinner lines.
            let width = if index < COLOURS.len() { 3 } else { 1 };
            let style = COLOURS[index % COLOURS.len()].filled().stroke_width(width);
            let series = LineSeries::new(line.points.iter().copied(), style);
            chart.draw_series(series.point_size(if self.marked { 4 } else { 0 }))?;
            let y = 50 + 20 * index as i32;
            legend.draw(&PathElement::new([(0, y + 6), (24, y + 6)], style))?;
            legend.draw(&Text::new(line.name.as_str(), (32, y), (FONT, 16)))?;
        }
        Ok(())
    }
}

impl Ranged for Axis {
    type FormatOption = NoDefaultFormatting;
    type ValueType = f64;

    fn map(&self, value: &f64, pixels: (i32, i32)) -> i32 {
        RangedCoordf64::from(self.range()).map(value, pixels)
    }

    fn key_points<Hint: KeyPointHint>(&self, hint: Hint) -> Vec<f64> {
        let places = self.ticks.iter().map(|&(place, _)| place);
        if hint.max_num_points() == 0 { Vec::new() } else { places.collect() }
    }

    fn range(&self) -> Range<f64> {
        self.span.clone()
    }
}

impl ValueFormatter<f64> for Axis {
    fn format_ext(&self, value: &f64) -> String {
        let tick = self.ticks.iter().find(|(place, _)| place == value);
        tick.map(|(_, label)| label.clone()).unwrap_or_default()
    }
}
