//! Every row on one axis: how many times better Verbline is, with the range and the target.

use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use crate::Result;
use crate::rows::Target;
use crate::summary::{Summary, advantage, digits};

const WIDTH: i32 = 1100;
const LABELS_END: i32 = 470;
const TOP: i32 = 104;
const ROW_HEIGHT: i32 = 24;
const MET: RGBColor = RGBColor(0, 114, 178);
const MISSED: RGBColor = RGBColor(213, 94, 0);
const NO_TARGET: RGBColor = RGBColor(120, 120, 120);

pub fn to_svg(summaries: &[Summary<'_>], caption: &str) -> Result<String> {
    let doublings = |summary: &Summary<'_>, ratio| advantage(summary.row, ratio).log2();
    let target = |summary: &Summary<'_>| match summary.row.target {
        Target::AtMost(ratio) | Target::AtLeast(ratio) => Some(ratio),
        Target::None => None,
    };
    let marks = summaries.iter().flat_map(|summary| {
        let ratios = [summary.lowest, summary.highest].into_iter().chain(target(summary));
        ratios.map(move |ratio| doublings(summary, ratio))
    });
    let least = marks.clone().fold(-1.0, f64::min).floor();
    let most = marks.fold(1.0, f64::max).ceil();
    let (left, right) = (LABELS_END + 90, WIDTH - 30);
    let x = |place: f64| left + (f64::from(right - left) * (place - least) / (most - least)) as i32;
    let bottom = TOP + ROW_HEIGHT * summaries.len() as i32;

    let mut svg = String::new();
    let page = SVGBackend::with_string(&mut svg, (WIDTH as u32, bottom as u32 + 40));
    let page = page.into_drawing_area();
    let write = |text: &str, at, size: u32, side| {
        let style = TextStyle::from(("sans-serif", size)).pos(Pos::new(side, VPos::Center));
        page.draw(&Text::new(text, at, style))
    };
    let line = |from, to, style| page.draw(&PathElement::new([from, to], style));
    page.fill(&WHITE)?;
    write(
        "How many times better Verbline is than what it is set against",
        (WIDTH / 2, 24),
        24,
        HPos::Center,
    )?;
    let key = "Dot: the median of the rounds. Line: their range. Black mark: the target. \
               Blue: met. Orange: missed. Grey: no target.";
    write(key, (WIDTH / 2, 54), 16, HPos::Center)?;
    write(caption, (WIDTH / 2, 78), 18, HPos::Center)?;

    for power in least as i32..=most as i32 {
        let (place, shade) = (x(power.into()), if power == 0 { 0.7 } else { 0.12 });
        line((place, TOP), (place, bottom), BLACK.mix(shade).stroke_width(1))?;
        let label = format!("{}{}", if power < 0 { "1/" } else { "" }, 1u64 << power.abs());
        write(&label, (place, bottom + 16), 16, HPos::Center)?;
    }
    for (index, summary) in (0..).zip(summaries) {
        let y = TOP + ROW_HEIGHT * index + ROW_HEIGHT / 2;
        let at = |ratio| x(doublings(summary, ratio));
        let colour = summary.meets_target().map_or(NO_TARGET, |met| if met { MET } else { MISSED });
        let label = format!("{} / {}", summary.row.work, summary.row.peer);
        write(&label, (LABELS_END, y), 16, HPos::Right)?;
        let times = digits(advantage(summary.row, summary.ratio));
        write(&format!("{times}×"), (left - 24, y), 16, HPos::Right)?;
        line((at(summary.lowest), y), (at(summary.highest), y), colour.stroke_width(2))?;
        page.draw(&Circle::new((at(summary.ratio), y), 5, colour.filled()))?;
        if let Some(ratio) = target(summary) {
            line((at(ratio), y - 8), (at(ratio), y + 8), BLACK.stroke_width(2))?;
        }
    }
    page.present()?;
    drop(page);
    Ok(svg)
}
