//! Latency by percentile as an SVG chart, with a line for each size.

use std::error::Error;

use hdrhistogram::Histogram;
use plotters::prelude::*;

use crate::failure::{Failure, Result};
use crate::units;

const PIXELS: (u32, u32) = (1000, 560);
const TICKS_PER_HALVING: u32 = 10;

pub struct Plot {
    title: String,
    curves: Vec<Curve>,
}

struct Curve {
    size: usize,
    /// Nines and nanoseconds: the 99th percentile is at 2. Both only grow.
    points: Vec<(f64, f64)>,
}

impl Plot {
    pub fn new(title: String) -> Self {
        Self { title, curves: Vec::new() }
    }

    pub fn add(&mut self, size: usize, nanos: &Histogram<u64>) {
        // The maximum would lie at infinity. It is put where the samples run out.
        let last = (nanos.len() as f64).log10();
        let points = nanos.iter_quantiles(TICKS_PER_HALVING).map(|step| {
            let nines = -(1.0 - step.quantile_iterated_to()).log10();
            (nines.min(last), step.value_iterated_to().max(1) as f64)
        });
        self.curves.push(Curve { size, points: points.collect() });
    }

    pub fn to_svg(&self) -> Result<String> {
        let mut svg = String::new();
        self.draw(&mut svg).map_err(|why| Failure::new(format!("cannot draw the plot: {why}")))?;
        Ok(svg)
    }

    fn draw(&self, svg: &mut String) -> Result<(), Box<dyn Error>> {
        let points = || self.curves.iter().flat_map(|curve| &curve.points);
        let nines = points().map(|point| point.0).fold(1.0, f64::max).ceil();
        let fastest = points().map(|point| point.1).fold(f64::MAX, f64::min);
        let slowest = points().map(|point| point.1).fold(1.0, f64::max);
        let decades = fastest.min(slowest).log10().floor()..slowest.log10().floor() + 1.0;
        let times = 10f64.powf(decades.start)..10f64.powf(decades.end);

        let page = SVGBackend::with_string(svg, PIXELS).into_drawing_area();
        page.fill(&WHITE)?;
        let mut chart = ChartBuilder::on(&page)
            .caption(&self.title, ("sans-serif", 18))
            .margin(24)
            .margin_right(48)
            .x_label_area_size(44)
            .y_label_area_size(64)
            .build_cartesian_2d(0.0..nines, times.log_scale())?;
        chart
            .configure_mesh()
            .label_style(("sans-serif", 14))
            .x_desc("percentile")
            .x_labels(nines as usize + 1)
            .x_max_light_lines(0)
            .x_label_formatter(&|&nines| percentile(nines))
            .y_label_formatter(&|&nanos| units::nanoseconds(nanos.round() as u64))
            .draw()?;
        for (index, curve) in self.curves.iter().enumerate() {
            let style = Palette99::pick(index).stroke_width(2);
            chart
                .draw_series(LineSeries::new(curve.points.iter().copied(), style))?
                .label(units::bytes(curve.size))
                .legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style));
        }
        chart
            .configure_series_labels()
            .position(SeriesLabelPosition::UpperLeft)
            .label_font(("sans-serif", 14))
            .background_style(WHITE)
            .border_style(BLACK)
            .draw()?;
        Ok(page.present()?)
    }
}

fn percentile(nines: f64) -> String {
    let decimals = (nines.round() as usize).saturating_sub(2);
    format!("{:.decimals$}%", 100.0 * (1.0 - 0.1f64.powf(nines)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_single_sample_is_drawn_and_markup_in_the_title_is_escaped() {
        let mut nanos = Histogram::new(3).unwrap();
        nanos.record(1000).unwrap();
        let mut plot = Plot::new("<script>&".into());
        plot.add(32, &nanos);
        let svg = plot.to_svg().unwrap();
        assert!(svg.contains("&lt;script&gt;&amp;") && svg.contains("32 B"), "{svg}");
    }
}
