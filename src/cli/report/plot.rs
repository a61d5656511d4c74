//! The report's charts, as SVG. They hold numbers alone.

use anyhow::Result;
use plotters::coord::ranged1d::{AsRangedCoord, ValueFormatter};
use plotters::prelude::*;

use super::{AttemptReport, Points, Report};
use crate::report::curve::bounds;
use crate::text;

pub const KEPT: RGBColor = RGBColor(37, 99, 235);
pub const REDONE: RGBColor = RGBColor(163, 170, 181);
pub const VALIDATION: RGBColor = RGBColor(217, 119, 6);
pub const CHECKPOINT: RGBColor = RGBColor(5, 150, 105);
pub const RESTART: RGBColor = RGBColor(124, 58, 237);
pub const NAN: RGBColor = RGBColor(220, 38, 38);
const INK: RGBColor = RGBColor(75, 85, 99);
const GRID: RGBColor = RGBColor(234, 236, 240);
const WIDTH: u32 = 1000;
/// Beyond this ratio, a linear axis would flatten all but the highest values.
const LOGARITHMIC_FROM: f64 = 20.0;
const MOST_CHECKPOINTS: usize = 150;

pub struct Plot<'a> {
    pub report: &'a Report,
    pub line: &'a dyn Fn(&AttemptReport) -> Points,
    pub is_of_the_loss: bool,
}

impl Plot<'_> {
    /// `None` with nothing to draw.
    pub fn svg(&self) -> Result<Option<String>> {
        let attempts = &self.report.attempts;
        let validation = attempts.iter().filter(|_| self.is_of_the_loss).flat_map(|one| one.validation_loss.clone());
        let all: Points = attempts.iter().flat_map(self.line).chain(validation).collect();
        let Some([low, high]) = bounds(all.iter().map(|(_, value)| value.clamp(-1e30, 1e30))) else { return Ok(None) };
        let mut svg = String::new();
        match low > 1e-30 && high > LOGARITHMIC_FROM * low {
            true => self.draw(&mut svg, (low / 1.25..high * 1.25).log_scale(), [low / 1.25, high * 1.25])?,
            false => {
                let margin = (high - low) / 12.0;
                let low = if self.is_of_the_loss { low - margin } else { 0.0 };
                self.draw(&mut svg, low..high + margin.max(high / 50.0), [low, high + margin.max(high / 50.0)])?
            }
        }
        Ok(Some(svg))
    }

    fn draw<Y>(&self, svg: &mut String, axis: Y, [floor, ceiling]: [f64; 2]) -> Result<()>
    where
        Y: AsRangedCoord<Value = f64>,
        Y::CoordDescType: ValueFormatter<f64>,
    {
        let attempts = &self.report.attempts;
        let steps = attempts.iter().flat_map(|one| [one.resumed_from.or(Some(0)), one.last_step]).flatten();
        let logged = attempts.iter().filter_map(|one| Some((self.line)(one).last()?.0));
        let [first, last] = bounds(steps.chain(logged).map(|step| step as f64)).unwrap_or([0.0, 1.0]);
        let area =
            SVGBackend::with_string(svg, (WIDTH, if self.is_of_the_loss { 380 } else { 220 })).into_drawing_area();
        let mut builder = ChartBuilder::on(&area);
        let builder = builder.margin(10).margin_right(36).x_label_area_size(26).y_label_area_size(56);
        let mut chart = builder.build_cartesian_2d(first..last, axis)?;
        let font = ("sans-serif", 15).into_font();
        (chart.configure_mesh().max_light_lines(0).bold_line_style(GRID).axis_style(REDONE).y_labels(6))
            .label_style(font.color(&INK))
            .x_label_formatter(&|step| if step.fract() == 0.0 { format!("{step:.0}") } else { String::new() })
            .y_label_formatter(&|value| {
                if value.fract() == 0.0 && value.abs() < 1e3 { value.to_string() } else { text::figure(*value) }
            })
            .draw()?;

        // plotters overflows on a point that is far off the chart.
        let across = |step: u64| (step as f64).clamp(first, last);
        let at = |(step, value): &(u64, f64)| (across(*step), value.clamp(floor, ceiling));
        for (one, step) in attempts
            .iter()
            .skip(1)
            .filter(|one| one.last_step.is_some())
            .map(|one| (one, one.resumed_from.unwrap_or(0) as f64))
        {
            chart.draw_series(DashedLineSeries::new([(step, floor), (step, ceiling)], 4, 4, RESTART.into()))?;
            // Several may resume at one step.
            if attempts.iter().any(|later| {
                later.attempt > one.attempt && later.last_step.is_some() && later.resumed_from == one.resumed_from
            }) {
                continue;
            }
            let label = Text::new(one.attempt.to_string(), (4, 2), font.color(&RESTART));
            chart.draw_series([EmptyElement::at((step, ceiling)) + label])?;
        }
        for one in attempts {
            let points = (self.line)(one);
            let kept = points.partition_point(|(step, _)| one.kept_through.is_none_or(|kept| *step <= kept));
            if kept < points.len() {
                chart.draw_series(LineSeries::new(
                    points[kept.saturating_sub(1)..].iter().map(at),
                    REDONE.stroke_width(4),
                ))?;
            }
            chart.draw_series(LineSeries::new(
                points[..kept].iter().map(at),
                KEPT.stroke_width(1 + u32::from(kept < 500)),
            ))?;
            chart.draw_series(
                points.iter().filter(|_| points.len() == 1).map(|point| Circle::new(at(point), 2, KEPT.filled())),
            )?;
        }
        if self.is_of_the_loss {
            let validations = attempts.iter().flat_map(|one| &one.validation_loss);
            let size = if validations.clone().count() > 100 { 2 } else { 4 };
            chart.draw_series(validations.map(|point| Circle::new(at(point), size, VALIDATION.filled())))?;
            let saved = self
                .report
                .checkpoints
                .iter()
                .rev()
                .step_by(self.report.checkpoints.len().div_ceil(MOST_CHECKPOINTS).max(1));
            let mark = |step: u64| {
                EmptyElement::at((across(step), floor)) + TriangleMarker::new((0, -4), 5, CHECKPOINT.filled())
            };
            chart.draw_series(saved.map(|saved| saved.step).filter(|step| across(*step) == *step as f64).map(mark))?;
            let nans = attempts.iter().flat_map(|one| &one.nan_steps);
            chart.draw_series(nans.map(|step| Cross::new((across(*step), ceiling), 4, NAN.stroke_width(2))))?;
        }
        Ok(area.present()?)
    }
}
